"""Real venvs with real Tritons and real assemblers."""

import sys

import pytest
from uv import find_uv_bin

from helpers import DEV_HOME, run


@pytest.fixture(scope="session")
def uv_cache():
    """It is kept between runs, and venvs link to its files. To damage such a file, replace it: never write into it."""
    # tools/dev refuses a folder that has other files and lacks this one.
    DEV_HOME.mkdir(parents=True, exist_ok=True)
    if not any(DEV_HOME.iterdir()):
        (DEV_HOME / ".imgtool-dev").touch()
    return DEV_HOME / "wheels"


@pytest.fixture
def keeps_bytecode(monkeypatch):
    """Without it, importing torch takes several times as long in each process."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture(scope="session")
def uv(uv_cache):
    return lambda *arguments: run(find_uv_bin(), "--quiet", "--cache-dir", uv_cache, *arguments, check=True)


@pytest.fixture
def make_venv(uv, tmp_path):
    def make(*requirements, mode="hardlink", name="venv"):
        uv("venv", "--python", sys.executable, tmp_path / name)
        if requirements:
            uv("pip", "install", "--python", tmp_path / name, f"--link-mode={mode}", *requirements)
        return tmp_path / name

    return make


@pytest.fixture(scope="session")
def ptxas(uv, tmp_path_factory):
    """The assembler of each CUDA release, from NVIDIA's wheels."""
    wheels = {
        "12.8": "nvidia-cuda-nvcc-cu12==12.8.93",
        "12.9": "nvidia-cuda-nvcc-cu12==12.9.86",
        "13.2": "nvidia-cuda-nvcc==13.2.86",
    }
    found = {}
    for release, wheel in wheels.items():
        folder = tmp_path_factory.mktemp(f"cuda-{release}")
        uv("pip", "install", "--python", sys.executable, "--no-deps", "--link-mode=copy", "--target", folder, wheel)
        (found[release],) = folder.glob("nvidia/*/bin/ptxas")
    return found
