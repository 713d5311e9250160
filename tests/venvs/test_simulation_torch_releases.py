"""The probes and the simulator on an old torch with CUDA 12, and on a recent one with CUDA 13."""

import shutil
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from helpers import IMGTOOL, imgtool, run

pytestmark = [pytest.mark.wheels, pytest.mark.slow, pytest.mark.usefixtures("keeps_bytecode")]

MATMUL = Path(__file__).with_name("simulated") / "triton_matmul.py"
TRAINING = """
import sys, torch
assert torch.version.cuda.startswith(sys.argv[1])
model = torch.nn.Linear(2**16, 2**17, device="cuda")
model(torch.ones(8, 2**16, device="cuda")).sum().backward()
torch.optim.AdamW(model.parameters()).step()
"""


@pytest.fixture
def venv(uv, tmp_path):
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize(("torch", "cuda"), [("2.9.1", "12."), ("2.16.0", "13.")])
def test_a_stock_torch_passes_the_audit_and_is_simulated(venv, torch, cuda):
    # Each takes several GB, which the shared cache would keep.
    run(find_uv_bin(), "pip", "install", "--no-cache", "--python", venv, f"torch=={torch}", "numpy", check=True)
    # The probes write no bytecode themselves.
    run(venv / "bin/python", "-c", "import torch", check=True)
    result = imgtool("verify", "--venv", venv, "--arch=9.0", "--probe=audit", "--probe=imports", "--json", check=True)
    assert result.finding("imports.torch", status="pass")["evidence"]["version"].startswith(torch)
    assert "torch" in {f["evidence"]["package"] for f in result.findings("audit.device-code", status="pass")}

    def simulate(gpu, *arguments):
        return run(*IMGTOOL, "run", "--simulate", gpu, "--venv", venv, "--", "python", *arguments)

    result = simulate("h100", "-c", TRAINING, cuda)
    assert (result.status, "ran out of memory" in result.stderr) == (1, True), result
    result = simulate("b300", "-c", TRAINING, cuda)
    assert result.status == 0, result

    result = simulate("b200", MATMUL, "6")
    assert (result.status, "needs more shared memory" in result.stderr) == (1, True), result
    result = simulate("b200", MATMUL, "3")
    assert result.status == 0, result
