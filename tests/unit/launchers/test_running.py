"""What `run` and `verify` give a container: the working tree, the job's GPUs and the output, with no Docker."""

import os
import re
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from helpers import write_files
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.harness import protocol
from imgprobe.harness.verification import Request
from imgprobe.report.progress import Watcher
from imgtool.engine import containers, gpu_access
from imgtool.engine.daemon import ContainerRefused, Image
from imgtool.launchers import in_docker, user_container, working_tree
from imgtool.launchers.simulation_container import EventFilter
from imgtool.launchers.user_container import ContainerSettings, Mount

IMAGE = Image("id", "name", {}, [], "", {}, "amd64", [], ["id"], volumes=["/app/declared"])
NODE = "".join(f"GPU {number}: NVIDIA H100 (UUID: GPU-{name}{name})\n" for number, name in enumerate("abcd"))
CONFINED = "GPU 0: NVIDIA H100 (UUID: GPU-cc)\nGPU 1: NVIDIA H100 (UUID: GPU-dd)\n"
MIG = "GPU 0: NVIDIA H100 (UUID: GPU-bb)\n  MIG 1g.10gb     Device  0: (UUID: MIG-xx)\n"
JOB = {"SLURM_JOB_ID": "7"}


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Sets what `nvidia-smi -L` lists, and the job's variables."""

    def make(listing, variables):
        write_files(tmp_path, {"nvidia-smi": f"#!/bin/sh\nprintf '{listing}'"}).joinpath("nvidia-smi").chmod(0o755)
        for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_"))]:
            monkeypatch.delenv(name)
        for name, value in {"PATH": str(tmp_path), **variables}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(gpu_access, "_OWN_CGROUPS", tmp_path / "cgroup")
        monkeypatch.setattr(gpu_access, "_DRIVER_FILES", ["/"] * bool(variables))

    return make


@pytest.mark.parametrize(
    ("listing", "variables", "gpus"),
    [
        (NODE, {}, None),
        (NODE, {"CUDA_VISIBLE_DEVICES": "3, GPU-b,-1,0"}, ["GPU-dd", "GPU-bb"]),
        (CONFINED, {**JOB, "CUDA_VISIBLE_DEVICES": "0,1", "SLURM_JOB_GPUS": "2,3"}, ["GPU-cc", "GPU-dd"]),
        (CONFINED, {**JOB, "CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_GPUS": "2,3"}, ["GPU-dd"]),
        (CONFINED, {**JOB, "CUDA_VISIBLE_DEVICES": "2,3"}, ["GPU-cc", "GPU-dd"]),
        (CONFINED, {**JOB, "SLURM_JOB_GPUS": "2,3"}, ["GPU-cc", "GPU-dd"]),
        (NODE, {**JOB, "SLURM_JOB_GPUS": "1,2", "SLURM_STEP_GPUS": "2"}, ["GPU-cc"]),
        (NODE, {**JOB, "SLURM_CPUS_ON_NODE": "0"}, []),
        (CONFINED, {**JOB, "SLURM_CPUS_ON_NODE": str(os.cpu_count())}, ["GPU-cc", "GPU-dd"]),
        (NODE, {**JOB, "CUDA_VISIBLE_DEVICES": "NoDevFiles"}, []),
        (MIG, {**JOB, "CUDA_VISIBLE_DEVICES": "MIG-xx"}, ["MIG-xx"]),
        (MIG, {**JOB, "CUDA_VISIBLE_DEVICES": "0"}, ["MIG-xx"]),
    ],
)
def test_a_job_gets_its_own_gpus_by_uuid(node, listing, variables, gpus):
    node(listing, variables)
    assert gpu_access.visible() == gpus


def test_a_login_to_a_jobs_node_gets_the_jobs_gpus_and_no_more(node, tmp_path):
    node(CONFINED, {})
    write_files(tmp_path, {"cgroup": "0::/system.slice/slurmstepd.scope/job_7/step_extern/user/task_0\n"})
    daemon = SimpleNamespace(has_only_cdi=lambda: False)
    assert user_container.gpu_flags(daemon, None, print) == ['--gpus="device=GPU-cc,GPU-dd"']
    with pytest.raises(MachineLacks, match="only 2"):
        user_container.gpu_flags(daemon, 3, print)


@pytest.mark.parametrize("listing", ["", NODE])
def test_a_number_that_cannot_be_looked_up_is_not_given_to_docker(node, listing):
    node(listing, {**JOB, "CUDA_VISIBLE_DEVICES": "5"})
    with pytest.raises(MachineLacks, match="nvidia-smi"):
        gpu_access.visible()


@pytest.mark.parametrize("docker", ["refuses the GPU", "gives none", "refuses the user"])
def test_verify_does_not_pass_when_docker_withholds_the_gpu(node, docker):
    node(CONFINED, {**JOB, "CUDA_VISIBLE_DEVICES": "1"})
    no_gpu = {"id": "node.gpus", "status": "skip", "arch": None, "level": "read", "subject": "", "message": "None."}

    def run(*_, host=None, **settings):
        if docker == "refuses the user":
            raise ContainerRefused("unable to find user")
        if docker == "refuses the GPU" and "device_requests" in (host or ()):
            assert host["device_requests"] == [["GPU-dd"]]
            raise ContainerRefused("could not select device driver")
        return 0, "\n".join(protocol.event_lines("report", findings=[no_gpu])).encode()

    daemon, sandbox = SimpleNamespace(run=run, gpu_requests=lambda chosen: [chosen]), in_docker.Sandbox("me")
    with pytest.raises(BadInput if docker == "refuses the user" else MachineLacks, match=r"no user|not pass a GPU"):
        in_docker.DockerLauncher(daemon, IMAGE, sandbox).launch(Request(), Watcher())
    if docker != "refuses the user":
        built = in_docker.verify_image(daemon, IMAGE, Request(), sandbox, Watcher())
        assert [each.status for each in built if each.id == "check.gpu"] == ["warn"]


@pytest.mark.parametrize("size", [1, 7, 1000, 10**6])
def test_output_is_passed_on_before_its_line_ends_and_events_are_taken_out(size):
    events, passed = protocol.EventReader(Watcher()), bytearray()
    stream = EventFilter(events, passed.extend)

    def feed(data):
        for start in range(0, len(data), size):
            stream.feed(data[start : start + size])

    bar = b"imgprobe-event in a log\n\xff" + b"\r 50%|##" * 500
    feed(bar)
    assert passed == bar
    finding = Finding("simulate.run", "pass", None, "read", "it", "long " * 500)
    feed("".join(f"{line}\n" for line in protocol.event_lines("report", findings=[vars(finding)])).encode() + b"im")
    stream.close()
    assert (passed, events.result()) == (bar + b"im", [finding])


def test_the_signal_that_timeout_repeats_counts_once(monkeypatch):
    monkeypatch.setattr(containers, "_SAME_SIGNAL_SECONDS", 600)
    received = []
    with containers.handling([signal.SIGUSR1, signal.SIGUSR2], received.append):
        for number in (signal.SIGUSR1, signal.SIGUSR1, signal.SIGUSR2):
            signal.raise_signal(number)
    assert received == [signal.SIGUSR1, signal.SIGUSR2]


def test_every_venv_of_this_machine_is_read_only(tmp_path):
    names = [".venv/pyvenv.cfg", "a/b/c/my env/pyvenv.cfg", "conda/conda-meta/history", "venv/notes.txt"]
    tree = Mount(write_files(tmp_path, dict.fromkeys(names, "")), "/app")
    found = {(each.target, each.read_only) for each in working_tree.protected_venvs(tree)}
    assert found == {("/app/.venv", True), ("/app/a/b/c/my env", True), ("/app/conda", True)}


def test_mount_points_last_until_the_last_run_ends_and_what_is_written_there_stays(tmp_path):
    names = ["pkg/_version.py", "pkg/_C.so", "pkg/own.py", "pkg/rewritten.py", "out/seed", "gen/deep/a.py"]
    own = write_files(tmp_path / "own", dict.fromkeys([*names, *(f"many/{number}" for number in range(99))], "image"))
    tree = write_files(tmp_path / "tree", {"pkg/_C.so": "host", "pkg/own.py": "host"})
    (tree / ".venv").symlink_to("envs/one")
    before = set(tree.rglob("*"))

    def start():
        mounts = [Mount(tree, "/app"), *working_tree.generated(own, tree, "/app"), Mount("volume", "/app/.venv")]
        settings = ContainerSettings("0", {}, [*mounts, Mount(own, "/app/data/set/")], None)
        stack = ExitStack()
        targets = {each.target for each in stack.enter_context(user_container.mountable(IMAGE, settings)).mounts}
        expected = {*names, "many", "envs/one", "data/set"} - {"pkg/own.py"}
        assert targets == {"/app", *(f"/app/{name}" for name in expected)}
        return stack, [tree / name for name in (*expected, "declared")]

    first, needed = start()
    with start()[0]:
        first.close()
        assert all(path.exists() for path in needed)
        write_files(tree, {"out/result": "job", "pkg/rewritten.py": "host"})
    assert set(tree.rglob("*")) - before == {tree / name for name in ("out", "out/result", "pkg/rewritten.py")}
    assert (tree / "out").stat().st_mode == (tree / "pkg").stat().st_mode
    assert (tree / "pkg/_C.so").read_text() == "host"


@pytest.mark.parametrize(
    ("flag", "published"),
    [("6006", "127.0.0.1:6006:6006"), ("80:6006/udp", "127.0.0.1:80:6006/udp"), ("0.0.0.0:80:81", "0.0.0.0:80:81")],
)
def test_a_port_is_published_to_this_machine_alone_unless_an_address_is_given(flag, published):
    settings = ContainerSettings("0", {}, [], None, ports=[user_container.parse_port(flag)])
    assert f"--publish={published}" in user_container.arguments(IMAGE, settings, [], [])


@pytest.mark.parametrize("flag", ["", "http", "70000", "0", "1.2.3.4:80", "80:"])
def test_a_bad_port_is_refused(flag):
    with pytest.raises(BadInput, match="not a port"):
        user_container.parse_port(flag)


def test_infiniband_comes_with_memory_that_can_be_locked(tmp_path, monkeypatch):
    def flags():
        settings = user_container.with_host_extras(ContainerSettings("0", {}, [], None), IMAGE, None)
        return {each for each in user_container.arguments(IMAGE, settings, [], []) if re.search("device|memlock", each)}

    monkeypatch.setattr(user_container, "INFINIBAND", tmp_path)
    assert flags() == set()
    write_files(tmp_path, {"uverbs0": "", "by-path/link": ""})
    assert flags() == {f"--device={tmp_path}/uverbs0", "--ulimit=memlock=-1"}


def test_a_secret_from_an_env_file_is_on_no_command_line_and_a_bad_line_is_refused(tmp_path):
    write_files(tmp_path, {"good": "HF_TOKEN='made up 0123456789'\n\n# note\n", "bad": "A=1\nB='open\n"})
    variables = user_container.read_variables(tmp_path / "good")
    assert variables == {"HF_TOKEN": "made up 0123456789"}
    assert "--env=HF_TOKEN" in user_container.arguments(IMAGE, ContainerSettings("0", variables, [], None), [], [])
    with pytest.raises(BadInput, match="Line 2"):
        user_container.read_variables(tmp_path / "bad")
