"""`inspect`, `diff` and `run`, on an image with GPU code and on one that imgtool did not build."""

import pytest

from helpers import ALL, IMGTOOL, imgtool, run

pytestmark = pytest.mark.engine


def test_an_image_is_read_once(triton_image):
    found = imgtool("inspect", triton_image, "--json", check=True).report
    largest = max(found["packages"], key=lambda each: each["bytes"])
    assert (largest["name"], largest["place"]) == ("triton", "/opt/venv")
    assert (found["versions"]["CUDA"][0][:4], found["oldest_driver"]) == ("13.4", 580)
    assert found["built_for"] == list(found["verified_for"]) == ALL.split(",")
    assert "Not yet run on this GPU" in found["verified_for"]["10.3"]
    assert "triton==" in max(found["layers"], key=lambda each: each["bytes"])["created_by"]
    assert "Reading" not in imgtool("inspect", triton_image, check=True).stderr


def test_a_stacks_image_runs_in_the_folder_that_it_was_built_in(triton_build):
    folder = triton_build[1]
    result = run(*IMGTOOL, "run", "-C", folder, "--", "python", "-c", "import triton; open('made', 'w')")
    assert (result.status, (folder / "made").exists()) == (0, True), result


@pytest.mark.slow
def test_an_image_with_no_python_is_described_and_compared(base, triton_image):
    assert "no CUDA runtime" in imgtool("inspect", base, check=True).stdout
    found = imgtool("diff", triton_image, base, "--json", check=True).report
    assert found["pull_bytes"] == 0
    assert {"triton", "g++"} <= {each["name"] for each in found["packages"] if each["new"] is None}
