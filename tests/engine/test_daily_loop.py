"""Editing, running, rebuilding, inspecting and comparing, on a small project."""

import json
import os
import re
import shutil
import subprocess
import uuid

import pytest

from helpers import (
    IMGTOOL,
    build_log,
    docker,
    git_commit,
    imgtool,
    in_terminal,
    inside,
    lock,
    run,
    steps_that_ran,
    uv,
    write_files,
)
from servers import manifest

pytestmark = [pytest.mark.engine, pytest.mark.slow]

PYPROJECT = """
[project]
name = "loop"
version = "1"
requires-python = ">=3.11,<3.14"
dependencies = ["idna==3.9", "fast"]
[build-system]
requires = ["setuptools"]
[tool.uv.sources]
fast = { path = "fast" }
"""
EXTENSION = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME"};
PyObject *PyInit_NAME(void) { return PyModule_Create(&module); }
"""
SETUP = "from setuptools import Extension, setup\nsetup(ext_modules=[Extension({!r}, ['native.c'])], {})"
CONFIG = 'arch = "9.0"\nptxas = "bundled"\nsteps.system = ["echo one >/made"]\n'


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The project is editable and has an extension among its sources. It depends on a package that is compiled."""
    files = {
        "pyproject.toml": PYPROJECT,
        "imgtool.toml": CONFIG,
        "setup.py": SETUP.format("loop.native", "packages=['loop']"),
        "native.c": EXTENSION.replace("NAME", "native"),
        "loop/__init__.py": "WORD = 'one'\n",
        "fast/pyproject.toml": '[project]\nname = "fast"\nversion = "1"',
        "fast/setup.py": SETUP.format("fast", "py_modules=[]"),
        "fast/native.c": EXTENSION.replace("NAME", "fast"),
        ".dockerignore": "notes.txt\n",
        "README.md": "one\n",
    }
    return lock(write_files(tmp_path_factory.mktemp("loop"), files))


@pytest.fixture
def project(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a, b")


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def was_reused(result):
    return "its image is reused" in result.stderr and not build_log(result)


def stale_files(result):
    return re.findall(r"uv\.lock|imgtool\.toml|pyproject\.toml", result.stderr)


@pytest.mark.essential
def test_run_sees_edits_and_built_extensions_and_says_when_the_lock_is_newer(project, build, tmp_path):
    build(project, "--no-verify")
    edit(project / "loop/__init__.py", "one", "two")
    before = set(project.rglob("*"))
    data = write_files(tmp_path / "data", {"word": "three"})
    code = "import loop.native, os; print(loop.WORD, open('/data/word').read(), os.environ['A']); open('out', 'w')"
    flags = ["-C", project, "-e", "A=b c", "-v", f"{data}:/data:ro"]
    for simulated in ([], ["--simulate=b300"]):
        result = run(*IMGTOOL, "run", *flags, *simulated, "--", "python", "-c", f"{code}; exit(7)")
        assert (result.status, result.stdout) == (7, "two three b c\n"), result
        assert not stale_files(result)
    assert set(project.rglob("*")) - before == {project / "out"}
    assert (project / "out").stat().st_uid == os.getuid()

    edit(project / "pyproject.toml", "3.9", "3.10")
    lock(project)
    result = run("sh", "-c", 'echo "df --output=size -BG /dev/shm; ls" | "$@"', "sh", *IMGTOOL, "shell", "-C", project)
    assert {"16G", "out"} <= set(result.stdout.split()), result
    assert "uv.lock" in stale_files(result)


def test_only_the_same_contents_base_and_steps_skip_buildkit(project, build, base, derive, new_tag):
    own_base = new_tag()
    docker("tag", base, own_base)

    def built(*flags):
        return build(project, "--no-verify", "--base", own_base, *flags)

    assert not was_reused(built()[1])
    write_files(project, {"notes.txt": "It is ignored."})
    os.utime(project / "README.md")
    tag, result = built()
    assert was_reused(result)
    assert re.search(r"It is [\d.]+ MB unpacked", result.finding("check.build")["message"])

    status = (project / "README.md").stat()
    edit(project / "README.md", "one", "two")
    os.utime(project / "README.md", ns=(status.st_atime_ns, status.st_mtime_ns))
    tag, result = built()
    assert inside(tag, "cat README.md").stdout == "two\n"
    assert "the project's files: README.md changed" in result.stderr

    docker("rmi", tag)
    assert not was_reused(built()[1])

    # The same files with another label, so that no step has to run again.
    docker("tag", derive(base, "LABEL retagged=yes"), own_base)
    tag, result = built()
    assert docker("inspect", "--format={{.Config.Labels.retagged}}", tag) == "yes"

    edit(project / "imgtool.toml", "echo one", "echo two")
    tag, result = built()
    assert inside(tag, "cat /made").stdout == "two\n"
    assert "steps.system[0]: its command or files changed" in result.stderr


def test_a_rebuild_is_explained_and_its_difference_is_shown(project, build, registry, new_tag):
    old, _ = build(project)
    edit(project / "pyproject.toml", "3.9", "3.10")
    secret = uuid.uuid4().hex
    edit(project / "imgtool.toml", "arch =", f'env = {{ NOTE = "a|b", HF_TOKEN = "{secret}" }}\narch =')
    new, result = build(lock(project), "--no-verify")
    assert "idna==3.10" in docker("history", "--no-trunc", new)
    if any("install_wheels.py /opt/venv" in step for step in steps_that_ran(result)):
        assert re.search(r"bucket-small-\d: idna 3.9 to 3.10", result.stderr), result

    found = imgtool("diff", old, new, "--json", check=True).report
    assert [(each["name"], each["old"], each["new"]) for each in found["packages"]] == [("idna", "3.9", "3.10")]
    assert {each["name"]: each["new"] for each in found["environment"]} == {"NOTE": "a|b", "HF_TOKEN": "****"}
    blobs = []
    for image in (old, new):
        docker("tag", image, pushed := new_tag(f"{registry}/loop"))
        docker("push", pushed)
        blobs.append({each["digest"]: each["size"] for each in manifest(pushed)[1]["layers"]})
    if "containerd" in docker("info", "--format={{.DriverStatus}}"):
        assert found["pull_bytes"] == sum(size for digest, size in blobs[1].items() if digest not in blobs[0])
    assert "| NOTE | (none) | a\\|b |" in imgtool("diff", old, new, "--markdown").stdout
    assert "every layer" in imgtool("diff", new, new).stdout

    assert "imports ran on the CPU" in imgtool("inspect", old).stdout
    described = imgtool("inspect", "-C", project, "--all", check=True)
    assert "has not verified it" in described.stdout
    assert "idna 3.10" in described.stdout
    assert secret not in described.stdout + imgtool("inspect", new, "--json").stdout


def test_exported_wheels_serve_uv_and_a_build_whose_inputs_match(project, build, tmp_path):
    folder = tmp_path / "wheels"
    imgtool("wheels", "-C", project, "-o", folder, check=True)
    (wheel,) = folder.glob("fast-1-cp313-*.whl")
    flags = ["--no-index", "--find-links", folder, "--python-version=3.13", "--target", tmp_path / "site"]
    uv("pip", "install", *flags, "fast", env={"UV_PYTHON_DOWNLOADS": "never"})
    assert list(tmp_path.glob("site/fast.*.so"))

    tag, result = build(project, "--wheels", folder)
    assert "prebuilt/fast/" in build_log(result)
    assert not re.search(r"\[compile-fast .*build_wheel", build_log(result))
    assert inside(tag, "python -c 'import fast'").status == 0
    # The audit is strict with a package that has this file.
    assert inside(tag, "ls /opt/venv/lib/*/site-packages/fast-1.dist-info/imgtool.json").status == 0
    assert result.findings("audit.device-code")

    assert (
        "is not used: targets 9.0 to 10.0" in build(project, "--wheels", folder, "--arch=10.0", "--no-verify")[1].stderr
    )
    wheel.write_bytes(wheel.read_bytes() + b"x")
    imgtool("build", "-C", project, "--wheels", folder).refused(2, "not the file that was exported")
    edit(project / "fast/native.c", "#include", "\n#include")
    assert "is not used: source changed" in build(project, "--wheels", folder, "--no-verify")[1].stderr


@pytest.mark.parametrize("flags", [[], ["--no-pack"]])
def test_jobs_change_neither_the_cache_nor_the_image(project, build, flags):
    _, first = build(project, "--no-verify", *flags)
    _, second = build(project, "--no-verify", "--jobs=1", *flags)
    assert ("sharing=locked" in build_log(second)) == bool(flags)
    assert not steps_that_ran(second)
    assert first.finding("check.build")["evidence"]["image"] == second.finding("check.build")["evidence"]["image"]


def test_a_teammate_runs_an_edited_file_in_the_image_that_was_pushed(project, registry, new_tag, tmp_path):
    tag = new_tag(f"{registry}/loop")
    write_files(project, {"imgtool.toml": f'{CONFIG}tag = "{tag}"', "loop/old.py": ""})
    git_commit(project)
    imgtool("build", "-C", project, "--push", check=True)
    docker("rmi", tag)
    clone, fresh = shutil.copytree(project, tmp_path / "clone"), {"IMGTOOL_CACHE_DIR": tmp_path / "empty"}
    edit(clone / "loop/__init__.py", "one", "two")
    (clone / "loop/old.py").unlink()
    script = "import loop.native, os; print(loop.WORD, os.path.exists('loop/old.py'))"
    first = run(*IMGTOOL, "run", "--", "python", "-c", script, cwd=clone, env=fresh)
    assert (first.stdout, "is pulled" in first.stderr, "another lock" in first.stderr) == ("two False\n", True, False)

    edit(clone / "pyproject.toml", "idna==3.9", "idna==3.10")
    stale = run(*IMGTOOL, "run", "--", "true", cwd=lock(clone), env={"IMGTOOL_CACHE_DIR": tmp_path / "also empty"})
    assert "was built from another lock: idna 3.9 to 3.10." in stale.stderr, stale


def test_run_has_the_configs_defaults_an_env_file_and_the_models_but_not_the_login(project, build, tmp_path):
    tag, _ = build(project, "--no-verify")
    own = '[run]\nenv = { A = "config", B = "config" }\nmounts = ["../data:/data:ro"]'
    write_files(project, {"imgtool.toml": CONFIG + own})
    files = {"data/word": "data", "hf/hub/model": "model", "hf/token": "", ".env": '\ufeffexport B="a b" # why\r\n'}
    write_files(tmp_path, files)
    script = 'echo $A $B; cat /data/word $HF_HUB_CACHE/model; ls $HF_HUB_CACHE/..; test -s "${SSL_CERT_FILE:-/bin/sh}"'
    command = ["run", tag, "-C", project, "--env-file", tmp_path / ".env", "--", "sh", "-c", script]
    result = run(*IMGTOOL, *command, env={"HF_HOME": tmp_path / "hf"}, check=True)
    assert result.stdout == "config a b\ndatamodelhub\n"


def test_a_devcontainer_is_the_container_of_run_and_never_replaces_an_edited_one(project):
    write_files(project, {"imgtool.toml": CONFIG + 'run.env = { A = "config", HF_TOKEN = "madeUp00word" }'})
    imgtool("build", "-C", project, "--no-verify", check=True)
    for _ in range(2):
        imgtool("devcontainer", "-C", project, check=True)
    path = project / ".devcontainer/devcontainer.json"
    text = path.read_text()
    assert ("madeUp" in text, str(project) in text) == (False, False)
    found = json.loads(text.replace("${localWorkspaceFolder}", str(project)))
    flags = [*found["runArgs"], *(f"--mount={each}" for each in (found["workspaceMount"], *found["mounts"]))]
    flags += [f"--workdir={found['workspaceFolder']}", *(f"--env={k}={v}" for k, v in found["containerEnv"].items())]
    write_files(project, {"new.py": "import fast, os; print(os.environ['A'])"})
    assert docker("run", "--rm", "--pull=never", *flags, found["image"], "python", "new.py") == "config"
    path.write_text(text.replace('"name"', '"mine": 1, "name"'))
    imgtool("devcontainer", "-C", project).refused(2, "not as imgtool wrote it")


def test_a_failed_compile_shows_its_first_error_and_debug_opens_a_shell_there(project):
    edit(project / "fast/native.c", "&module", "&modul")
    edit(project / "fast/setup.py", "setup(", "import atexit; atexit.register(print, 'noise\\n' * 50); setup(")
    write_files(project, {"imgtool.toml": CONFIG + 'packages.fast.env.FLAVOUR = "plain"'})
    typed = "echo $FLAVOUR-$(grep -rl 'modul)' /opt/project | wc -l); failed-step 2>&1 | grep -c 'c:4.*error'; exit\n"
    status, text = in_terminal([*IMGTOOL, "build", "-C", project, "--debug"], rb"`failed-step` runs.*# $", typed)
    assert status == 1
    assert re.search(r"plain-1 [1-9].*first error was: native\.c:4:\d+: error: .modul. undeclared", text), text
    assert "rules it out" not in text


def test_shell_opens_the_image_that_failed_verification(project):
    write_files(project, {"imgtool.toml": CONFIG + 'commands.fails.run = "false"'})
    assert imgtool("build", "-C", project).status == 1
    imgtool("run", "-C", project, "--", "true").refused(2, "has passed verification")
    shell = subprocess.run([*IMGTOOL, "shell", "-C", project], input=b"cat /made", capture_output=True)
    assert (shell.stdout, b"failed verification" in shell.stderr) == (b"one\n", True)
