"""uv is asked again whenever its answer could differ, and an answer that may have a login is not kept."""

import pytest

from helpers import lock, tiny_wheel, write_files
from imgtool import store, uv
from imgtool.config import platforms, pyproject
from imgtool.locks import Target
from imgtool.locks.uv_lock import Lockfile

PYPROJECT = """
[project]
name = "demo"
version = "1"
requires-python = ">=3.11"
[dependency-groups]
one = ["a"]
other = ["b"]
[tool.uv]
no-index = true
find-links = ["wheels"]
default-groups = ["one"]
"""


@pytest.fixture(autouse=True)
def asked(tmp_path, monkeypatch):
    monkeypatch.setenv("IMGTOOL_CACHE_DIR", str(tmp_path / "cache"))
    calls, real = [], uv.run
    monkeypatch.setattr(uv, "run", lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


def test_a_lock_is_exported_again_after_a_change_that_leaves_it_as_it_is(tmp_path, asked):
    def packages():
        return [each.name for each in Lockfile(pyproject.read(tmp_path)).select((), Target("3.13", platforms.AMD64))[0]]

    for name in "ab":
        tiny_wheel(tmp_path / "wheels", name)
    lock(write_files(tmp_path, {"pyproject.toml": PYPROJECT}))
    assert (packages(), packages(), len(asked)) == (["a"], ["a"], 1)
    write_files(tmp_path, {"pyproject.toml": PYPROJECT.replace('groups = ["one"]', 'groups = ["other"]')})
    assert packages() == ["b"]


def test_an_answer_follows_the_environment_and_survives_a_damaged_cache(tmp_path, monkeypatch, asked):
    for name in ("first", "second"):
        monkeypatch.setenv("UV_CREDENTIALS_DIR", str(tmp_path / name))
        assert uv.remembered(tmp_path, "auth", "dir").strip() == str(tmp_path / name)
    (path,) = store.cache_folder("answers").iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    assert (uv.remembered(tmp_path, "auth", "dir").strip(), len(asked)) == (str(tmp_path / "second"), 3)


def test_an_address_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(uv, "run", lambda *arguments: "a @ https://files.example/made-up-token/a.whl")
    assert "made-up-token" in uv.remembered(tmp_path, "export")
    assert list(store.cache_folder("answers").iterdir()) == []


def test_uv_answers_where_the_cache_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CREDENTIALS_DIR", str(tmp_path / "logins"))
    write_files(tmp_path, {"cache": "A file is in its place."})
    assert uv.remembered(tmp_path, "auth", "dir").strip() == str(tmp_path / "logins")
