"""Each probe fails on a real fault, and passes without it."""

import shutil
import sys

import pytest

from helpers import ALL, CHECKOUT, imgtool, run, write_files
from imgprobe.gpus import BY_ARCH

pytestmark = pytest.mark.wheels

TOOLKIT = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart,nvrtc]==13.2.2"


def verify(venv, *flags, arch=ALL, **options):
    return imgtool("verify", "--venv", venv, *(["--arch", arch] if arch else []), "--json", *flags, **options)


def test_every_known_architecture_compiles_and_nothing_claims_a_gpu(make_venv):
    venv = make_venv("triton==3.9.0", TOOLKIT.replace("13.2.2", "13.4.3"))
    result = verify(venv, arch=",".join(BY_ARCH), env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.status == 0, result
    uses = {f["arch"]: f["evidence"]["uses"] for f in result.findings("triton.matmul", status="pass")}
    assert uses == {
        **dict.fromkeys(["8.0", "8.6", "8.9", "12.0", "12.1"], "mma.sync"),
        **dict.fromkeys(["10.0", "10.3", "10.7"], "tcgen05"),
        "9.0": "wgmma",
        "11.0": "mma",
    }
    for id in ("toolchain.nvcc", "toolchain.nvrtc"):
        assert len(result.findings(id, status="pass", level="compiled")) == 10
    assert len(result.findings("triton.run", status="skip")) == 10
    assert not result.findings(level="ran-on-gpu")


def test_a_probe_with_no_library_is_a_skip_unless_it_was_asked_for(make_venv):
    venv = make_venv()
    assert verify(venv, arch="9.0").finding("te.installed")["status"] == "skip"
    assert verify(venv, "--probe=te").failures() == {("te.installed", None)}


def test_a_linked_venv_whose_cache_is_hidden_is_an_empty_package(make_venv, uv_cache, tmp_path):
    venv = make_venv("triton==3.5.1", mode="symlink")
    # Other tests are using the cache, so this venv reaches it through a link, which does not exist at first.
    way_in = tmp_path / "cache"
    for link in [path for path in (venv / "lib").rglob("*") if path.is_symlink()]:
        target = way_in / link.resolve().relative_to(uv_cache.resolve())
        link.unlink()
        link.symlink_to(target)
    assert run(venv / "bin/python", "-c", "import triton").status == 0
    assert "empty package" in verify(venv, "--probe=imports").finding("imports.triton", status="fail")["message"]
    way_in.symlink_to(uv_cache)
    assert verify(venv, "--probe=imports").finding("imports.triton")["status"] == "pass"


def test_a_venv_whose_python_is_gone_is_a_failure(make_venv):
    venv = make_venv()
    (venv / "bin/python").unlink()
    assert verify(venv).failures() == {("imports.python", None)}


def test_nvrtc_128_does_not_know_b300_and_129_does(make_venv, uv):
    venv = make_venv("nvidia-cuda-nvrtc-cu12==12.8.93")
    result = verify(venv, "--probe=toolchain", arch="10.0,10.3")
    assert result.finding("toolchain.nvrtc", arch="10.0")["status"] == "pass"
    assert "12.9" in result.finding("toolchain.nvrtc", arch="10.3", status="fail")["remedy"]
    uv("pip", "install", "--python", venv, "nvidia-cuda-nvrtc-cu12==12.9.86")
    assert verify(venv, "--probe=toolchain", arch="10.3").finding("toolchain.nvrtc")["status"] == "pass"


def test_a_missing_compiler_header_or_toolkit_fails_the_toolchain(make_venv, tmp_path):
    venv = make_venv(TOOLKIT)

    def failures(**env):
        return verify(venv, "--probe=toolchain", arch="9.0", env=env).failures()

    assert failures() == set()
    assert failures(CC="/no/such/cc") == {("toolchain.cc", None)}
    assert failures(CUDA_HOME=tmp_path) == {("toolchain.nvcc", "9.0")}
    next(venv.rglob("cuda_bf16.hpp")).unlink()
    assert failures() == {("toolchain.nvcc", "9.0")}


def test_the_probes_run_from_a_checkout_with_nothing_installed(make_venv):
    venv = make_venv("triton==3.5.1")
    command = [venv / "bin/python", "-B", "-m", "imgprobe", "verify", "--venv", venv, "--arch", "h100"]
    result = run(*command, env={"PYTHONPATH": CHECKOUT / "docker"})
    assert result.status == 0, result
    assert "Not yet run on this GPU: triton." in " ".join(result.stdout.split())


@pytest.fixture
def driver(tmp_path):
    """A stand-in libcuda that reports a GPU and can run nothing. It tests detection, not the GPU steps."""
    if not shutil.which("gcc") or sys.platform != "linux":
        pytest.skip("the stand-in driver needs gcc on Linux")

    def make(name, major, minor, error=0, count=1, version="580.65.06", cuda=13000, mig=0):
        source = f"""
        #include <string.h>
        int cuInit(int flags) {{ return {error}; }}
        int cuGetErrorString(int code, const char **text) {{ *text = "stand-in error"; return 0; }}
        int cuDeviceGetCount(int *count) {{ *count = {count}; return 0; }}
        int cuDeviceGet(int *device, int index) {{ *device = index; return 0; }}
        int cuDeviceGetName(char *out, int size, int device) {{ strcpy(out, "{name}"); return 0; }}
        int cuDeviceGetPCIBusId(char *out, int size, int device) {{ strcpy(out, "0000:01:00.0"); return 0; }}
        int cuDriverGetVersion(int *version) {{ *version = {cuda}; return 0; }}
        int nvmlInit_v2(void) {{ return 0; }}
        int nvmlSystemGetDriverVersion(char *out, unsigned size) {{ strcpy(out, "{version}"); return 0; }}
        int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **handle) {{ return strcmp(id, "0000:01:00.0"); }}
        int nvmlDeviceGetMigMode(void *handle, unsigned *now, unsigned *next) {{ *now = {mig}; return 0; }}
        int cuDeviceGetAttribute(int *out, int key, int device) {{ *out = key == 75 ? {major} : {minor}; return 0; }}
        """
        folder = write_files(tmp_path / "driver", {"driver.c": source})
        run("gcc", "-shared", "-fPIC", folder / "driver.c", "-o", folder / "libcuda.so.1", check=True)
        shutil.copy(folder / "libcuda.so.1", folder / "libnvidia-ml.so.1")
        return {"LD_LIBRARY_PATH": folder}

    return make


def test_targets_default_to_the_gpu_present_and_a_run_that_did_not_happen_is_no_pass(make_venv, driver):
    venv, env = make_venv("triton==3.5.1"), driver("NVIDIA H100", 9, 0)
    result = verify(venv, "--probe=triton", arch=None, env=env)
    assert {f["arch"] for f in result.findings()} == {"9.0"}
    assert "needs torch" in result.finding("triton.run", status="skip", level="read")["message"]
    assert verify(venv, "--probe=triton", "--require-gpu", arch=None, env=env).failures() == {("check.gpu", None)}


def test_a_gpu_that_is_not_a_target_is_named_and_does_not_satisfy_require_gpu(make_venv, driver):
    venv, env = make_venv(), driver("NVIDIA L4", 8, 9)
    assert "NVIDIA L4" in verify(venv, "--probe=imports", env=env).finding("check.gpu", status="warn")["message"]
    verify(venv, "--require-gpu", env=env).refused(3, "NVIDIA L4", "8.9")


def test_require_gpu_gives_the_drivers_own_error(make_venv, driver):
    verify(make_venv(), "--require-gpu", env=driver("none", 0, 0, error=803)).refused(3, "error 803", "cuda-compat")


def test_the_node_is_described_and_its_driver_is_judged_against_the_venv(make_venv, driver):
    venv = make_venv("nvidia-cuda-runtime==13.2.86")

    def node(*flags, **changes):
        return verify(venv, "--probe=node", *flags, arch=None, env=driver("NVIDIA B300", 10, 3, **changes))

    good = node(count=8)
    assert good.finding("node.gpus")["message"] == "8 x NVIDIA B300 (10.3, MIG off), with driver 580.65.06."
    assert good.finding("node.driver", arch="10.3")["status"] == "pass"
    assert node(version="575.57.08", cuda=12090).failures() == {("node.driver", "10.3")}
    assert "compatibility" in node(version="575.57.08").finding("node.driver", status="warn")["message"]
    assert "MIG on" in node(mig=1).finding("node.gpus", status="warn")["message"]
    node("--ranks=8", "--require-gpu", count=7).refused(3, "8 GPUs are required", "shows 7")
    broken = verify(venv, "--probe=node", env=driver("none", 0, 0, error=803))
    assert "cuda-compat" in broken.finding("node.gpus", status="warn")["remedy"]


def test_a_gpu_command_sees_every_gpu_of_its_target_and_no_other_command_sees_any(make_venv, driver, tmp_path):
    config = """
    commands.with = { run = 'test "$CUDA_VISIBLE_DEVICES" = 4,6', gpu = true }
    commands.without.run = 'test -z "$CUDA_VISIBLE_DEVICES"'
    """
    env = {**driver("NVIDIA H100", 9, 0, count=2), "CUDA_VISIBLE_DEVICES": "4,6"}
    folder = write_files(tmp_path, {"imgtool.toml": config})
    result = verify(make_venv(), "--probe=commands", "-C", folder, arch="9.0,10.3", env=env)
    assert {(f["id"], f["arch"], f["status"], f["level"]) for f in result.findings() if "commands" in f["id"]} == {
        ("commands.with", "9.0", "pass", "ran-on-gpu"),
        ("commands.with", "10.3", "skip", "read"),
        ("commands.without", None, "pass", "ran-on-cpu"),
    }
