"""The simulator's library stands in for the driver, in the place where each launcher puts it."""

import pytest

from helpers import inside

pytestmark = pytest.mark.engine

BUILD = """
driver=$(python -c 'import os, pathlib; from imgprobe.simulation import library
print(library.build(pathlib.Path("/tmp/driver"), os.environ).with_name("libcuda.so.1"))')
put() { mkdir -p "$1"; cp -L "$driver" "$1/libcuda.so.595.45.04"; ln -s libcuda.so.595.45.04 "$1/libcuda.so.1"; }
"""
SEARCH = """
python -c 'import ctypes; ctypes.CDLL("libcuda.so.1").cuInit
from triton.backends.nvidia.driver import libcuda_dirs; print(*libcuda_dirs())'
"""
MULTIARCH = "/usr/lib/$(gcc -print-multiarch)"
LAYOUTS = {
    # enroot runs the container toolkit's own program.
    "the container toolkit and enroot": f"put {MULTIARCH}; ldconfig",
    "CDI, which keeps the host's path": "put /usr/lib64; echo /usr/lib64 >/etc/ld.so.conf.d/00-nvcr.conf; ldconfig",
    "GKE": "put /usr/local/nvidia/lib64",
    "Apptainer": "put /.singularity.d/libs; export LD_LIBRARY_PATH=$LD_LIBRARY_PATH:/.singularity.d/libs",
}


@pytest.fixture(scope="module")
def driver_cache(tmp_path_factory):
    return f"--volume={tmp_path_factory.mktemp('driver')}:/tmp/driver"


@pytest.mark.parametrize("launcher", LAYOUTS)
def test_the_loader_and_triton_find_the_driver(triton_image, driver_cache, launcher):
    result = inside(triton_image, BUILD + LAYOUTS[launcher] + SEARCH, driver_cache)
    assert (result.status, result.stdout.startswith("/")) == (0, True), result


def test_a_login_shell_as_enroot_starts_keeps_the_venv_on_path(triton_image):
    assert inside(triton_image, "bash -lc 'command -v python'").stdout == "/opt/venv/bin/python\n"


def test_gkes_driver_is_not_found_without_the_images_search_path(triton_image, driver_cache):
    result = inside(triton_image, BUILD + LAYOUTS["GKE"] + SEARCH, driver_cache, "--env=LD_LIBRARY_PATH=")
    assert "libcuda.so.1: cannot open" in result.stderr
