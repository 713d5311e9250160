import os
import shutil
import sys
import textwrap

import pytest

from imgprobe.gpus import BY_ARCH
from imgprobe.simulation import verdicts
from imgprobe.simulation.execution import run_command
from simulated_driver import PRELUDE
from small_image import Image


@pytest.fixture
def image(tmp_path):
    umask = os.umask(0o022)
    yield Image(tmp_path / "image")
    os.umask(umask)


@pytest.fixture
def simulate(tmp_path):
    """Runs a program that calls the driver on a simulated GPU, and gives the summary and the findings."""
    if not shutil.which("gcc"):
        pytest.skip("the simulator needs a C compiler")

    def run(source, gpu=BY_ARCH["9.0"], count=1, **variables):
        script = tmp_path / "train.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        status, summary = run_command([sys.executable, str(script)], gpu, count, {**os.environ, **variables})
        return summary, verdicts.judge(summary, status, "train.py")

    return run
