"""imgtool works when it is installed, away from its checkout."""

import shutil
import sys

import pytest
from uv import find_uv_bin

from helpers import ALL, CHECKOUT, git_commit, inspect, run

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_imgtool_builds_the_triton_stack(source, triton_layers, new_tag, tmp_path):
    copy = tmp_path / "checkout"
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".git", ".*_cache", ".venv", "__pycache__"))
    if source == "wheel":
        run(find_uv_bin(), "build", "--python", sys.executable, "--out-dir", tmp_path, copy, check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        package = f"git+{git_commit(copy).as_uri()}"
    folders = {"UV_TOOL_DIR": tmp_path / "tools", "UV_TOOL_BIN_DIR": tmp_path / "bin"}
    run(find_uv_bin(), "tool", "install", "--python", sys.executable, package, env=folders, check=True)
    shutil.rmtree(copy)

    tag = new_tag()
    command = [tmp_path / "bin/imgtool", "build", "--stack=triton", "--arch", ALL, "--tag", tag, "--json"]
    result = run(*command, cwd=tmp_path, env={"IMGTOOL_CACHE_DIR": tmp_path / "cache", "VIRTUAL_ENV": None})
    assert result.status == 0, result
    assert len(result.findings("triton.matmul", status="pass")) == 3
    assert inspect(tag)["RootFS"]["Layers"] == triton_layers
