"""Compares the simulator with a real H100: error codes, device attributes, peak memory and kernel names.

On that GPU, with torch, transformers and nvcc:  PYTHONPATH=docker python benchmarks/simulation_against_gpu.py
"""

import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from imgprobe.gpus import BY_ARCH
from imgprobe.simulation import simulator

PROGRAMS = Path(__file__).parents[1] / "tests/venvs/simulated"
ATTRIBUTES = """
import ctypes
cuda, value = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0)
for attribute in range(1, 148):
    print(attribute, cuda.cuDeviceGetAttribute(ctypes.byref(value), attribute, 0), value.value)
"""


def output(command, added=()):
    result = subprocess.run(command, env={**os.environ, **dict(added)}, capture_output=True, text=True)
    if result.returncode:
        return [f"status {result.returncode}: {result.stderr.strip().splitlines()[-1][:330]}"]
    return result.stdout.splitlines()


def on_both(scratch, *command):
    with simulator.simulate(BY_ARCH["9.0"], 1, scratch) as simulation:
        return output(command), output(command, simulation.environment), simulation.summary()


def show_differences(title, real, simulated, _):
    changes = [line for line in difflib.ndiff(real, simulated) if line[0] in "+-"]
    print(f"{title}: {len(real)} lines; - is real and + is simulated", *changes, sep="\n  ")


def compare_kernels(scratch, summary):
    output([sys.executable, PROGRAMS / "llama.py", "--layers=8", f"--profile={scratch}/kernels"])
    real = {name for name in json.loads((scratch / "kernels").read_text()) if not name.startswith("Mem")}
    mangled = [name for names in summary.kernels.values() for name in names]
    simulated = set(output(["c++filt", *mangled]))
    real, simulated = ({name.replace(" ", "") for name in names} for names in (real, simulated))
    print(f"kernels: {len(real)} real, {len(simulated)} simulated, {len(real & simulated)} in both")
    for title, names in (("real", real - simulated), ("simulated", simulated - real)):
        print(*(f"  only {title}: {name[:150]}" for name in sorted(names)), sep="\n")


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    show_differences("attributes", *on_both(scratch, sys.executable, "-c", ATTRIBUTES))
    for sm in ("sm_90", "sm_100a"):
        code = f"-gencode=arch={sm.replace('sm', 'compute')},code={sm}"
        subprocess.run(["nvcc", code, "-cudart=shared", PROGRAMS / "faults.cu", "-o", scratch / sm], check=True)
        show_differences(f"errors with code for {sm}", *on_both(scratch, scratch / sm))
    for stages in "36":
        program = PROGRAMS / "triton_matmul.py"
        show_differences(f"Triton, {stages} stages", *on_both(scratch, sys.executable, program, stages))
    for options in (["--layers=8"], ["--layers=32"], ["--layers=2", "--compile"]):
        real, simulated, summary = on_both(scratch, sys.executable, PROGRAMS / "llama.py", *options)
        print(f"Llama {options}\n  real: {real[-1]}\n  simulated: {simulated[-1]}")
        if options == ["--layers=8"]:
            compare_kernels(scratch, summary)
