"""Stale locks, on a workspace whose only indexes are folders of tiny wheels."""

import re
import shutil

import pytest

from helpers import imgtool, lock, serving, tiny_wheel, write_files
from imgprobe.errors import BadInput
from imgtool.locks import freshness, lock_comparison
from imgtool.locks.lockfile import Lockfile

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


def edited(folder, old, new):
    assert old in PYPROJECT
    return Lockfile(write_files(folder, {"pyproject.toml": PYPROJECT.replace(old, new)}))


def test_a_fresh_lock_is_accepted_by_uv_and_by_the_comparison(folder):
    respelt = edited(folder, "platform_system == 'Linux'", "sys_platform=='linux'")
    assert freshness.require_fresh(respelt) is None
    assert list(lock_comparison.differences(respelt)) == []


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("a==1;", "a==2;", "now needs a==2"),
        ('"lib",', '"lib", "d; python_version >= \'3.13\'",', "now needs d"),
        ("== 'Linux'", "== 'Darwin'", "no longer needs b"),
        ("'x86_64'", "'aarch64'", "demo[x]"),
        ('path = "lib"', 'path = "lib2"', "now comes from lib2"),
        ("[tool.uv.sources]", '[tool.uv.sources]\nb = { path = "own-b" }', "now comes from own-b"),
        ("members/one", "members/*", "two is a new member"),
        ('"d==1"', '"d==2"', "the group dev now needs d==2"),
        ('docs = ["b"]', "", "the group docs no longer needs b"),
        pytest.param(PYPROJECT, "", "no longer has a [project]", id="empty"),
        # Only uv sees these.
        ('url = "wheels"', 'url = "mirror"', "index"),
        ('version = "1"', 'version = "2"', "version"),
        ("[tool.uv.sources]", '[tool.uv]\nresolution = "lowest"\n[tool.uv.sources]', "resolution mode"),
    ],
)
def test_each_kind_of_change_makes_the_lock_stale(folder, old, new, said):
    before = (folder / "uv.lock").read_bytes()
    with pytest.raises(BadInput, match=f"out of date.*{re.escape(said)}"):
        freshness.require_fresh(edited(folder, old, new))
    assert (folder / "uv.lock").read_bytes() == before


def test_uv_is_believed_where_it_cannot_resolve_offline_but_a_mirror_is_no_change(tmp_path, monkeypatch):
    tiny_wheel(tmp_path / "index/a", "a")
    with serving(tmp_path / "index") as host:
        index = f'[[tool.uv.index]]\nurl = "http://{host}/"\ndefault = true\n'
        text = package("demo") + f'requires-python = ">=3.11"\ndependencies = ["a"]\n{index}'
        folder = lock(write_files(tmp_path / "demo", {"pyproject.toml": text}), env={"UV_RESOLUTION": "lowest"})
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://{host}/mirror")
        assert freshness.require_fresh(Lockfile(folder)) is None
        write_files(folder, {"pyproject.toml": text.replace(f"{host}/", f"{host}/other")})
        with pytest.raises(BadInput, match=r"uv rejects it .*index"):
            freshness.require_fresh(Lockfile(folder))


def test_where_uv_cannot_answer_the_user_is_told_and_the_comparison_still_refuses(folder):
    shutil.rmtree(folder / "members/one")
    result = imgtool("check", "--json", cwd=write_files(folder, {"imgtool.toml": 'arch = "9.0"'}), check=True)
    assert "one is not checked out" in result.stderr
    assert "uv could not say" in result.finding("check.project")["message"]
    with pytest.raises(BadInput, match="now needs a==2"):
        freshness.require_fresh(edited(folder, "a==1;", "a==2;"))


def test_a_project_for_a_python_that_is_not_here_is_not_refused(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    text = (folder / "uv.lock").read_text()
    write_files(folder, {"uv.lock": text.replace(">=3.11, <3.14", ">=3.90")})
    assert "no Python >=3.90" in freshness.require_fresh(edited(folder, ">=3.11,<3.14", ">=3.90"))


def test_a_requirement_is_refused_only_if_uv_cannot_parse_it(folder):
    text = (folder / "pyproject.toml").read_text()
    with pytest.raises(BadInput, match=r"(?s)not valid.*b=1"):
        freshness.require_fresh(edited(folder, 'docs = ["b"]', 'docs = ["b=1"]'))
    lenient = """docs = ["b @ git+https://git.example/b.git; os_name == 'posix'"]"""
    write_files(folder, {"pyproject.toml": text.replace('docs = ["b"]', lenient)})
    shutil.rmtree(folder / "members/one")
    assert "is not checked out" in freshness.require_fresh(Lockfile(folder))
