"""`imgtool matrix`, and the CI files that teams copy."""

import json
import re
import shlex
import shutil

import pytest
import yaml

from helpers import CHECKOUT, imgtool, run, uv_project
from imgtool.commands import load

pytestmark = pytest.mark.wheels

EXAMPLES = CHECKOUT / "examples/ci"
NAMES = ["hopper-amd64", "blackwell-amd64", "blackwell-arm64"]


def test_with_no_matrix_there_is_one_cell():
    result = imgtool("matrix", "--stack=triton", "--arch=gb300", "--format=github", check=True)
    (cell,) = json.loads(result.stdout)["include"]
    assert (cell["name"], cell["platforms"], cell["tag"]) == ("sm103", "linux/arm64", "imgtool-triton:sm103")
    result = imgtool("matrix", "--stack=triton", "--arch=9.0 10.3", "--format=gitlab", check=True)
    (line,) = yaml.safe_load(result.stdout)["build:sm90-sm103"]["script"]
    assert shlex.split(line) == ["imgtool", "build", "--only=sm90-sm103", "--stack=triton", "--arch=9.0 10.3"]


def test_each_cell_is_checked_and_a_failing_one_is_still_listed(tmp_path):
    uv_project(tmp_path, "triton==3.5.0", config='[matrix]\narch = ["9.0", "10.3"]')
    result = imgtool("matrix", "-C", tmp_path, "--json")
    assert result.status == 1
    assert [(cell["name"], cell["ok"]) for cell in result.report["cells"]] == [("sm90", True), ("sm103", False)]
    assert result.finding("check.triton", status="fail")["evidence"]["cell"] == "sm103"
    assert imgtool("matrix", "-C", tmp_path).stdout.endswith("pass  sm90\nFAIL  sm103\n")


def test_a_flag_may_not_contradict_an_axis_but_a_variable_gives_way():
    imgtool("matrix", "-C", EXAMPLES, "--arch=9.0").refused(2, "varies", "--only")
    imgtool("matrix", "-C", EXAMPLES, "--only=hoper-amd64").refused(2, "Did you mean hopper-amd64")
    imgtool("matrix", "-C", EXAMPLES, "--tag=a/b:c").refused(2, "{name}")
    imgtool("build", "-C", EXAMPLES).refused(2, "--only", "--all")
    imgtool("build", "-C", EXAMPLES, "--all", "--push", "--no-verify").refused(2, "verified")
    result = imgtool("matrix", "-C", EXAMPLES, "--json", env={"IMGTOOL_ARCH": "8.0"}, check=True)
    assert [cell["name"] for cell in result.report["cells"]] == NAMES


def test_the_gitlab_pipeline_extends_the_example_jobs():
    printed = imgtool("matrix", "-C", EXAMPLES, "--format=gitlab", "--gitlab-include=gitlab-jobs.yml", check=True)
    pipeline = yaml.safe_load(printed.stdout)
    defined = yaml.safe_load((EXAMPLES / pipeline.pop("include")[0]["local"]).read_text())
    assert list(pipeline) == ["stages", *(f"{stage}:{name}" for name in NAMES for stage in pipeline["stages"])]
    job = pipeline["promote:blackwell-arm64"]
    assert job["needs"] == ["build:blackwell-arm64", "verify:blackwell-arm64"]
    assert set(re.findall(r"\$\{?(CELL\w*)", str(defined))) == job["variables"].keys()
    assert job["extends"] in defined


def test_the_workflow_uses_only_what_the_matrix_has():
    printed = json.loads(imgtool("matrix", "-C", EXAMPLES, "--format=github", check=True).stdout)
    used = set(re.findall(r"\bmatrix\.(\w+)", (EXAMPLES / "github.yml").read_text()))
    assert {"name"} < used <= printed["include"][0].keys()


@pytest.mark.parametrize("name", ["github.yml", "gitlab.yml", "gitlab-jobs.yml"])
def test_the_examples_use_only_flags_that_exist(name):
    text = re.sub(r"\\?\n +(?=--)", " ", (EXAMPLES / name).read_text())
    calls = re.findall(r"imgtool (matrix|build|verify|promote) (.*)", text)
    assert calls
    for command, rest in calls:
        assert set(re.findall(r"--[a-z-]+", rest)) <= {x for each in load(command).params for x in each.opts}


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint, which .ci/run takes from conda-forge")
def test_actionlint_accepts_the_workflow(tmp_path):
    assert run("actionlint", EXAMPLES / "github.yml").status == 0
    (tmp_path / "broken.yml").write_text((EXAMPLES / "github.yml").read_text().replace("needs: plan", "needs: pan"))
    assert run("actionlint", tmp_path / "broken.yml").status == 1
