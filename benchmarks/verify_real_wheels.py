"""Verifies published faults with the real wheels: each broken venv must be caught, and its fixed state must pass.

usage: tools/dev python benchmarks/verify_real_wheels.py FOLDER [CASE...]

No case has a command of its own. FOLDER gets one venv for each release of torch, about 15 GB in all.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

TOOLKIT = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart] ninja"
FLASHINFER = f"flashinfer-python==0.6.8.post1 {TOOLKIT}"
FLASH_ATTENTION = "flash-attn-4==4.0.0b19 nvidia-cutlass-dsl[cu13]"
LAZY_IMPORT = "from transformers import AdamW\n"


def tileiras(release):
    wheels = ("nvidia-cuda-tileiras", "nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt")
    return " ".join(["cuda-tile==1.9.0", *(f"{wheel}=={release}.*" for wheel in wheels)])


@dataclass
class State:
    case: str
    torch: str
    arch: str
    packages: str
    caught_by: str = ""
    """The finding that must fail. With none, the venv must pass."""
    has_links: bool = True
    """The toolkit has lib64/libcudart.so, as it does in an image."""
    without: str = ""
    code: str = ""


STATES = [
    State("flashinfer-link", "2.11.0", "9.0", FLASHINFER, "simulate.toolchain.flashinfer", has_links=False),
    State("flashinfer-curand", "2.11.0", "9.0", FLASHINFER, "simulate.toolchain.flashinfer", without="curand.h"),
    State("flashinfer", "2.11.0", "9.0", FLASHINFER),
    State("deepspeed", "2.11.0", "10.0", f"deepspeed==0.15.4 {TOOLKIT}", "simulate.toolchain.deepspeed"),
    State("deepspeed", "2.11.0", "10.0", f"deepspeed==0.18.2 {TOOLKIT}"),
    State("cutile", "2.11.0", "9.0", tileiras("13.2"), "simulate.toolchain.cutile"),
    State("cutile", "2.11.0", "9.0", tileiras("13.3")),
    State("bitsandbytes", "2.11.0", "10.0", "bitsandbytes==0.47.0", "audit.libraries"),
    State("bitsandbytes", "2.11.0", "10.0", "bitsandbytes==0.49.2"),
    State("lazy", "2.11.0", "9.0", "transformers==4.57.1", "imports.statement", code=LAZY_IMPORT),
    State("lazy", "2.11.0", "9.0", "transformers==4.49.0", code=LAZY_IMPORT),
    State(
        "flash-attention-4",
        "2.15.0",
        "10.0",
        f"{FLASH_ATTENTION}==4.6.1 quack-kernels==0.6.2",
        "simulate.toolchain.flash-attention-4",
    ),
    State("flash-attention-4", "2.15.0", "10.0", f"{FLASH_ATTENTION}==4.6.2 quack-kernels==0.6.4"),
    State("cupy", "2.10.0", "9.0", "cupy-cuda12x==13.6.0"),
]
# The audit must warn of the first on Arm, and not of the second.
ARM_WHEELS = {"deltalake==1.5.0": True, "polars==1.20.0": False}


def uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True)


def problems(*arguments, env=None):
    command = [sys.executable, "-m", "imgtool", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})})
    if not done.stdout:
        sys.exit(done.stderr)
    return [each for each in json.loads(done.stdout)["findings"] if each["status"] in ("warn", "fail")]


def verify(state, folder):
    project = folder / f"torch-{state.torch}"
    venv, requirements = project / ".venv", [f"torch=={state.torch}", "numpy", "packaging", *state.packages.split()]
    uv("venv", "--allow-existing", "--python=3.13", venv)
    uv("pip", "install", "--python", venv, "--exact", "--compile-bytecode", *requirements)
    (project / "pyproject.toml").write_text(f'[project]\nname = "job"\ndependencies = {json.dumps(requirements)}\n')
    (project / "train.py").write_text(state.code)

    # The toolkit is a copy made of links, so that a case can leave a file out.
    wheels, home = venv / "lib/python3.13/site-packages/nvidia/cu13", project / "cuda"
    shutil.rmtree(home, ignore_errors=True)
    env = {}
    if (wheels / "bin/nvcc").exists():
        shutil.copytree(wheels, home, copy_function=os.link, ignore=shutil.ignore_patterns(state.without))
        env["CUDA_HOME"] = str(home)
        if state.has_links:
            (home / "lib64").symlink_to("lib")
            (home / "lib/libcudart.so").symlink_to("libcudart.so.13")
    # A healthy venv must pass every probe.
    probes = [f"--probe={name}" for name in ("imports", state.caught_by.partition(".")[0]) if state.caught_by]
    return problems("verify", "-C", project, "--venv", venv, "--arch", state.arch, *probes, env=env)


def show(title, is_right, found):
    print(f"{'right' if is_right else 'WRONG'}  {title}")
    for each in found:
        print(f"       {each['status']} {each['id']}: {each['message']}\n            {each['remedy']}", flush=True)
    return is_right


def main(folder, cases):
    results = []
    for state in (each for each in STATES if not cases or each.case in cases):
        found = verify(state, folder)
        failed = {each["id"] for each in found if each["status"] == "fail"}
        is_right = state.caught_by in failed if state.caught_by else not failed
        results.append(show(f"{state.case}, {'broken' if state.caught_by else 'healthy'}", is_right, found))
    for wheel, warns in ARM_WHEELS.items() if not cases or "jemalloc" in cases else ():
        platform = ["--python-platform=aarch64-manylinux_2_34", "--only-binary=:all:"]
        uv("pip", "install", "--python=3.13", *platform, "--no-deps", "--target", folder / wheel, wheel)
        found = problems("audit", folder / wheel, "--arch=gh200")
        results.append(show(f"jemalloc, {wheel}", any(x["id"] == "audit.page-size" for x in found) == warns, found))
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute(), sys.argv[2:]))
