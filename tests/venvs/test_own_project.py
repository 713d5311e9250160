"""A report says what was checked, and the built-in stack never stands in for a folder's own project."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from helpers import CHECKOUT, imgtool, run, tiny_wheel, uv_project, write_files
from imgprobe.errors import BadInput
from imgtool import project
from imgtool.config.schema import Config

PROJECT = '[project]\nname = "a"\nversion = "1"\n'
LOCAL = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
NO_BASE = {"IMGTOOL_BASE": None}


def load(folder, files):
    return project.load_project(write_files(folder, files), Config(), None, None)


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "torch==2.7.1"},
        {"requirements-gpu.txt": "unheard-of"},
        {"requirements/a b.txt": "-e ."},
        {"requirements.txt": "vllm", "pyproject.toml": "[tool.ruff]"},
        {"setup.py": ""},
        {"setup.cfg": "[options]\ninstall_requires = torch"},
        {"pylock.toml": ""},
        {"pyproject.toml": PROJECT + 'dependencies = ["lightning"]'},
        {"pyproject.toml": '[dependency-groups]\ngpu = ["jax[cuda13]"]'},
    ],
)
def test_a_project_with_no_uv_lock_is_not_replaced_by_the_stack(tmp_path, files):
    assert load(tmp_path, files).config.stack is None


EMPTY_LOCK = {"pyproject.toml": PROJECT, "uv.lock": "version = 1\nrequires-python = '>=3.11'"}


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({**EMPTY_LOCK, "requirements.txt": "torch"}, "`uv add -r requirements.txt"),
        ({**EMPTY_LOCK, "requirements-gpu.txt": "unheard-of"}, "uv add -r requirements-gpu.txt"),
        ({**EMPTY_LOCK, "requirements/a b.txt": "-e ."}, "uv add -r 'requirements/a b.txt'"),
        ({**EMPTY_LOCK, "setup.py": "torch"}, "uv pip compile setup.py"),
        ({**EMPTY_LOCK, "setup.cfg": "[options]\ninstall_requires = torch"}, "uv pip compile setup.cfg"),
        ({**EMPTY_LOCK, "pylock.toml": "# torch"}, "uv pip sync pylock.toml"),
        ({**EMPTY_LOCK, "environment.yml": "- pytorch"}, "conda run"),
        ({**EMPTY_LOCK, "pyproject.toml": PROJECT + 'dependencies = ["torch"]'}, "uv lock"),
        ({"uv.lock": "version = 1"}, "Restore"),
        ({"pyproject.toml": '[tool.poetry.dependencies]\ntorch = "*"'}, "migrate-to-uv"),
        ({"Pipfile": ""}, "migrate-to-uv"),
        ({"pixi.toml": ""}, "pixi run"),
        ({"environment.yml": ""}, "conda run -n ENVIRONMENT pip list --format=freeze > requirements.txt && uv init"),
        ({"environment.yml": "", "pyproject.toml": "[tool.ruff]"}, "[project] table"),
    ],
)
def test_a_project_that_cannot_be_read_is_refused_with_the_command_that_converts_it(tmp_path, files, command):
    with pytest.raises(BadInput) as refusal:
        load(tmp_path, files)
    assert command in refusal.value.next_step


def test_the_stack_is_the_default_where_there_is_no_project(tmp_path):
    assert load(tmp_path, {}).config.stack == "megatron"
    assert load(tmp_path, {"requirements.txt": "# For CI.\ngpu-imgtool\npytest>=8\n"}).config.stack == "megatron"
    tiny_wheel(tmp_path / "wheels", "scipy")
    uv_project(tmp_path, "scipy", extra=LOCAL)
    assert load(tmp_path, {"requirements.txt": "scipy", "setup.py": ""}).lock.path == tmp_path / "uv.lock"
    (tmp_path / "uv.lock").unlink()
    shutil.copy(CHECKOUT / "pyproject.toml", tmp_path)
    shutil.copytree(CHECKOUT / "requirements", tmp_path / "requirements")
    assert load(tmp_path, {}).config.stack == "megatron"


@pytest.mark.parametrize("file", ["uv.lock", "pyproject.toml", "requirements.txt"])
def test_a_project_with_no_gpu_package_is_checked_itself(tmp_path, file):
    tiny_wheel(tmp_path / "wheels", "numpy")
    if file == "uv.lock":
        uv_project(tmp_path, "numpy", extra=LOCAL)
    else:
        texts = {"pyproject.toml": PROJECT + LOCAL, "requirements.txt": "--no-index\n--find-links wheels\nnumpy"}
        write_files(tmp_path, {file: texts[file]})
    checked = imgtool("check", "--arch=9.0", "--json", cwd=tmp_path, env=NO_BASE).finding("check.project")
    assert checked["evidence"]["kind"] == "project"


def test_the_printed_conversion_works_and_an_explicit_stack_needs_none(tmp_path):
    tiny_wheel(tmp_path / "wheels", "jax")
    folder = write_files(tmp_path / "trainer", {"requirements.txt": "jax", "pyproject.toml": PROJECT})
    write_files(folder, {"uv.lock": "version = 1\nrequires-python = '>=3.11'"})
    stack = imgtool("check", "--arch=9.0", "--stack=triton", "--json", cwd=folder).finding("check.project")
    assert (stack["evidence"]["kind"], stack["subject"]) == ("stack", "triton")

    refused = imgtool("check", "--arch=b300", cwd=folder)
    refused.refused(2, "requirements.txt")
    command = re.search("`(uv add.*)`", refused.stderr)[1] + " --no-index"
    env = {"PATH": f"{Path(find_uv_bin()).parent}:/bin", "UV_FIND_LINKS": tmp_path / "wheels"}
    run("sh", "-c", command, cwd=folder, env={**env, "UV_PYTHON": sys.executable}, check=True)
    checked = imgtool("check", "--arch=b300", "--json", cwd=folder).finding("check.project")
    assert (checked["subject"], checked["evidence"]["lock"]) == ("a", str(folder / "uv.lock"))


@pytest.mark.parametrize(
    "removal", ["override-dependencies = [\"torch; sys_platform == 'never'\"]", 'exclude-dependencies = ["torch"]']
)
def test_a_project_that_removes_torch_needs_a_base_that_has_it(tmp_path, removal):
    tiny_wheel(tmp_path / "wheels", "torch")
    tiny_wheel(tmp_path / "wheels", "layers", requires=["torch"])
    uv_project(tmp_path, "layers", extra=LOCAL + removal)
    imgtool("init", "--base=ubuntu:24.04", cwd=tmp_path).refused(2, "no torch", "--base")
    assert imgtool("check", "--arch=9.0", "--json", cwd=tmp_path, env=NO_BASE).failures() == {("check.base", None)}
    imgtool("init", "--base=example.com/pytorch:1", cwd=tmp_path, check=True)
    assert imgtool("check", "--json", cwd=tmp_path, env=NO_BASE).finding("check.base")["status"] == "skip"


def test_every_command_says_what_it_checked_and_which_waiver_matched_nothing(tmp_path):
    config = 'arch = "9.0"\ncommands.a.run = "true"\n[[waive]]\nid = "no-such-id"\nreason = "Why."'
    uv_project(tmp_path, config=config)
    for arguments, subject in [
        (["check"], "demo"),
        (["matrix"], "demo"),
        (["audit", "/bin/true"], "/bin/true"),
        (["patch", "--venv", tmp_path / "none"], str(tmp_path / "none")),
        (["verify", "--venv", sys.prefix, "--probe=commands", "--report=out"], sys.prefix),
    ]:
        result = imgtool(*arguments, "--json", cwd=tmp_path, check=True)
        assert result.finding("check.project")["subject"] == subject
        assert result.finding("check.waiver")["subject"] == "no-such-id"
    assert f"This report is about the venv {sys.prefix}" in (tmp_path / "out/report.md").read_text().replace("\\", "")
    assert "This report is about the project demo" in imgtool("check", cwd=tmp_path).stdout


def test_pasting_the_printed_waiver_makes_the_command_pass(tmp_path):
    write_files(tmp_path, {"pyproject.toml": "[tool.imgtool]\ncommands.a.run = 'false'\n"})
    command = ["verify", "--venv", sys.prefix, "--arch=9.0", "--probe=commands"]
    failed = imgtool(*command, cwd=tmp_path)
    assert failed.status == 1
    with (tmp_path / "pyproject.toml").open("a") as file:
        file.write(failed.stdout.partition("pyproject.toml:\n")[2].partition("\n\n")[0])
    assert imgtool(*command, "--json", cwd=tmp_path, check=True).finding("commands.a")["status"] == "warn"


def test_a_waiver_for_a_stack_with_no_config_says_how_to_make_one(tmp_path):
    failed = imgtool("check", "--stack=triton", "--arch=9.0", "--driver=470", cwd=tmp_path)
    assert failed.status == 1
    command, pasted = re.search(r"run `imgtool (init .*)` and add .*\n((?:.+\n)+)", failed.stdout).groups()
    imgtool(*command.split(), cwd=tmp_path, check=True)
    with (tmp_path / "imgtool.toml").open("a") as file:
        file.write(pasted)
    passed = imgtool("check", "--arch=9.0", "--driver=470", cwd=tmp_path, check=True)
    assert "check.driver failed, but that is waived" in passed.stdout
