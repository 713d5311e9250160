"""The configs of an earlier release describe the same images today."""

import shutil

import pytest

import releases
from helpers import imgtool, write_files

pytestmark = pytest.mark.wheels

ENV = {"IMGTOOL_BASE": None, "TEAM_TOKEN": "a token"}


@pytest.fixture
def every_key(tmp_path):
    folder = shutil.copytree(releases.FILES / "every-key", tmp_path / "project")
    return write_files(folder, {"setup.sh": "true", "key.txt": "a key", "templates/_unused.j2": ""})


def test_the_config_that_init_wrote_is_checked_for_its_targets():
    result = imgtool("check", "-C", releases.FILES / "init", "--json", env=ENV, check=True)
    assert {f["arch"] for f in result.findings("check.triton", status="pass")} == {"9.0", "10.0", "10.3"}


def test_a_matrix_has_the_same_cells(every_key):
    cells = imgtool("matrix", "-C", every_key, "--format=github", env=ENV, check=True).report["include"]
    for before, now in zip(releases.read_json("every-key/matrix.json")["include"], cells, strict=True):
        assert before.items() <= now.items()


def test_the_keys_reach_the_dockerfile_and_the_build_command(every_key, tmp_path):
    command = imgtool("render", "-C", every_key, "-o", tmp_path / "out", env=ENV, check=True).stdout
    for text in ("compression=gzip", "id=token,env=TEAM_TOKEN", f"id=key,src={every_key}/key.txt", "linux/amd64"):
        assert text in command
    dockerfile = (tmp_path / "out/Dockerfile").read_text()
    expected = [
        "FROM debian:13-slim",
        " less",
        'TORCH_CUDA_ARCH_LIST="9.0 10.3"',
        'VIRTUAL_ENV="/opt/main"',
        'IN_THE_IMAGE="yes"',
        "/setup/setup.sh",
        "--ptxas-mode=bundled",
        'WORKDIR "/opt/work"',
        'org.opencontainers.image.title="trainer"',
        "USER 1234:1234",
    ]
    assert [text for text in expected if text not in dockerfile] == []
