"""Stale locks, on a workspace whose only indexes are folders of tiny wheels."""

import shutil

import pytest

from helpers import imgtool, lock, serving, tiny_wheel, write_files
from imgprobe.errors import BadInput
from imgtool.config import pyproject
from imgtool.locks import freshness
from imgtool.locks.uv_lock import Lockfile

PYPROJECT = """
[project]
name = "demo"
version = "1"
requires-python = ">=3.11,<3.14"
dependencies = [
  "a==1; python_version >= '3.12'",
  "b; platform_system == 'Linux'",
  "c; python_version < '3.9'",
  "lib",
]
[project.optional-dependencies]
x = ["d; platform_machine == 'x86_64'"]
all = ["demo[x]"]
[dependency-groups]
lint = ["c"]
dev = [{ include-group = "lint" }, "d==1"]
docs = ["b"]
[tool.uv.workspace]
members = ["members/one"]
[tool.uv.sources]
lib = { path = "lib" }
[[tool.uv.index]]
url = "wheels"
format = "flat"
default = true
"""


def package(name):
    return f'[project]\nname = "{name}"\nversion = "1"\n'


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    for name in "abcd":
        for version in "12":
            tiny_wheel(folder / "wheels", name, version)
    shutil.copytree(folder / "wheels", folder / "mirror")
    places = {"lib": "lib", "lib2": "lib", "own-b": "b", "members/one": "one", "members/two": "two"}
    write_files(folder, {f"{place}/pyproject.toml": package(name) for place, name in places.items()})
    return lock(write_files(folder, {"pyproject.toml": PYPROJECT}))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def lock_of(folder):
    return Lockfile(pyproject.read(folder))


def edited(folder, old, new):
    assert old in PYPROJECT
    return lock_of(write_files(folder, {"pyproject.toml": PYPROJECT.replace(old, new)}))


def test_a_fresh_lock_is_accepted_however_it_is_spelt(folder):
    respelt = edited(folder, "platform_system == 'Linux'", "sys_platform=='linux'")
    assert freshness.require_fresh(respelt) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a==1;", "a==2;"),
        ('"lib",', '"lib", "d; python_version >= \'3.13\'",'),
        ("== 'Linux'", "== 'Darwin'"),
        ("'x86_64'", "'aarch64'"),
        ('path = "lib"', 'path = "lib2"'),
        ("[tool.uv.sources]", '[tool.uv.sources]\nb = { path = "own-b" }'),
        ("members/one", "members/*"),
        ('"d==1"', '"d==2"'),
        ('docs = ["b"]', ""),
        pytest.param(PYPROJECT, "", id="empty"),
        ('url = "wheels"', 'url = "mirror"'),
        ('version = "1"', 'version = "2"'),
        ("[tool.uv.sources]", '[tool.uv]\nresolution = "lowest"\n[tool.uv.sources]'),
        (">=3.11,<3.14", ">=3.12,<3.14"),
        (">=3.11,<3.14", ">=3.14"),
    ],
)
@pytest.mark.parametrize("lacking", ["nothing", "the Python and a local package"])
def test_each_kind_of_change_makes_the_lock_stale(folder, old, new, lacking):
    edited(folder, old, new)
    if lacking != "nothing":
        for_absent_python(folder)
        shutil.rmtree(folder / "lib")
    before = (folder / "uv.lock").read_bytes()
    with pytest.raises(BadInput, match="out of date"):
        freshness.require_fresh(lock_of(folder))
    assert (folder / "uv.lock").read_bytes() == before


def for_absent_python(folder):
    for name in ("pyproject.toml", "uv.lock"):
        text = (folder / name).read_text()
        for minor in ("11", "12", "13", "14"):
            text = text.replace(f"3.{minor}", f"3.{int(minor) + 70}")
        write_files(folder, {name: text})
    return folder


def test_uv_is_believed_where_it_cannot_resolve_offline_but_a_mirror_is_no_change(tmp_path, monkeypatch):
    tiny_wheel(tmp_path / "index/a", "a")
    with serving(tmp_path / "index") as host:
        index = f'[[tool.uv.index]]\nurl = "http://{host}/"\ndefault = true\n'
        text = package("demo") + f'requires-python = ">=3.11"\ndependencies = ["a"]\n{index}'
        folder = lock(write_files(tmp_path / "demo", {"pyproject.toml": text}), env={"UV_RESOLUTION": "lowest"})
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://{host}/mirror")
        assert freshness.require_fresh(lock_of(folder)) is None
        write_files(folder, {"pyproject.toml": text.replace(f"{host}/", f"{host}/other")})
        with pytest.raises(BadInput, match=r"uv rejects it .*index"):
            freshness.require_fresh(lock_of(folder))


def test_a_package_that_is_not_checked_out_is_named_and_uv_judges_the_rest(folder):
    shutil.rmtree(folder / "members/one")
    result = imgtool("check", "--json", cwd=write_files(folder, {"imgtool.toml": 'arch = "9.0"'}), check=True)
    assert "one, which is not checked out" in result.stderr
    assert "uv could not say" in result.finding("check.project")["message"]
    assert not (folder / "members/one").exists()


def test_a_fresh_lock_for_a_python_that_is_not_here_leaves_no_doubt(folder):
    assert freshness.require_fresh(lock_of(for_absent_python(folder))) is None


BACKEND = """
import pathlib
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    pathlib.Path("written-by-the-backend").touch()
    (info := pathlib.Path(folder, "lib-1.dist-info")).mkdir()
    needed = pathlib.Path("needs.list").read_text()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\\nName: lib\\nVersion: 1\\nRequires-Dist: {needed}\\n")
    return info.name
"""


@pytest.mark.parametrize("has_python", [True, False])
def test_requirements_that_only_a_backend_knows_are_judged_too(folder, has_python):
    system = 'dynamic = ["dependencies"]\n[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]'
    write_files(folder / "lib", {"pyproject.toml": package("lib") + system, "own.py": BACKEND, "needs.list": "c"})
    lock(folder)
    (folder / "lib/written-by-the-backend").unlink()
    if not has_python:
        for_absent_python(folder)
    assert freshness.require_fresh(lock_of(folder)) is None
    write_files(folder, {"lib/needs.list": "d"})
    with pytest.raises(BadInput, match="out of date"):
        freshness.require_fresh(lock_of(folder))
    assert not (folder / "lib/written-by-the-backend").exists()
    write_files(folder, {"lib/own.py": "import torch_is_not_here"})
    assert "lib, which it could not build" in freshness.require_fresh(lock_of(folder))


def test_a_change_is_seen_though_the_backend_that_gives_the_version_cannot_run(folder):
    system = '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]'
    text = f'[project]\nname = "lib"\ndynamic = ["version"]\ndependencies = ["c"]\n{system}'
    lock(write_files(folder, {"lib/pyproject.toml": text, "lib/own.py": BACKEND, "lib/needs.list": "c"}))
    assert freshness.require_fresh(lock_of(write_files(folder, {"lib/own.py": "import torch_is_not_here"}))) is None
    with pytest.raises(BadInput, match="out of date: the requirements of lib"):
        freshness.require_fresh(lock_of(write_files(folder, {"lib/pyproject.toml": text.replace('"c"', '"d"')})))


def test_a_package_at_an_address_needs_no_network(tmp_path):
    tiny_wheel(tmp_path / "files", "a")
    with serving(tmp_path / "files") as host:
        text = (
            package("demo") + f'requires-python = ">=3.11"\ndependencies = ["a @ http://{host}/a-1-py3-none-any.whl"]'
        )
        folder = lock(write_files(tmp_path / "demo", {"pyproject.toml": text}))
    assert freshness.require_fresh(lock_of(folder)) is None


def test_a_requirement_that_uv_cannot_parse_is_named(folder):
    with pytest.raises(BadInput, match=r"(?s)not valid.*b=1"):
        freshness.require_fresh(edited(folder, 'docs = ["b"]', 'docs = ["b=1"]'))
