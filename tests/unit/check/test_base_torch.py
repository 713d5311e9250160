"""What `check` and the build say of a torch that comes from the base image."""

import json
import os
import sys

import pytest

from helpers import CHECKOUT, imgtool, run, tiny_wheel, uv_project, write_files
from imgtool.plan.inputs import BaseContents
from imgtool.project import base_packages

LOCAL = "--no-index\n--find-links wheels\n"
REMOVED = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\nexclude-dependencies = ["torch"]'
BASE = ["--base=example.com/pytorch:1", "--platform=amd64"]


@pytest.fixture
def check(tmp_path, monkeypatch):
    tiny_wheel(tmp_path / "wheels", "torch", "2.15.0")

    def checked(torch, cuda, *flags, machine="amd64", python="3.13", **others):
        found = torch and BaseContents(machine, python, {"torch": torch, **others}, ["torch"], cuda)
        monkeypatch.setattr(base_packages.BasePackages, "contents", found)
        return imgtool("check", "-C", tmp_path, *BASE, "--arch=h100,b300", *flags)

    return checked


def test_the_torch_of_a_base_that_was_read_is_judged(check, tmp_path):
    uv_project(tmp_path, "torch", extra=REMOVED)
    assert check("2.6.0+cu124", "12.4", "--json").failures() == {("check.nvrtc", "10.3"), ("check.arch-list", "10.3")}
    assert check("2.9.0+cpu", "", "--json").failures() == {("check.torch", None)}
    assert ("check.driver", "9.0") in check("2.9.0", "13.0", "--json", "--driver=550").failures()
    assert check("2.9.0", "13.0", "--json", triton="3.5.0").failures() == {("check.triton", "10.3")}
    # NVIDIA's pre-releases support GPUs before the release of that number does.
    assert "nothing in the lock rules it out" in check("2.7.0a0+nv25", "12.9", triton="3.2.0").stdout


@pytest.mark.parametrize(
    ("torch", "other"), [(None, {}), ("2.9.0", {"machine": "arm64"}), ("2.9.0", {"python": "3.9"})]
)
def test_a_torch_that_was_not_read_is_called_unknown(check, tmp_path, torch, other):
    uv_project(tmp_path, "torch", extra=REMOVED)
    result = check(torch, "13.0", **other)
    assert (result.status, "rules it out" in result.stdout) == (0, False)
    assert "10.3 (B300, GB300): torch is unknown" in result.stdout


@pytest.mark.parametrize(
    ("line", "torch", "status"),
    [
        ("torch==2.15.0", "2.9.0", "fail"),
        ("Torch >= 2.10 ; sys_platform == 'linux'", "2.9.0", "fail"),
        ("torch==2.15.0; sys_platform == 'darwin'", "2.9.0", "pass"),
        ("torch>=2.9", "2.9.0a0+nv25", "pass"),
        ("torch==2.15.0", None, "skip"),
    ],
)
def test_a_requirement_on_the_bases_torch_holds_or_fails(check, tmp_path, line, torch, status):
    write_files(tmp_path, {"requirements.txt": LOCAL + line})
    assert check(torch, "13.0", "--json").finding("check.pinned")["status"] == status


def test_the_build_enforces_the_requirements_of_the_chosen_extras(check, tmp_path):
    project = '[project]\nname = "a"\nversion = "1"\n[project.optional-dependencies]\n'
    extras = 'new = ["torch==2.15.0"]\nold = ["torch==2.1.0"]\n'
    write_files(tmp_path, {"pyproject.toml": project + extras, "imgtool.toml": "venvs.default.extras = ['new']"})
    assert check("2.9.0", "13.0", "--json").failures() == {("check.pinned", None)}
    imgtool("render", "-C", tmp_path, *BASE, "--arch=9.0", "-o", tmp_path / "context", check=True)
    assert "require-torch /opt/venv -- torch==2.15.0 #" in (tmp_path / "context/Dockerfile").read_text()


def test_the_scripts_read_an_installed_torch(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path, check=True)
    files = {
        "torch/__init__.py": "",
        "torch/version.py": "cuda: Optional[str] = '12.4'",
        "torch-2.6.0a0+nv.dist-info/METADATA": "Name: torch\nVersion: 2.6.0a0+nv",
        "imgtool.pth": os.fspath(CHECKOUT / "docker"),
    }
    write_files(next(tmp_path.glob("lib/*/site-packages")), files)
    listed = json.loads(run(tmp_path / "bin/python", "-Ic", base_packages._LISTING).stdout)
    assert (listed["versions"]["torch"], listed["cuda"]) == ("2.6.0a0+nv", "12.4")

    script = ["sh", CHECKOUT / "docker/runtime/require-torch", tmp_path]
    assert [run(*script, *more).status for more in ([], ["--", "torch>=2.6"])] == [0, 0]
    refused = run(*script, "--", "torch>=2", "torch==2.15.0")
    assert (refused.status, "the base image has version 2.6.0a0+nv" in refused.stderr) == (1, True)
