"""Projects with no uv.lock, whose only index is a folder of tiny wheels."""

import hashlib
import json
import shutil
import tomllib

import pytest
from packaging.pylock import Pylock

from helpers import imgtool, serving, tiny_wheel, uv, write_files

LOCAL = "--no-index\n--find-links wheels\n"
UV_LOCAL = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
PROJECT = '[project]\nname = "demo"\nversion = "1"\n'
NO_BASE = {"IMGTOOL_BASE": None}
# This backend needs no download, and writes beside its sources as setuptools does.
BACKEND = """
import pathlib
def prepare_metadata_for_build_editable(folder, config_settings=None):
    pathlib.Path("written-by-the-backend").touch()
    (info := pathlib.Path(folder, "own-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: own\\nVersion: 1\\nRequires-Dist: layers\\n")
    return info.name
"""
OWN = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture
def folder(tmp_path):
    wheels = tmp_path / "trainer" / "wheels"
    for name, version in (("triton", "3.3.1"), ("triton", "3.6.0"), ("helper", "1"), ("helper", "2"), ("linter", "1")):
        tiny_wheel(wheels, name, version)
    tiny_wheel(wheels, "nvidia-cuda-nvrtc-cu12", "12.6.77")
    tiny_wheel(wheels, "torch", "2.7.1", requires=["triton==3.3.1", "nvidia-cuda-nvrtc-cu12"])
    tiny_wheel(wheels, "layers", requires=["torch", "helper"])
    return wheels.parent


def check(folder, *flags, arch="9.0"):
    return imgtool("check", f"--arch={arch}", "--json", *flags, cwd=folder, env=NO_BASE)


def recorded(folder, *flags, venv="default"):
    """The packages that a rendered image records, by name."""
    output = folder.parent / "context"
    imgtool("render", "--arch=9.0", "-o", output, *flags, cwd=folder, env=NO_BASE, check=True)
    record = tomllib.loads((output / f"declarations/etc/imgtool/pylock.{venv}.toml").read_text())
    return {each["name"]: each.get("version") for each in record["packages"]}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_old_torch_in_requirements_fails_for_b300_and_unpinned_versions_are_named(folder):
    write_files(folder, {"requirements.txt": LOCAL + "torch==2.7.1"})
    before = contents(folder)
    result = check(folder, arch="h100,b300")
    assert result.status == 1
    assert result.failures() >= {("check.nvrtc", "10.3"), ("check.arch-list", "10.3")}
    assert all(arch == "10.3" for _, arch in result.failures())
    unpinned = result.finding("check.pinned", status="warn")
    assert unpinned["evidence"]["unpinned"] == {"triton": "3.3.1", "nvidia-cuda-nvrtc-cu12": "12.6.77"}
    assert "imgtool lock" in unpinned["remedy"]
    assert result.finding("check.project")["subject"] == "trainer"
    assert contents(folder) == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_requirements_are_read_as_windows_saves_them(folder, encoding):
    (folder / "requirements.txt").write_bytes((LOCAL + "helper==1  # why\n").replace("\n", "\r\n").encode(encoding))
    assert "pins every version" in check(folder).finding("check.pinned", status="pass")["message"]


def test_includes_constraints_and_editables_are_followed_and_nothing_is_written(folder):
    files = {"requirements.txt": LOCAL + "-r more/a.txt\n-e ./own", "more/a.txt": "linter\n-c b.txt"}
    write_files(folder, {**files, "more/b.txt": "helper<2", "own/pyproject.toml": OWN, "own/backend.py": BACKEND})
    before = contents(folder)
    found = recorded(folder)
    assert (found["helper"], found["linter"], found["own"], found["torch"]) == ("1", "1", None, "2.7.1")
    assert contents(folder) == before
    imports = json.loads((folder.parent / "context/declarations/etc/imgtool/imports.json").read_text())
    assert imports["direct"] == ["layers", "linter", "own"]


def test_a_pyproject_gives_each_venv_its_extras_and_groups(folder):
    tables = '[project.optional-dependencies]\ngpu = ["triton"]\n[dependency-groups]\ndev = ["linter"]\n'
    config = '[venvs.default]\n[venvs.gpu]\nextras = ["gpu"]\ngroups = []'
    pyproject = f'{PROJECT}dependencies = ["helper"]\n{tables}{UV_LOCAL}required-version = "<0.10"'
    write_files(folder, {"pyproject.toml": pyproject, "imgtool.toml": config})
    assert recorded(folder) == {"helper": "2", "linter": "1"}
    assert recorded(folder, venv="gpu") == {"helper": "2", "triton": "3.6.0"}
    write_files(folder, {"imgtool.toml": '[venvs.a]\nextras = ["gpuu"]'})
    check(folder).refused(2, "Did you mean gpu?")


def test_the_written_lock_is_used_keeps_its_versions_and_goes_stale(folder):
    write_files(folder, {"requirements.txt": LOCAL + "layers"})
    imgtool("lock", "--platform=amd64,arm64", cwd=folder, env=NO_BASE, check=True)
    assert Pylock.from_dict(tomllib.loads((folder / "pylock.toml").read_text())).packages
    tiny_wheel(folder / "wheels", "helper", "3")
    assert recorded(folder)["helper"] == "2"
    assert [each["status"] for each in check(folder, "--platform=amd64,arm64").findings("check.pinned")] == ["pass"] * 2

    write_files(folder, {"requirements.txt": LOCAL + "layers  # a comment"})
    assert check(folder).status == 0
    write_files(folder, {"requirements.txt": LOCAL + "layers\nlinter"})
    check(folder).refused(2, "out of date", "imgtool lock")
    imgtool("lock", cwd=folder, env=NO_BASE, check=True)
    assert recorded(folder).items() >= {("helper", "2"), ("linter", "1")}
    imgtool("lock", "--upgrade", cwd=folder, env=NO_BASE, check=True)
    assert recorded(folder)["helper"] == "3"


def test_a_pylock_of_uv_is_read_for_the_python_that_its_wheels_are_for_and_is_never_replaced(folder):
    tiny_wheel(folder / "wheels", "native", tag="cp312-cp312-manylinux_2_28_x86_64")
    write_files(folder, {"in.txt": LOCAL + "layers\nnative"})
    target = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_28"]
    uv("pip", "compile", "in.txt", "-o", "pylock.toml", *target, cwd=folder)
    result = check(folder, "--platform=amd64", arch="9.0,10.3")
    assert "Python 3.12" in result.finding("check.wheels", status="pass")["message"]
    assert result.finding("check.torch")["status"] == "pass"
    assert ("check.nvrtc", "10.3") in result.failures()
    imgtool("lock", cwd=folder).refused(2, "not written by imgtool")
    write_files(folder, {"pylock.toml": 'lock-version = "1.0"\n[[packages]]\nversion = "1"'})
    check(folder).refused(2, "pylock.toml", "name")


def test_a_lock_with_extras_gives_only_those_that_the_venv_names(folder):
    entry = "[[packages]]\nname = 'helper'\nmarker = \"'x' in extras\"\nwheels = [{ path = 'wheels/%s' }]"
    lock = "lock-version = '1.0'\nextras = ['x']\n" + entry % "helper-1-py3-none-any.whl"
    assert recorded(write_files(folder, {"pylock.toml": lock})) == {}
    assert recorded(write_files(folder, {"imgtool.toml": "[venvs.default]\nextras = ['x']"})) == {"helper": "1"}


def test_a_source_package_that_needs_torch_to_list_its_requirements_is_read_from_its_pkg_info(folder):
    metadata = "Metadata-Version: 2.1\nName: kernels\nVersion: 1\nRequires-Dist: helper\n"
    files = {"pyproject.toml": OWN, "backend.py": "import torch", "PKG-INFO": metadata}
    write_files(folder.parent / "kernels-1", files)
    shutil.make_archive(folder / "wheels/kernels-1", "gztar", folder.parent, "kernels-1")
    write_files(folder, {"requirements.txt": LOCAL + "kernels", "pyproject.toml": "[tool.ruff]"})
    assert recorded(folder) == {"helper": "2", "kernels": "1"}
    assert (folder / "pyproject.toml").read_text() == "[tool.ruff]"


def test_a_base_with_torch_is_installed_around(folder):
    write_files(folder, {"requirements.txt": LOCAL + "layers\ntorch==2.7.1"})
    base = "--base=example.com/nvidia/pytorch:1"
    assert recorded(folder, base) == {"helper": "2", "layers": "1"}
    assert "require-torch /opt/venv" in (folder.parent / "context/Dockerfile").read_text()
    assert "torch" in check(folder, base).finding("check.pinned")["evidence"]["from_base"]
    write_files(folder, {"imgtool.toml": "[venvs.default]\nsystem-site-packages = false"})
    assert "torch" in recorded(folder, base)


def test_an_index_with_a_login_is_used_and_its_hashes_are_enforced(folder):
    wheel = tiny_wheel(folder.parent / "index/helper", "helper", "7")
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    write_files(wheel.parent, {"index.html": f'<a href="{wheel.name}#sha256={digest}">{wheel.name}</a>'})
    with serving(folder.parent / "index", login="me:open-sesame") as address:
        index = f"--index-url http://me:open-sesame@{address}/\n"
        pinned = f"-r mirror.cfg\nhelper==7 \\\n --hash=sha256:{digest}"
        write_files(folder, {"requirements.txt": pinned, "mirror.cfg": index, "docs/requirements.txt": index})
        assert recorded(folder) == {"helper": "7"}
        context = contents(folder.parent / "context")
        assert [path for path, data in context.items() if b"open-sesame" in data] == []
        write_files(folder, {"requirements.txt": f"{index}helper==7 --hash=sha256:{'0' * 64}"})
        check(folder).refused(2, "helper 7", "hash")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"requirements.txt": LOCAL + "helper==9"}, "helper==9"),
        ({"requirements.txt": "-r gone.txt"}, "gone.txt does not exist"),
        ({"requirements-a.txt": "jax", "requirements-b.txt": "jax"}, "[venvs.default]"),
        ({"pyproject.toml": '[tool.poetry.dependencies]\ntorch = "*"'}, "migrate-to-uv"),
        ({"pyproject.toml": PROJECT + 'dependencies = ["torch"]', "poetry.lock": ""}, "migrate-to-uv"),
        ({"pixi.toml": ""}, "pixi run"),
        ({"environment.yml": "- pytorch", "requirements.txt": "einops"}, "conda run"),
    ],
)
def test_what_cannot_be_read_is_refused_with_a_next_step(folder, files, said):
    check(write_files(folder, files)).refused(2, said)
