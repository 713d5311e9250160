"""Verifying under a real Slurm, and verifying an image that must first be pulled."""

import json

import pytest

import slurm
from helpers import docker, imgtool, inspect, run, wait_until, write_files

pytestmark = [pytest.mark.engine, pytest.mark.slow]

IMGTOOL = f"{slurm.IMGTOOL} verify --launcher srun --venv /site/venv --arch 9.0 -C /site"
CONFIG = """
commands.job.run = 'echo "job $SLURM_JOB_NAME in $PWD"'
commands.slow.run = 'if [ -n "$SLOW" ]; then sleep 1000; fi'
"""


@pytest.fixture(scope="module")
def login_node(with_python, derive, tmp_path_factory):
    """Runs a script on a cluster that has a venv with Triton."""
    work = write_files(tmp_path_factory.mktemp("cluster"), {"imgtool.toml": CONFIG})
    with slurm.cluster(with_python, derive, work, "triton==3.5.1") as on_it:
        yield on_it


def test_a_venv_is_verified_in_a_slurm_job_and_its_logs_come_back(login_node):
    result = login_node(f"{IMGTOOL} --probe triton --probe commands --report /tmp/out --json")
    assert result.status == 0, result
    assert result.finding("triton.matmul", status="pass")["level"] == "compiled"
    assert "pass  triton.matmul" in result.stderr
    log = result.finding("commands.job")["evidence"]["log_name"]
    assert "job imgtool-verify in /site" in login_node(f"cat /tmp/out/logs/{log}").stdout
    assert json.loads(login_node("cat /tmp/out/report.json").stdout) == result.report


def test_a_failure_in_the_job_is_a_finding(login_node):
    result = login_node(f"{IMGTOOL} --probe triton --arch 10.3 --json")
    assert (result.status, ("triton.matmul", "10.3") in result.failures()) == (1, True), result


def test_what_slurm_or_the_node_refuses_is_explained(login_node):
    login_node(f"{IMGTOOL} --launcher-arg=--partition=absent").refused(3, "srun ended", "partition")
    login_node(f"{IMGTOOL} --gpus 2").refused(3, "srun ended", "configuration is not available")
    login_node(f"{IMGTOOL} --gpus 1").refused(3, "A GPU is required", "no NVIDIA driver")
    login_node(IMGTOOL.replace("--venv /site/venv", "localhost/train:v1")).refused(3, "--container-image", "pyxis")


def test_an_interrupt_gives_the_allocation_back(login_node):
    def output_of(script):
        result = login_node(script)
        assert result.status == 0, result
        return result.stdout

    queue, processes = "squeue --noheader --format=%j", "ps -e -o args="
    script = f"""
    SLOW=1 {IMGTOOL} --probe commands &
    until {processes} | grep -qx 'sleep 1000'; do kill -0 $!; sleep 0.2; done
    {queue}
    kill $!
    wait $!
    """
    result = login_node(script)
    result.refused(130, "Interrupted")
    assert "imgtool-verify" in result.stdout.split()
    wait_until(lambda: not output_of(queue))
    wait_until(lambda: "sleep 1000" not in output_of(processes))


def test_an_image_named_by_digest_is_pulled_and_runs_its_own_commands(with_python, derive, registry, tmp_path):
    stored = {"schema": 1, "commands": {name: {"run": ["false"]} for name in ("stored", "both")}}
    lines = f"RUN mkdir /etc/imgtool && echo '{json.dumps(stored)}' >/etc/imgtool/commands.json"
    image = derive(with_python, lines, only_gzip=True)
    name = f"{registry}/pulled:v1"
    docker("tag", image, name)
    docker("push", name)
    (exact,) = (each for each in inspect(name)["RepoDigests"] if each.startswith(registry))
    docker("rmi", name, image)
    flags = ["-C", write_files(tmp_path, {"imgtool.toml": "commands.both.run = 'true'"}), "--arch=9.0", "--json"]
    imgtool("verify", name, *flags).refused(2, "no image")
    imgtool("verify", f"{registry}/pulled@sha256:{'0' * 64}", *flags).refused(3, "has no", "digest")
    try:
        result = imgtool("verify", exact, "--probe=commands", *flags)
    finally:
        run("docker", "rmi", exact)
    assert result.status == 1, result
    assert f"Pulling {exact}" in result.stderr
    assert exact.partition("@")[2] in result.finding("check.image", status="pass")["evidence"]["digests"]
    assert (result.failures(), result.finding("commands.both")["status"]) == ({("commands.stored", None)}, "pass")
