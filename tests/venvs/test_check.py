"""`imgtool check` on real locks."""

import runpy

import pytest

from helpers import ALL, CHECKOUT, imgtool, run, uv_project

pytestmark = pytest.mark.wheels

TOOLKIT = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.2.2"
SETUP_WITH_ITS_OWN_LIST = """
cc_flag = []
cc_flag.append("-gencode")
cc_flag.append("arch=compute_75,code=sm_75")
if True:
    cc_flag.append("-gencode")
    cc_flag.append("arch=compute_90a,code=sm_90a")
cc_flag.append("-DKEPT")
flags = {"cxx": ["-O3", "-std=c++17"], "nvcc": ["-std=c++17", "-lineinfo"] + cc_flag}
"""


def check(folder, *flags, arch=ALL):
    platform = [] if any("--platform" in flag for flag in flags) else ["--platform=linux/amd64"]
    result = imgtool(
        "check", "-C", folder, "--arch", arch, "--json", *platform, *flags, env={"DOCKER_HOST": "unix:///none"}
    )
    assert result.status == int(not result.report["ok"]), result
    assert {finding["level"] for finding in result.findings()} == {"read"}
    return result


def test_torch_290_serves_hopper_but_not_b300_and_has_no_cuda_on_arm(tmp_path):
    uv_project(tmp_path, "torch==2.9.0")
    assert check(tmp_path).failures() == {("check.triton", "10.3"), ("check.nvrtc", "10.3")}
    assert check(tmp_path, arch="9.0").failures() == set()
    arm = check(tmp_path, "--platform=linux/arm64", arch="9.0")
    assert "2.11" in arm.finding("check.torch", status="fail")["remedy"]


def test_torch_2100_fails_for_b300_by_its_nvrtc_and_a_waiver_keeps_that_visible(tmp_path):
    uv_project(tmp_path, "torch==2.10.0")
    assert check(tmp_path).failures() == {("check.nvrtc", "10.3")}
    assert "torch 2.11" in check(tmp_path).finding("check.nvrtc", arch="10.3")["remedy"]

    waiver = '[[waive]]\nid = "check.nvrtc"\nreason = "We use no run-time kernels."\n'
    (tmp_path / "imgtool.toml").write_text(waiver + 'arch = "9.0"')
    assert check(tmp_path).status == 1
    (tmp_path / "imgtool.toml").write_text(waiver + 'arch = "b300"\nsubject = "/opt/*"')
    assert "We use no" in check(tmp_path).finding("check.nvrtc", arch="10.3", status="warn")["message"]
    assert check(tmp_path).status == 0


def test_torch_2110_passes_everywhere_given_a_driver_for_cuda_13(tmp_path):
    uv_project(tmp_path, "torch==2.11.0")
    assert check(tmp_path, "--platform=amd64,arm64", "--driver=580.65.06").failures() == set()
    assert check(tmp_path, "--driver=570").failures() == {("check.driver", arch) for arch in ALL.split(",")}


def test_torch_27_refuses_b300_in_its_list(tmp_path):
    assert ("check.arch-list", "10.3") in check(uv_project(tmp_path, "torch==2.7.1")).failures()


def test_an_assembler_that_does_not_know_the_gpu_or_is_refused_fails_unless_the_rule_may_choose(tmp_path):
    uv_project(tmp_path, "triton==3.4.0", TOOLKIT)
    assert check(tmp_path, "--ptxas-mode=bundled").failures() == {("check.assembler", "10.3")}
    assert (
        "does not accept"
        in check(tmp_path, "--ptxas-mode=toolkit").finding("check.assembler", arch="9.0", status="fail")["message"]
    )
    assert (
        check(tmp_path).finding("check.assembler", arch="10.3", status="pass")["evidence"]["ptxas_version"] == "12.9.86"
    )


def test_what_only_the_base_can_answer_is_a_skip(tmp_path):
    result = check(uv_project(tmp_path, "triton==3.5.1"), "--ptxas-mode=toolkit")
    assert {finding["status"] for finding in result.findings("check.assembler")} == {"skip"}


def test_one_library_for_two_cuda_majors(tmp_path):
    result = check(uv_project(tmp_path, "torch==2.11.0", "nvidia-nccl-cu12"))
    assert "Drop nvidia-nccl-cu12" in result.finding("check.duplicates", status="fail")["remedy"]


@pytest.mark.parametrize(("torch", "status"), [("2.16.0", "fail"), ("2.15.0", "pass")])
def test_a_known_bad_pair(tmp_path, torch, status):
    result = check(uv_project(tmp_path, f"torch=={torch}", "transformer-engine==2.21.0"))
    assert result.finding("check.pairs")["status"] == status


@pytest.mark.parametrize("stack", ["megatron", "nemotron", "triton"])
def test_the_built_in_stacks_pass_on_both_platforms(tmp_path, stack):
    result = check(tmp_path, f"--stack={stack}", "--platform=amd64,arm64")
    assert {finding["status"] for finding in result.findings()} == {"pass"}


def test_the_nemotron_stack_has_every_pin_of_the_megatron_stack():
    def pins(stack):
        return set((CHECKOUT / "docker/stacks" / stack / "requirements.txt").read_text().split())

    assert pins("megatron") < pins("nemotron")


def test_the_nemotron_example_compiles_mamba_for_its_target_alone(tmp_path):
    imgtool("render", "-C", CHECKOUT / "examples/nemotron", "-o", tmp_path, check=True)
    assert (tmp_path / "Dockerfile").read_text().count("cd /src && /tools/only-targets") == 2
    (tmp_path / "setup.py").write_text(SETUP_WITH_ITS_OWN_LIST)
    assert run("sh", tmp_path / "tools/only-targets", cwd=tmp_path).status == 0
    assert runpy.run_path(str(tmp_path / "setup.py"))["flags"] == {"cxx": ["-O3"], "nvcc": ["-lineinfo", "-DKEPT"]}


def test_a_stack_renders_the_same_bytes_however_its_targets_are_spelt(tmp_path):
    def render(name, arch):
        imgtool("render", "--stack=megatron", "--arch", arch, "-o", tmp_path / name, check=True)
        return {
            path.relative_to(tmp_path / name): path.read_bytes()
            for path in (tmp_path / name).rglob("*")
            if path.is_file()
        }

    first = render("first", ALL)
    assert len(first) > 50
    assert render("second", " B300;sm_90  100,9.0 ") == first
    assert render("first", ALL) == first


def test_a_password_in_the_projects_own_index_address_is_in_no_file_of_the_context(tmp_path):
    index = '[[tool.uv.index]]\nname = "own"\nurl = "https://me:hunter2@index.example.com/"\nexplicit = true'
    folder = uv_project(tmp_path / "project", extra=index, config='arch = "9.0"')
    imgtool("render", "-C", folder, "-o", tmp_path / "out", check=True)
    assert "https://index.example.com/" in (tmp_path / "out/project/opt/project/pyproject.toml").read_text()
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert "hunter2" in (folder / "pyproject.toml").read_text()
