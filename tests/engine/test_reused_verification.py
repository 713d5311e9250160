"""A build verifies again only what its change can affect."""

import pytest

from helpers import imgtool, lock, tiny_wheel, write_files
from imgtool.build import verification

pytestmark = [pytest.mark.engine, pytest.mark.slow]

PYPROJECT = """
[project]
name = "edited"
version = "1"
requires-python = ">=3.11,<3.14"
dependencies = ["plain==1", "uses"]
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[tool.uv]
no-index = true
find-links = ["wheels"]
"""
CONFIG = 'arch = "9.0"\nptxas = "bundled"\ncommands.own.run = "true"\n[env]\nPYTHONPATH = "/opt/project"\n'
WHOLE = {"plain", "uses", "edited", "toolchain.cc", "commands.own", "audit.device-code"}


def test_an_edit_runs_the_projects_own_steps_and_any_other_change_runs_those_that_it_affects(
    tmp_path, new_tag, monkeypatch
):
    for version in ("1", "2"):
        tiny_wheel(tmp_path / "wheels", "plain", version)
    tiny_wheel(tmp_path / "wheels", "uses", files={"uses.py": "import inner"}, requires=["inner"])
    tiny_wheel(tmp_path / "wheels", "inner")
    lock(write_files(tmp_path, {"pyproject.toml": PYPROJECT, "imgtool.toml": CONFIG, "edited/__init__.py": ""}))
    tag = new_tag()

    def ran(files, *flags, failures=()):
        result = imgtool("build", "-C", write_files(tmp_path, files), "--tag", tag, "--json", *flags)
        assert {f["subject"] for f in result.findings("imports.package", status="fail")} == set(failures), result
        assert result.status == bool(failures), result
        again = [f for f in result.findings() if not f["evidence"].get("reused")]
        names = WHOLE & {f["subject"] if f["id"] == "imports.package" else f["id"] for f in again}
        assert result.findings("audit.device-code")[0]["subject"] == result.findings("check.image")[0]["subject"]
        assert bool(result.findings("check.reuse")) == (names != WHOLE)
        return names

    assert ran({}) == WHOLE
    assert ran({"edited/__init__.py": "EDITED = 1"}) == {"edited", "commands.own"}
    assert ran({"inner.py": "raise RuntimeError"}, failures=["uses"]) == {"uses", "commands.own", "audit.device-code"}
    (tmp_path / "inner.py").unlink()
    lock(write_files(tmp_path, {"pyproject.toml": PYPROJECT.replace("plain==1", "plain==2")}))
    assert {"plain", "uses", "audit.device-code"} <= ran({}) < WHOLE

    write_files(tmp_path, {"imgtool.toml": 'commands.fails.run = "false"\n' + CONFIG})
    assert imgtool("verify", tag, "-C", tmp_path, "--probe=commands").status == 1
    assert ran({"imgtool.toml": CONFIG, "edited/__init__.py": "EDITED = 2"}) == WHOLE
    monkeypatch.setattr(verification, "__version__", "later")
    assert ran({}) == WHOLE
    assert ran({"imgtool.toml": CONFIG + 'CHANGED = "1"'}) == WHOLE
    assert ran({"imgtool.toml": 'steps.final = ["true"]\n' + CONFIG + 'CHANGED = "1"'}) == WHOLE
