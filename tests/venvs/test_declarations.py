"""What a project declares reaches the `imports` probe, in an image and in a venv of this machine."""

import sys

import pytest

from helpers import imgtool, lock, tiny_wheel, uv, write_files
from imgprobe import declarations
from imgprobe.declarations import Declarations
from imgtool.config.schema import Config
from imgtool.project.declarations import of_venvs

PYPROJECT = """
[project]
name = "demo"
version = "1"
requires-python = ">=3.11,<3.14"
dependencies = ["Plain_Lib", "member"]
optional-dependencies = { chosen = ["of-extra"], other = ["shared"] }

[dependency-groups]
dev = ["of-group"]
docs = ["deep"]

[tool.uv]
no-index = true
find-links = ["wheels"]
override-dependencies = ["Deep==1"]
exclude-dependencies = ["gone"]
workspace.members = ["packages/*"]
sources.member.workspace = true
"""
MEMBER = '[project]\nname = "member"\nversion = "1"\ndependencies = ["of-member"]\n[tool.uv]\npackage = false\n'
CONFIG = 'arch = "h200"\nvenvs.main.extras = ["chosen"]\nimports = { also = ["a.b"], skip = ["c*"] }\n'


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("declaring")
    for name in ("of-extra", "of-group", "of-member", "shared", "deep"):
        tiny_wheel(folder / "wheels", name)
    tiny_wheel(folder / "wheels", "plain-lib", requires=["deep>1", "shared", "of-group", "gone"])
    files = {"pyproject.toml": PYPROJECT, "packages/member/pyproject.toml": MEMBER, "imgtool.toml": CONFIG}
    return lock(write_files(folder, files))


def test_an_image_stores_them_above_every_run_step(project, tmp_path):
    imgtool("render", "-C", project, "-o", tmp_path, check=True)
    assert declarations.stored(tmp_path / f"declarations{declarations.PATH}") == Declarations(
        ("of-extra", "of-group", "of-member", "plain-lib"),
        ("deep", "gone"),
        ("a.b",),
        ("c*",),
        (),
        ("H200",),
        ("/opt/project",),
    )
    assert "RUN" not in (tmp_path / "Dockerfile").read_text().split("COPY --link declarations/ /")[1]


def test_direct_dependencies_apply_only_to_the_projects_own_venv(project, tmp_path):
    for venv in (project / ".venv", tmp_path / "other"):
        uv("venv", "--python", sys.executable, venv)
        wheels = [*project.glob("wheels/plain_lib*"), *project.glob("wheels/of_member*")]
        uv("pip", "install", "--no-deps", "--python", venv, *wheels)
    assert of_venvs(project, Config(), [str(project / ".venv")]).direct == ("of-member", "plain-lib")
    assert of_venvs(project, Config(), [str(tmp_path / "other")]) == Declarations(None, ("deep", "gone"))
    uv("pip", "install", "--python", tmp_path / "other", tiny_wheel(tmp_path, "demo"))
    assert of_venvs(project, Config(), [str(tmp_path / "other")]).direct == ("demo", "of-member", "plain-lib")


def test_a_kubernetes_job_gets_no_flag_that_an_older_image_refuses(project):
    job = imgtool("verify", "example.com/train:v1", "--launcher=kubernetes", "-C", project, check=True)
    assert "--image=" in job.stdout
    assert "--imports" not in job.stdout
