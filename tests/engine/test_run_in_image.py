"""`imgtool run --simulate` in an image."""

import pytest

from helpers import ALLOCATES_100_GIB, IMGTOOL, run

pytestmark = pytest.mark.engine


def test_the_commands_output_and_status_come_out_of_the_container(triton_image):
    def simulate(gpu):
        return run(*IMGTOOL, "run", "--simulate", gpu, triton_image, "--", "python", "-c", ALLOCATES_100_GIB)

    result = simulate("h100")
    assert (result.status, "FAIL simulate.run" in result.stderr) == (7, True), result
    result = simulate("b300")
    assert (result.status, result.stdout) == (0, "1 GPUs in /opt/venv\n"), result
