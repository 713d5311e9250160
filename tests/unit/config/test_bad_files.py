"""Malformed files, variables and streams get a message that names the cause, and never a traceback."""

import json
import os
import subprocess

import pytest

from helpers import IMGTOOL, imgtool, run, uv_project, write_files
from imgprobe import findings
from imgtool.commands import flags
from imgtool.config import config_file
from imgtool.store import history

PROJECT = '[project]\nname = "demo"\nversion = "1"\n'
FINDING = {"id": "check.image", "status": "pass", "arch": None, "level": "read", "subject": "a", "message": "b"}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = uv_project(tmp_path_factory.mktemp("project"), config='arch = "9.0"')
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("pyproject.toml", PROJECT + '[tool.uv.index]\nurl = "wheels"', "[[tool.uv.index]]"),
        ("pyproject.toml", PROJECT + "requires-python = 3.11", "`project.requires-python`"),
        ("pyproject.toml", PROJECT + 'requires-python = "3.11"', "range of versions"),
        ("pyproject.toml", PROJECT + "[[dependency-groups]]", "single brackets"),
        ("pyproject.toml", PROJECT + "dependencies = [1]", "`project.dependencies[0]`"),
        ("pyproject.toml", PROJECT + '[tool.uv.sources]\na = "b"', "`tool.uv.sources.a"),
        ("pyproject.toml", "tool = 1", "`tool`: it should be a table"),
        pytest.param("pyproject.toml", "a = " + "[" * 2000 + "]" * 2000, "nested", id="deep lists"),
        pytest.param("imgtool.toml", "a." * 2000 + "a = 1", "nested", id="deep tables"),
        ("uv.toml", 'index = "http://mirror.example/simple"', "[[index]]"),
        ("uv.toml", 'index-url = "http://[mirror.example/simple"', "not an address"),
        ("uv.lock", '[[package]]\nname = "a"', "`package[0].source` is missing"),
        ("uv.lock", '[[package]]\nname = "a"\nsource = { registry = "wheels" }', "`version`"),
        ("uv.lock", "package = 1", "`package`"),
        pytest.param("uv.lock", "[[package]]\n" * 5001, "limit of 5,000", id="packages"),
        pytest.param("imgtool.toml", "".join(f"[venvs.v{n}]\n" for n in range(65)), "limit of 64", id="venvs"),
        pytest.param("imgtool.toml", f"[matrix]\nbase = {['a'] * 100}\narch = {['9.0'] * 100}", "10,000", id="cells"),
    ],
)
def test_a_malformed_or_huge_file_is_named_with_the_cause(tmp_path, locked, name, text, said):
    imgtool("check", cwd=write_files(tmp_path, {**locked, name: text})).refused(2, name, said)


def test_a_config_at_the_limits_is_read(tmp_path):
    venvs = "".join(f"[venvs.v{n}]\n" for n in range(64))
    text = f"{venvs}[matrix]\nbase = {['a'] * 16}\narch = {['9.0'] * 16}"
    assert len(config_file.find(write_files(tmp_path, {"imgtool.toml": text}))[0].venvs) == 64


@pytest.mark.parametrize("name", ["imgtool.toml", "pyproject.toml"])
def test_a_dangling_link_is_not_taken_for_an_absent_file(tmp_path, name):
    (tmp_path / name).symlink_to("gone.toml")
    imgtool("check", "--arch=9.0", cwd=tmp_path).refused(2, name, "link to gone.toml")


@pytest.mark.parametrize(
    "address", ["http://me:hunter2@[mirror.example/simple", "http://me:hunter2/x@localhost", "http://"]
)
def test_a_malformed_index_variable_is_named_without_its_password(tmp_path, locked, address):
    result = imgtool("check", cwd=write_files(tmp_path, locked), env={"UV_DEFAULT_INDEX": address})
    result.refused(2, "UV_DEFAULT_INDEX", "not an address")
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize(
    ("change", "field"),
    [({"id": None}, "id"), ({"evidence": {"digests": 5}}, "evidence.digests"), ({"status": "good"}, "status")],
)
def test_a_malformed_report_is_not_promoted(tmp_path, change, field):
    assert findings.from_json(json.dumps({"findings": [FINDING]}))[0].id == "check.image"
    write_files(tmp_path, {"r.json": json.dumps({"findings": [{**FINDING, **change}]})})
    reference = f"localhost/a@sha256:{'0' * 64}"
    imgtool("promote", reference, "--tag=localhost/a:b", "--report=r.json", cwd=tmp_path).refused(2, "r.json", field)


def test_closed_standard_output_is_an_error():
    run("sh", "-c", '"$@" >&-', "sh", *IMGTOOL, "schema").refused(2, "Standard output is closed")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*IMGTOOL, "schema"], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 2)


def test_an_unexpected_exception_is_short_unless_verbose_and_is_masked(monkeypatch):
    def crash(*arguments):
        raise KeyError(os.environ["A_TOKEN"])

    monkeypatch.setattr(flags, "project_options", crash)
    short, long = (imgtool("check", *more, env={"A_TOKEN": "hunter22"}) for more in ([], ["--verbose"]))
    short.refused(1, "KeyError", "--verbose")
    assert "Traceback" in long.stderr
    assert "hunter22" not in short.stderr + long.stderr


def test_a_damaged_record_of_the_last_build_counts_as_none(tmp_path, monkeypatch):
    monkeypatch.setenv("IMGTOOL_CACHE_DIR", str(tmp_path))
    history.remember(tmp_path, "team/a:1")
    assert history.last_built(tmp_path) == "team/a:1"
    (tmp_path / "last-built" / history.key(tmp_path)).write_bytes(b"\xff\0")
    assert history.last_built(tmp_path) is None
