"""Layers of wheels that are packed once: the same image as from the stages, and what is done when a part is lost."""

import json
import os
import shlex
import signal
import subprocess
import threading
import uuid
from pathlib import Path

import pytest

from helpers import (
    IMGTOOL,
    build_log,
    docker,
    imgtool,
    inside,
    inspect,
    run,
    serving,
    steps_that_ran,
    tiny_wheel,
    uv_project,
    wait_until,
    write_files,
)
from imgtool.layers import ready

pytestmark = [pytest.mark.engine, pytest.mark.slow]

CONFIG = 'arch = "9.0"\nptxas = "bundled"\n'
VENVS = '[venvs.default]\n[venvs.other]\npath = "/opt/other venv"'
LISTING = """cd /; find opt usr/local etc/imgtool -printf '%p %y %m %U:%G %n %l\\n' | grep -v ' d ' | sort
find opt -type d -printf '%p %m %U:%G\\n' | sort
find opt/venv opt/other* -type f ! -name RECORD ! -name uv_cache.json -exec sha256sum {} + | sort -k2"""


def installed(result):
    return [step for step in steps_that_ran(result) if "install_wheels.py /" in step]


def ready_images(env):
    return docker("images", "--format={{.Repository}}:{{.Tag}}", ready.REPOSITORY, env=env).split()


@pytest.fixture
def engine(second_engine, ready_base, tmp_path):
    return {**second_engine, "IMGTOOL_BASE": ready_base, "IMGTOOL_CACHE_DIR": tmp_path / "cache"}


@pytest.fixture
def project(tmp_path):
    """It has one wheel that no build has seen."""
    wheel = tiny_wheel(tmp_path / "project", "fresh", files={"fresh.py": f"ID = {uuid.uuid4().hex!r}"})
    sources = f'[tool.uv.sources]\nfresh = {{ path = "{wheel.name}" }}'
    return uv_project(tmp_path / "project", "fresh", extra=sources, config=CONFIG)


def built(folder, env, *flags):
    return imgtool("build", "-C", folder, "--no-verify", "--tag=app:1", *flags, env=env, check=True)


def forget_all(env):
    """Leave only the base and the stages that have no wheel."""
    run("docker", "rmi", "app:1", *(x for x in ready_images(env) if ":wheels-" in x or ":blobs-" in x), env=env)
    docker("image", "prune", "--force", env=env)
    docker("buildx", "prune", "--all", "--force", env=env)


@pytest.mark.essential
def test_packed_layers_and_stages_give_the_same_files_modes_and_environment(ready_base, new_tag, tmp_path):
    files = {
        "odd/__init__.py": "",
        f"odd/{'long' * 40}/ü.txt": "text",
        "odd/empty": "",
        "odd/large.bin": os.urandom(16 * 2**20).hex(),
        "odd-1.data/scripts/odd": "#!python\nprint(1)",
    }
    wheel = tiny_wheel(tmp_path / "project", "odd", files=files)
    sources = f'[tool.uv.sources]\nodd = {{ path = "{wheel.name}" }}'
    folder = uv_project(tmp_path / "project", "odd", "idna==3.10", "pygments", extra=sources, config=CONFIG + VENVS)
    packed, staged, base = new_tag(), new_tag(), ["-C", folder, "--base", ready_base]
    imgtool("build", *base, "--no-verify", "--tag", packed, check=True)
    rendered = imgtool("render", *base, "-o", tmp_path / "context", check=True)
    run(*shlex.split(rendered.stdout), "--provenance=false", "--tag", staged, check=True)

    comments = [docker("history", "--format={{.Comment}}", tag) for tag in (packed, staged)]
    assert ["packed by imgtool" in each for each in comments] == [True, False]
    listings = [inside(tag, LISTING).stdout.splitlines() for tag in (packed, staged)]
    assert listings[0] == listings[1]
    assert any(line.startswith("opt/venv/bin/odd f 755") for line in listings[0])
    assert any("large.bin f 644 0:0 2" in line for line in listings[0])
    assert inspect(packed)["Config"] == inspect(staged)["Config"]


def test_docker_is_the_record_of_what_it_has(project, engine, tmp_path):
    assert len(installed(built(project, engine))) == 1
    # A step changes all that is below the wheel, and the cache folder is new.
    write_files(project, {"imgtool.toml": CONFIG + 'steps.system = ["touch /below"]'})
    assert installed(built(project, {**engine, "IMGTOOL_CACHE_DIR": tmp_path / "new"})) == []
    assert docker("run", "--rm", "--network=none", "app:1", "python", "-c", "import fresh", env=engine) == ""
    assert len(installed(built(project, engine, "--no-cache"))) == 1
    assert not [name for name in ready_images(engine) if not name.split(":")[1].startswith(("tools", "wheels", "pa"))]


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(path.read_bytes()[::-1]), Path.unlink])
def test_a_damaged_or_missing_blob_of_a_cache_is_made_again(project, engine, tmp_path, damage):
    cache = ["--cache-from", tmp_path / "shared", "--cache-to", tmp_path / "shared"]
    built(project, engine, *cache)
    (listing,) = tmp_path.glob("shared/*/imgtool-layers.json")
    (layer,) = json.loads(listing.read_text())["layers"]
    damage(listing.parent / "blobs" / layer["digest"].replace(":", "/"))
    for expected in (1, 0):
        forget_all(engine)
        assert len(installed(built(project, engine, *cache))) == expected
    assert docker("run", "--rm", "--network=none", "app:1", "python", "-c", "import fresh", env=engine) == ""


def test_a_blob_that_docker_has_lost_is_made_again(project, engine):
    built(project, engine)
    commands = docker("inspect", "--format={{index .Config.Cmd 1}}", *ready_images(engine), env=engine)
    records = map(json.loads, commands.splitlines())
    top = json.loads(docker("inspect", "--format={{json .RootFS.Layers}}", "app:1", env=engine))
    (digest,) = {blob["digest"] for each in records for blob in each["blobs"] if blob["diff_id"] in top}
    root = Path(docker("info", "--format={{.DockerRootDir}}", env=engine))
    (path,) = root.glob(f"containerd/daemon/*content*/blobs/{digest.replace(':', '/')}")
    path.unlink()
    write_files(project, {"imgtool.toml": CONFIG + 'steps.system = ["touch /elsewhere"]'})
    assert len(installed(built(project, engine))) == 1
    assert docker("run", "--rm", "--network=none", "app:1", "python", "-c", "import fresh", env=engine) == ""


def test_an_interrupted_build_leaves_no_container_and_the_next_goes_on(engine, tmp_path):
    names = [tiny_wheel(tmp_path / "index", name, files={"a.py": uuid.uuid4().hex}).name for name in ("first", "last")]
    asked, gate, stalls = [], threading.Event(), []

    def before(path):
        asked.append(path)
        if stalls and stalls[0] != path:
            gate.wait(120)

    with serving(tmp_path / "index", before=before) as address:
        needs = [f"{name.partition('-')[0]} @ http://{address}/{name}" for name in names]
        folder = uv_project(tmp_path / "project", *needs, config=CONFIG)
        stalls.append(f"/{names[0]}")
        command = [*IMGTOOL, "build", "-C", folder, "--no-verify", "--tag=app:1"]
        process = subprocess.Popen(command, env={**os.environ, **{k: str(v) for k, v in engine.items()}})
        wait_until(lambda: process.poll() is not None or any(":blobs-" in name for name in ready_images(engine)))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert docker("ps", "--all", "--quiet", env=engine) == docker("volume", "ls", "--quiet", env=engine) == ""
        gate.set()
        asked.clear()
        built(folder, engine, "--jobs=1")
    assert set(asked) == {f"/{names[1]}"}
    assert not [name for name in ready_images(engine) if ":blobs-" in name or "unfinished" in name]


def test_layers_that_no_build_uses_expire(project, engine):
    built(project, engine)
    old = ready_images(engine)
    for path in (engine["IMGTOOL_CACHE_DIR"] / "layers").iterdir():
        os.utime(path, (0, 0))
    built(uv_project(project, "six==1.17.0", config=CONFIG), engine)
    assert {name.split(":")[1].partition("-")[0] for name in set(old) - set(ready_images(engine))} == {"wheels"}


def test_a_pure_python_package_installs_build_tools_only_if_it_calls_one(ready_base, build, tmp_path):
    pyproject = '[project]\nname = "plain"\nversion = "1"\n[build-system]\nrequires = ["setuptools"]'
    files = {"plain/pyproject.toml": pyproject, "plain/plain.py": f"# {uuid.uuid4()}"}
    sources = '[tool.uv.sources]\nplain = { path = "plain" }'
    folder = uv_project(write_files(tmp_path, files), "plain", extra=sources, config=CONFIG)
    assert "openssh-client" not in build_log(build(folder, "--base", ready_base, "--no-verify")[1])

    setup = "import os, setuptools\nassert not os.system('make --version')\nsetuptools.setup(py_modules=['plain'])"
    write_files(folder, {"plain/setup.py": setup})
    assert "GNU Make" in build_log(build(folder, "--base", ready_base, "--no-verify")[1])
