"""What goes wrong gives a short message and the right status, moves no tag, and leaves no container."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from helpers import ALL, IMGTOOL, docker, imgtool, inspect, uv_project, write_files

pytestmark = pytest.mark.engine

BUILD = ["build", "--stack=triton", "--arch", ALL]


@pytest.fixture
def taken_tag(base, new_tag):
    """A tag that must still name the same image when the test ends."""
    tag = new_tag()
    docker("tag", base, tag)
    yield tag
    assert inspect(tag)["Id"] == inspect(base)["Id"]


def test_no_engine(tmp_path):
    for command in (BUILD, ["verify", "some-image"]):
        imgtool(*command, env={"DOCKER_HOST": f"unix://{tmp_path}/none"}).refused(3, "No Docker engine")


def test_no_buildx(tmp_path):
    # The first plugin of a name wins, so a broken one hides any that the system has.
    write_files(tmp_path, {"cli-plugins/docker-buildx": "#!/bin/sh\nexit 1\n"})
    (tmp_path / "cli-plugins/docker-buildx").chmod(0o755)
    imgtool(*BUILD, env={"DOCKER_CONFIG": tmp_path}).refused(3, "no buildx")


def test_no_docker_command(tmp_path):
    imgtool(*BUILD, env={"PATH": tmp_path}).refused(3, "`docker` command")


@pytest.mark.parametrize("name", ["imgtool-test:absent", "Not A Name", ""])
def test_missing_image(name):
    imgtool("verify", name).refused(2, "has no image")


def test_too_little_disk_is_refused_for_a_new_image_and_for_one_that_would_be_reused(triton_image, taken_tag):
    if not os.path.isdir(docker("info", "--format={{.DockerRootDir}}")):
        pytest.skip("the engine's disk is on another machine")
    command = [*BUILD, "--tag", taken_tag, "--min-free-gb=1000000"]
    imgtool(*command).refused(3, "is free", "prune")
    imgtool(*command, "--no-cache").refused(3, "is free", "prune")


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a GPU")
def test_require_gpu(triton_image):
    imgtool("verify", triton_image, "--require-gpu").refused(3, "A GPU is required")


def test_a_failed_step_shows_itself_and_the_end_of_its_log(base, derive, taken_tag):
    broken = derive(base, "RUN printf '#!/bin/sh\\necho the mirror is on fire\\nexit 7\\n' >/usr/bin/apt-get")
    result = imgtool(*BUILD, "--base", broken, "--tag", taken_tag, "--json")
    assert result.status == 1
    assert "| the mirror is on fire" in result.stderr
    assert "[system" in result.finding("check.build", status="fail")["message"]


def test_a_failed_verification_moves_no_tag(triton_image, taken_tag, tmp_path):
    config = 'stack = "triton"\nsetup = ["break.sh"]'
    write_files(tmp_path, {"imgtool.toml": config, "break.sh": "rm /usr/include/python3*/Python.h"})
    result = imgtool("build", "--arch=9.0", "--tag", taken_tag, "--json", cwd=tmp_path)
    assert result.failures() == {("toolchain.cc", None), ("check.build", None)}
    assert inspect(result.finding("check.build")["evidence"]["image"])


def test_a_lock_that_cannot_work_stops_the_build_before_it_starts(taken_tag, tmp_path):
    result = imgtool("build", "-C", uv_project(tmp_path, "triton==3.5.0"), "--arch", ALL, "--tag", taken_tag, "--json")
    assert result.failures() == {("check.triton", "10.3")}
    assert "Building" not in result.stderr


def interrupt(arguments, ready, number):
    process = subprocess.Popen([*IMGTOOL, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + 300
    while not ready():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.1)
    process.send_signal(number)
    stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, stdout) == (130, "")
    assert stderr.endswith("Interrupted.\n")
    assert "Traceback" not in stderr


@pytest.mark.alone
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_verification(triton_image, taken_tag, number):
    command = [*BUILD, "--reverify", "--tag", taken_tag]
    running = ["ps", "--quiet", "--filter=label=imgtool.temporary", f"--filter=ancestor={triton_image}"]
    interrupt(command, lambda: docker(*running), number)


@pytest.mark.alone
def test_interrupted_build_stops_its_step(base, derive, taken_tag):
    marker = f"86399.{os.getpid()}"
    stuck = derive(base, f"RUN printf '#!/bin/sh\\nexec sleep {marker}\\n' >/usr/bin/apt-get")

    def step_runs():
        return subprocess.run(["pgrep", "-fx", f"sleep {marker}"], capture_output=True).returncode == 0

    interrupt([*BUILD, "--base", stuck, "--tag", taken_tag], step_runs, signal.SIGINT)
    deadline = time.monotonic() + 60
    while step_runs():
        assert time.monotonic() < deadline
        time.sleep(0.1)
