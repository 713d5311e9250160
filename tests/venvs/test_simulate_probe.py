"""The `simulate` probe on small packages and commands that call the CUDA driver themselves."""

import json
import shutil
import sys

import pytest

from helpers import ALLOCATES_100_GIB, CHECKOUT, imgtool, tiny_wheel, write_files

pytestmark = pytest.mark.skipif(not shutil.which("gcc") or shutil.which("nvidia-smi"), reason="needs gcc and no GPU")

READS_THE_GPU = """
import ctypes
cuda, major = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0)
cuda.cuDeviceGetAttribute(ctypes.byref(major), 75, 0)
"""
HOPPER_ONLY = READS_THE_GPU + "assert major.value == 9, 'these kernels are for Hopper'\n"


@pytest.fixture
def venv(make_venv):
    return make_venv()


@pytest.fixture
def add(venv, uv, tmp_path):
    def install(name, source, requires=(), files=None):
        wheel = tiny_wheel(tmp_path / "wheels", name, "1", requires, files={f"{name}.py": source, **(files or {})})
        uv("pip", "install", "--python", venv, "--no-deps", "--reinstall", wheel)

    return install


@pytest.fixture
def verify(venv, tmp_path):
    def run_probes(*flags, env=None, **commands):
        tables = [f"commands.{name} = {{ gpu = true, {table} }}\n" for name, table in commands.items()]
        write_files(tmp_path, {"imgtool.toml": "".join(tables)})
        return imgtool("verify", "--venv", venv, "-C", tmp_path, "--arch=9.0,10.3", "--json", *flags, env=env)

    return run_probes


def python(source):
    return f"run = {json.dumps(['python', '-c', source])}"


def statuses(result, id):
    return {(f["subject"].rpartition("/")[2], f["arch"]): f["status"] for f in result.findings(id)}


def test_a_package_that_refuses_the_gpu_as_it_loads_fails_until_it_is_replaced(add, verify):
    add("kernels", HOPPER_ONLY)
    result = verify("--probe=imports", "--probe=simulate")
    assert result.finding("imports.package")["status"] == "skip"
    assert result.failures() == {("simulate.imports.package", "10.3")}
    failed = result.finding("simulate.imports.package", arch="10.3", level="simulated")
    assert "these kernels are for Hopper" in failed["message"]
    add("kernels", READS_THE_GPU)
    result = verify("--probe=simulate")
    assert [(f["id"], f["status"]) for f in result.findings(level="simulated")] == [
        ("simulate.imports.package", "pass")
    ] * 2
    assert (result.status, result.findings("imports.package")) == (0, [])


def test_only_a_direct_packages_own_fault_fails(add, verify):
    add("app", "", requires=["deep"])
    add("deep", HOPPER_ONLY, files={"libdeep.so": ""})
    add("broken_anywhere", "raise ValueError('no good')")
    add("crashes", READS_THE_GPU + "ctypes.string_at(0)")
    add("needs_video", READS_THE_GPU + "ctypes.CDLL('libnvidia-encode.so.1')")
    for name in ("one", "other"):
        add(name, "import sys; assert not hasattr(sys, 'taken'); sys.taken = True")
    found = statuses(verify("--probe=simulate"), "simulate.imports.package")
    on_b300 = {name: status for (name, arch), status in found.items() if arch == "10.3"}
    passes = dict.fromkeys(("app", "one", "other"), "pass")
    assert on_b300 == {**passes, "deep": "warn", "crashes": "warn", "needs-video": "skip"}


def test_a_gpu_command_runs_for_each_absent_target_and_is_still_a_skip_for_the_real_gpu(verify):
    result = verify("--probe=commands", "--probe=simulate", train=python(ALLOCATES_100_GIB))
    assert statuses(result, "commands.train") == {("venv", "9.0"): "skip", ("venv", "10.3"): "skip"}
    assert statuses(result, "simulate.commands.train") == {("venv", "9.0"): "fail", ("venv", "10.3"): "pass"}
    assert "ran out of memory" in result.finding("simulate.commands.train", arch="9.0", level="simulated")["message"]
    assert not result.findings(level="ran-on-gpu")
    verify("--probe=simulate", "--require-gpu").refused(3, "A GPU is required")


@pytest.mark.parametrize(("named", "status"), [("h200", "pass"), ("h200,h100", "fail")])
def test_a_gpu_that_is_named_has_its_own_memory(venv, tmp_path, named, status):
    write_files(tmp_path, {"imgtool.toml": f"commands.train = {{ gpu = true, {python(ALLOCATES_100_GIB)} }}"})
    result = imgtool("verify", "--venv", venv, "-C", tmp_path, "--arch", named, "--probe=simulate", "--json")
    assert result.finding("simulate.commands.train")["status"] == status
    assert not result.findings("simulate.job")


def test_the_report_says_when_no_job_was_simulated_and_how_to_add_one(venv, tmp_path):
    said = imgtool("verify", "--venv", venv, "-C", tmp_path, "--arch=9.0", "--probe=simulate", check=True).stdout
    assert "No training job of the project's was simulated" in said
    write_files(tmp_path, {"train.py": "", "imgtool.toml": said.split("Add this to the config: ")[1].splitlines()[0]})
    result = imgtool("verify", "--venv", venv, "-C", tmp_path, "--arch=9.0", "--probe=simulate", "--json")
    assert [f["id"] for f in result.findings() if f["id"].startswith("simulate.")] == ["simulate.commands.train"]


TRAINS_FOREVER = """
import os, time
from _imgtool_hooks import native
steps = os.environ["IMGTOOL_SIMULATION_STEPS"]
native.record("step", steps, steps)
native.record("held")
time.sleep(1000)
"""


def test_a_command_is_ended_after_its_steps(verify):
    result = verify("--probe=simulate", "--timeout=60", train=python(TRAINS_FOREVER) + ", steps = 2")
    assert [f["status"] for f in result.findings("simulate.commands.train")] == ["pass", "pass"], result


TORCH = {"torch/__init__.py": "import types\nTensor = None\nversion = types.SimpleNamespace(cuda='13.0')"}
FUSED_ADAM = """
class FusedAdamBuilder:
    def load(self, verbose):
        assert all(open(path).read() for path in self.sources())
        if major.value > 9:
            raise RuntimeError("Error building extension\\nnvcc fatal : Unsupported gpu architecture 'compute_1.'")
"""


def test_a_run_time_compiler_builds_a_kernel_for_each_target(add, verify):
    add("torch", "", files=TORCH)
    builder = {"deepspeed/__init__.py": "", "deepspeed/ops/op_builder.py": READS_THE_GPU + FUSED_ADAM}
    add("deepspeed", "", files=builder)
    add("flashinfer_python", "", files={"flashinfer/jit.py": ""})
    result = verify("--probe=simulate")
    assert result.failures() == {("simulate.toolchain.deepspeed", "10.3")}
    assert "'compute_1.'" in result.finding("simulate.toolchain.deepspeed", arch="10.3")["message"]
    assert result.finding("simulate.toolchain.deepspeed", arch="9.0")["status"] == "pass"
    assert "does not fit" in result.finding("simulate.toolchain.flashinfer", arch="9.0", status="skip")["message"]
    add("app", "", requires=["deepspeed"])
    result = verify("--probe=simulate")
    assert (result.status, result.finding("simulate.toolchain.deepspeed", arch="10.3")["status"]) == (0, "warn")


def test_a_project_adds_a_compiler_and_a_builds_error_has_a_builds_remedy(add, venv, tmp_path):
    add("own_jit", "def build(): raise RuntimeError('ninja failed\\n/usr/bin/ld: cannot find -lcudart: No such file')")
    add("needs_toolkit", READS_THE_GPU + "raise OSError('MissingCUDAException: CUDA_HOME does not exist')")
    entry = "{ package = 'Own_JIT', code = 'import own_jit; own_jit.build()' }"
    absent = "{ package = 'absent', code = 'import absent' }"
    write_files(tmp_path, {"imgtool.toml": f"compilers = {{ own = {entry}, absent = {absent} }}"})
    result = imgtool("verify", "--venv", venv, "-C", tmp_path, "--arch=9.0", "--probe=simulate", "--json")
    assert result.failures() == {("simulate.toolchain.own", "9.0"), ("simulate.imports.package", "9.0")}
    failed = result.finding("simulate.toolchain.own")
    assert "cannot find -lcudart" in failed["message"]
    assert "link lib64 to lib" in failed["remedy"]
    assert "cuda-toolkit[nvcc" in result.finding("simulate.imports.package", status="fail")["remedy"]


def test_what_may_be_the_simulators_doing_is_a_warning(verify):
    result = verify(
        "--probe=simulate",
        "--timeout=8",
        crashes=python("import ctypes; ctypes.string_at(0)"),
        hangs="run = 'sleep 1000'",
        asks_the_driver="run = 'nvidia-smi -L'",
        left_out=python(READS_THE_GPU + "cuda.cuIpcGetMemHandle()"),
    )
    assert result.status == 0
    assert [f["status"] for f in result.findings(level="simulated")] == ["warn"] * 8
    assert "peaks" in result.finding("simulate.commands.hangs", arch="9.0")["evidence"]
    assert "cuIpcGetMemHandle" in result.finding("simulate.commands.left_out", arch="9.0")["message"]


def test_a_command_keeps_its_search_paths_and_gets_the_gpus_that_it_names(verify, tmp_path):
    write_files(tmp_path, {"lib/mine.py": ""})
    source = READS_THE_GPU + "import mine; cuda.cuDeviceGetCount(ctypes.byref(major)); assert major.value == 4"
    words = json.dumps(["python", "-c", source, "--nproc-per-node", "4"])
    paths = f"PYTHONPATH = '{tmp_path}/lib', LD_PRELOAD = 'libm.so.6', LD_LIBRARY_PATH = '/nowhere'"
    result = verify("--probe=simulate", train=f"run = {words}, env = {{ {paths} }}")
    assert [f["status"] for f in result.findings("simulate.commands.train")] == ["pass", "pass"], result


def test_with_no_compiler_or_nothing_to_run_it_is_a_skip_that_says_so(verify, tmp_path):
    assert "nothing to simulate" in verify("--probe=simulate").finding("simulate.start", status="skip")["message"]
    env = {"CC": "false", "IMGTOOL_CACHE_DIR": tmp_path / "empty"}
    result = verify("--probe=simulate", env=env, one="run = 'true'", other="run = 'true'")
    assert "cannot compile" in result.finding("simulate.start", status="skip", arch="9.0")["message"]


def test_a_verification_inside_a_simulation_claims_no_gpu(venv):
    verify = [sys.executable, "-m", "imgprobe", "verify", "--venv", venv, "--arch=9.0", "--require-gpu"]
    result = imgtool("run", "--simulate=h100", "--venv", venv, "--", *verify, env={"PYTHONPATH": CHECKOUT / "docker"})
    assert result.status == 3
    assert "the GPU here is a simulated one" in result.stderr
