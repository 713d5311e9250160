"""A small project with every kind of source, secrets, and text that a Dockerfile or a shell could misread."""

import gzip
import json
import re
import shutil
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import pytest
import tomlkit
import zstandard

from helpers import docker, git_commit, imgtool, inside, inspect, run, serving, tiny_wheel, uv, uv_project, write_files

pytestmark = pytest.mark.engine

AWKWARD = 'it\'s "quoted" $HOME ${x:-y} `id` \\n <<EOF # ü\nRUN touch /injected\n  end\\'
HOME = '/opt/my "project" $HOME'
VENV = "/opt/it's a $venv"


def package(folder, name, module="", setup=None):
    system = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"'
    pyproject = f'[project]\nname = "{name}"\nversion = "1"\n{system}\n[tool.setuptools]\npy-modules = ["{name}"]'
    return write_files(
        folder, {"pyproject.toml": pyproject, f"{name}.py": module, **({"setup.py": setup} if setup else {})}
    )


@pytest.fixture(scope="module")
def reaches_loopback(base, tmp_path_factory):
    """Whether a build on the host's network reaches a server here. With Docker Desktop it does not."""
    folder = tmp_path_factory.mktemp("loopback")
    with serving(folder) as host:
        connect = f"RUN bash -c ': </dev/tcp/{host.replace(':', '/')}'"
        write_files(folder, {"Dockerfile": f"FROM {base}\n{connect}"})
        result = run("docker", "buildx", "build", "--network=host", "--no-cache", "--output=type=cacheonly", folder)
    assert result.status == 0 or "Connection refused" in result.stderr, result
    return result.status == 0


@pytest.fixture
def needs_loopback(reaches_loopback):
    if not reaches_loopback:
        pytest.skip("this engine's builds cannot reach the test's package index")


@pytest.fixture(scope="module")
def built(build, reaches_loopback, tmp_path_factory):
    """Where builds cannot reach the test's index, the project does without the packages that it serves."""
    work = tmp_path_factory.mktemp("work")
    folder, served = work / "a project", work / "served"
    password, token, key = (f"{kind}-{uuid.uuid4().hex}" for kind in ("pass word", "token", "key"))

    tiny_wheel(served / "index/private", "private")
    tiny_wheel(served, "direct")
    uv("build", "--sdist", "--python", sys.executable, package(work / "sdist", "sdist"), "-o", served / "index/sdist")
    git_commit(package(served / "remote/below", "remote").parent)
    git_commit(package(work / "local", "local"))
    tiny_wheel(folder / "vendor", "vendored")
    package(work / "sibling", "sibling")
    extension = "from setuptools import Extension, setup\nsetup(ext_modules=[Extension('_fast', ['fast.c'])])"
    source = '#include <Python.h>\nstatic PyModuleDef m = {PyModuleDef_HEAD_INIT, "_fast"};\n'
    write_files(
        package(folder / "in place", "fast", "import _fast", extension),
        {"fast.c": source + "PyMODINIT_FUNC PyInit__fast(void) { return PyModule_Create(&m); }"},
    )

    script = """
    echo "the token is $(cat /run/secrets/token), and the key $(cat /run/secrets/key)"
    wc -c </run/secrets/token >/opt/token-length
    """
    names = ["local", "vendored", "sibling", "fast"]
    flags = []
    if reaches_loopback:
        script += "cat /run/secrets/netrc\npython -c 'import private'\n"
        names += ["private", "sdist", "direct", "remote"]
        flags += ["--network=host"]
    config = {
        "arch": "9.0",
        "apt": ["less"],
        "user": 1234,
        "source": HOME,
        "setup": ["set up's.sh"],
        "templates": "templates",
        "env": {"AWKWARD": AWKWARD},
        "secrets": {"token": {"env": "TEST_TOKEN"}, "key": {"file": "key.txt"}},
        "venvs": {"main": {"path": VENV}},
    }
    files = {
        "set up's.sh": script.replace("\n", "\r\n"),
        "key.txt": key,
        ".env": token,
        ".dockerignore": "data\n**/*.log\n!keep.log",
        "data/big": "x",
        "deep/a.log": "x",
        "keep.log": "x",
        "odd $name\n'here'": "x",
        "templates/image.j2": '{% include "imgtool/image.j2" %}\nLABEL own="{{ plan.arch }}"\n',
    }
    write_files(folder, files)
    (folder / "keep.log").chmod(0o600)
    (folder / "link").symlink_to("keep.log")

    with serving(served, f"team:{password}") as host:
        settings = f"""
        [tool.uv.sources]
        private = {{ index = "own" }}
        sdist = {{ index = "own" }}
        direct = {{ url = "http://{host}/direct-1-py3-none-any.whl" }}
        remote = {{ git = "http://{host}/remote/.git", subdirectory = "below" }}
        local = {{ git = "{(work / "local").as_uri()}" }}
        vendored = {{ path = "vendor/vendored-1-py3-none-any.whl" }}
        sibling = {{ path = "../sibling", editable = true }}
        fast = {{ path = "in place", editable = true }}
        [tool.uv.extra-build-dependencies]
        sdist = ["six"]
        [[tool.uv.index]]
        name = "own"
        url = "http://{host}/index"
        explicit = true
        """
        home = write_files(work / "home", {".netrc": f'machine 127.0.0.1 login team password "{password}"'})
        uv_project(folder, *names, extra=settings, config=tomlkit.dumps(config), env={"HOME": home})
        env = {"UV_INDEX_OWN_USERNAME": "team", "UV_INDEX_OWN_PASSWORD": password, "TEST_TOKEN": token}
        refused = None
        if reaches_loopback:
            refused = imgtool("build", "-C", folder, "--json", *flags, env={"TEST_TOKEN": token})
        tag, result = build(folder, *flags, env=env)
    return tag, result, (password, token, key), names, refused


@pytest.mark.usefixtures("needs_loopback")
def test_without_credentials_the_build_says_what_is_missing(built):
    assert "credentials" in built[4].finding("check.build", status="fail")["remedy"]


@pytest.mark.usefixtures("needs_loopback")
def test_every_kind_of_source_is_installed(built):
    result = inside(built[0], f"cd / && python -c 'import {', '.join(built[3])}'")
    assert result.status == 0, result


def test_uv_sync_takes_what_was_built_for_what_the_lock_names(built):
    result = inside(built[0], "uv sync", "--user=0")
    assert result.status == 0, result
    # uv knows a wheel from a path by its file's time, and installs it again from the project's own files.
    assert set(re.findall(r"^ [-+~] (\w+)", result.stderr, re.MULTILINE)) <= {"vendored"}, result


def test_text_stays_text(built):
    code = "import json, os, sys; print(json.dumps([os.environ['AWKWARD'], os.getcwd(), sys.prefix, os.getuid()]))"
    result = inside(built[0], f'test ! -e /injected && python -c "{code}"')
    assert json.loads(result.stdout) == [AWKWARD, HOME, VENV, 1234]


def test_the_source_honours_dockerignore_and_any_user_can_read_it(built):
    result = inside(built[0], "cat link && python -c \"import os; print(os.listdir('.') + os.listdir('deep'))\"")
    assert result.status == 0, result
    for name in ("keep.log", "odd $name\\n'here'", "uv.lock"):
        assert name in result.stdout
    for name in ("data", "a.log", "key.txt", ".env"):
        assert f"'{name}'" not in result.stdout


def test_apt_packages_scripts_and_templates_take_effect(built):
    assert inside(built[0], "less --version >/dev/null && cat /opt/token-length").stdout == f"{len(built[2][1])}\n"
    assert inspect(built[0])["Config"]["Labels"]["own"] == "9.0"


def test_no_secret_is_in_a_layer_the_history_a_label_the_log_or_the_report(built):
    tag, result, secrets, *_ = built
    needles = [secret.rpartition("-")[2].encode() for secret in secrets]
    log = Path(re.search(r"The whole log is (.*)", result.stderr)[1]).read_text()
    assert "the token is ****, and the key ****" in log
    texts = [log, result.stdout, result.stderr, docker("history", "--no-trunc", tag), json.dumps(inspect(tag))]
    assert not [needle for needle in needles for text in texts if needle.decode() in text]

    # Every layer is read, since a later one can hide a file that an earlier one holds.
    seen = 0
    with subprocess.Popen(["docker", "save", tag], stdout=subprocess.PIPE) as saved:
        for member in (archive := tarfile.open(fileobj=saved.stdout, mode="r|")):  # noqa: SIM115
            if member.isfile():
                data = decompressed(archive.extractfile(member).read())
                seen += b"opt/token-length" in data
                assert not [needle for needle in needles if needle in data], member.name
    assert seen


def decompressed(data):
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def test_the_ssh_agent_is_lent_to_scripts(build, tmp_path):
    if not shutil.which("ssh-agent"):
        pytest.skip("needs ssh-agent")
    write_files(tmp_path, {"check.sh": f'test -S "$SSH_AUTH_SOCK" # {uuid.uuid4()}'})
    uv_project(tmp_path, config='arch = "9.0"\nssh = true\nsetup = ["check.sh"]')
    imgtool("build", "-C", tmp_path, env={"SSH_AUTH_SOCK": None}).refused(2, "ssh agent")
    socket = Path("/tmp", f"agent-{uuid.uuid4().hex[:8]}")
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            assert build(tmp_path, "--no-verify", env={"SSH_AUTH_SOCK": socket})[1].report["ok"]
        finally:
            agent.terminate()
