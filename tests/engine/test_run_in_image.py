"""`imgtool run` in an image: the working tree, a simulated GPU, and signals."""

import json
import os
import signal
import subprocess

import pytest

from helpers import ALLOCATES_100_GIB, IMGTOOL, docker, inspect, run, serving, wait_until, write_files
from imgtool.engine.daemon import VENV_VOLUME
from imgtool.store import history, image_inputs

pytestmark = pytest.mark.engine


def test_the_commands_output_and_status_come_out_of_the_container(triton_image):
    def simulate(gpu):
        return run(*IMGTOOL, "run", "--simulate", gpu, triton_image, "--", "python", "-c", ALLOCATES_100_GIB)

    result = simulate("h100")
    assert (result.status, "FAIL simulate.run" in result.stderr) == (7, True), result
    result = simulate("b300")
    assert (result.status, result.stdout) == (0, "1 GPUs in /opt/venv\n"), result


@pytest.fixture
def checkout(triton_image, derive, tmp_path):
    """The image has the project at /app, with a generated module and a venv in it."""
    made = "python -m venv --without-pip /app/.venv && mkdir /app/pkg && echo 'V = 1' >/app/pkg/_version.py"
    image = inspect(derive(triton_image, f"RUN {made} && touch /app/pkg/__init__.py /app/gone.py\nWORKDIR /app"))["Id"]
    folder = write_files(tmp_path / 'a, "b": c', {"pkg/__init__.py": "", "tools/env/pyvenv.cfg": ""})
    copied = dict.fromkeys(["/app/pkg/__init__.py", "/app/gone.py"], "")
    inputs = image_inputs.ImageInputs({}, copied, {"/app": str(folder)}, {})
    image_inputs.store(folder, "name", "fingerprint", image, inputs)
    history.remember(folder, image)
    yield folder
    for volume in docker("volume", "ls", "--quiet", f"--filter=name={VENV_VOLUME}{history.key(folder)}").split():
        docker("volume", "rm", volume)


def started(*arguments, **streams):
    """Returns imgtool's process once the command has printed its first line, and that line."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **streams}
    process = subprocess.Popen([*IMGTOOL, "run", *map(str, arguments)], start_new_session=True, text=True, **streams)
    return process, process.stdout.readline()


def test_the_real_tree_has_the_images_files_beside_it_and_is_left_as_it_was(checkout):
    before = set(checkout.rglob("*"))
    code = "import sys; print(sys.prefix, flush=True); input(); from pkg import _version, added; print(_version.V)"
    first, prefix = started("-C", checkout, "--", ".venv/bin/python", "-uc", f"{code}; input()")
    with first:
        assert prefix == "/app/.venv\n"
        script = "find pkg -type l; rm -rf .venv tools pkg/_version.py gone.py; touch .venv/x; ls .venv/x; ls -A"
        result = run(*IMGTOOL, "run", "-C", checkout, "--", "sh", "-c", f"{script}; cat $GIT_CONFIG_VALUE_0")
        assert result.stdout.split() == [".venv", "pkg", "tools", "/.venv", "/pkg/_version.py"], result

        write_files(checkout, {"pkg/added.py": ""})
        print(file=first.stdin, flush=True)
        assert first.stdout.readline() == "1\n"
        assert containers_with(checkout)
        os.killpg(first.pid, signal.SIGKILL)
        wait_until(lambda: set(checkout.rglob("*")) == {*before, checkout / "pkg/added.py"})
        assert not containers_with(checkout)

    write_files(checkout, {".venv/pyvenv.cfg": "the host's"})
    second, _ = started("-C", checkout, "--", "sh", "-c", "rm -rf .venv; trap 'exit 9' TERM; echo; sleep 600 & wait")
    with second:
        second.terminate()
        assert second.wait() == 9
    assert (checkout / ".venv/pyvenv.cfg").read_text() == "the host's"


def containers_with(folder):
    return docker("ps", "--all", "--quiet", f"--filter=volume={folder}").split()


def test_a_simulation_has_its_network_shows_progress_and_reports_after_a_signal(triton_image, tmp_path):
    flags = ["--simulate=b300", "--network=host", "--report", tmp_path / "report", triton_image]
    code = "import sys, time, urllib.request as r; print(r.urlopen(sys.argv[1]).status, flush=True)"
    code += "; print(end='50%', file=sys.stderr, flush=True); time.sleep(600)"
    with serving(tmp_path) as address:
        process, status = started(*flags, "--", "python", "-c", code, f"http://{address}", stderr=subprocess.PIPE)
    with process:
        assert status == "200\n"
        said = ""
        while not said.endswith("50%") and (more := process.stderr.read(1)):
            said += more
        process.terminate()
        assert "simulate.run" in process.stderr.read()
        assert process.wait() == 128 + signal.SIGTERM
    findings = json.loads((tmp_path / "report/report.json").read_text())["findings"]
    assert "simulate.run" in [each["id"] for each in findings]


def test_a_simulation_ends_when_imgtool_is_killed(triton_image, tmp_path):
    process, _ = started("--simulate=b300", "-v", tmp_path, triton_image, "--", "sh", "-c", "echo; sleep 600")
    with process:
        assert containers_with(tmp_path)
        process.kill()
    wait_until(lambda: not containers_with(tmp_path))
