"""What an image and its verification need on a cluster, as far as that needs no Docker."""

import sys
from types import SimpleNamespace

import pytest

from helpers import imgtool, run, tiny_wheel, uv_project, write_files
from imgprobe.findings import Finding
from imgprobe.harness import nodes
from imgprobe.harness.steps import Outcome
from imgprobe.probes.common import transport
from imgtool import layers
from imgtool.check import base_image
from imgtool.engine import compatibility
from imgtool.engine.daemon import Daemon
from imgtool.launchers import bootstrap, piped
from imgtool.locks import File, Package
from imgtool.plan import LARGE, PlannedVenv

CUDA_128 = "cuda>=12.8 brand=tesla,driver>=535,driver<536 brand=unknown,driver>=550,driver<551"


@pytest.mark.parametrize(
    ("hosts", "first"), [("n1,n2", "n1"), ("gpu[03-05,09],login", "gpu03"), ("r[1,4]-n[007-009]", "r1-n007")]
)
def test_ranks_meet_on_the_first_host_of_slurms_list(hosts, first):
    assert nodes.first_host(hosts) == first


@pytest.mark.parametrize(
    ("network", "state", "status"),
    [("Socket", "4: ACTIVE", "warn"), ("Socket", "1: DOWN", "pass"), ("IB", "4: ACTIVE", "pass")],
)
def test_tcp_is_a_warning_only_beside_an_active_adapter(tmp_path, network, state, status):
    write_files(tmp_path, {"mlx5_0/ports/1/state": state})
    used = transport.in_log(f"n1:7:7 [0] NCCL INFO NET/Plugin: none\nn1:7:9 [0] NCCL INFO Using network {network}\n")
    outcome = transport.judged(Outcome("It is exact."), used, transport.active_adapters(tmp_path))
    assert (outcome.status, outcome.evidence["transport"]) == (status, network)


def test_another_node_adds_its_own_gpus_and_its_failures():
    def report(status):
        ids = {"node.gpus": "pass", "node.all-reduce": "pass", "node.driver": status}
        return [Finding(id, each, None, "read", "it", "", "Fix it.") for id, each in ids.items()]

    added = piped.joined_reports([report("pass"), report("fail")])[3:]
    assert [(each.id, each.subject) for each in added] == [(id, "it on node 1") for id in ("node.gpus", "node.driver")]


@pytest.mark.parametrize(("driver", "status"), [((570, 26), "pass"), ((535, 54), "pass"), ((545,), "fail")])
def test_a_bases_own_demand_for_a_driver_is_judged(driver, status):
    assert base_image.judge_driver("base", CUDA_128, driver).status == status


@pytest.mark.parametrize(
    ("engine", "chosen", "asked"),
    [
        ("Engine", [], [("", -1, []), ("cdi", 0, ["nvidia.com/gpu=all"])]),
        ("Engine", ["2", "3"], [("", 0, ["2", "3"]), ("cdi", 0, ["nvidia.com/gpu=2", "nvidia.com/gpu=3"])]),
        ("Podman Engine", ["2"], [("cdi", 0, ["nvidia.com/gpu=2"])]),
    ],
)
def test_a_container_gets_the_chosen_gpus_in_the_way_that_its_engine_knows(engine, chosen, asked):
    api = SimpleNamespace(version=lambda: {"Components": [{"Name": engine}]}, info=lambda: {"CDISpecDirs": ["/cdi"]})
    assert [(each["Driver"], each["Count"], each["DeviceIDs"]) for each in Daemon(api).gpu_requests(chosen)] == asked


def test_the_disk_that_is_measured_is_the_one_with_the_images(tmp_path):
    write_files(tmp_path, {"config.toml": f'root = "{tmp_path}"'})
    info = {"DockerRootDir": "/data", "DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]]}
    assert compatibility.image_folder(info, tmp_path / "config.toml") == str(tmp_path)
    assert compatibility.image_folder({**info, "DriverStatus": []}, tmp_path / "config.toml") == "/data"


def test_a_base_with_many_layers_gets_fewer_of_imgtools():
    files = [File(f"https://files.example/p{number}.whl", "0", LARGE + number) for number in range(200)]
    packages = tuple(Package(f"p{number}", "1", "index", (file,)) for number, file in enumerate(files))
    venvs = [PlannedVenv("main", "/opt/venv", "3.12", packages, {}, False)]
    assert len(layers.cut(venvs, "nvcr.io/nvidia/pytorch:26.06-py3")) == 20
    assert len(layers.cut(venvs, "debian:13-slim")) == 40


def test_the_probes_start_in_the_environment_that_bash_would_have(tmp_path):
    write_files(tmp_path, {"init": "export COMPAT=set"})
    command = bootstrap.in_any_python("import os; print(os.getenv('COMPAT'))", [], "none", [sys.executable])
    assert run(*command, env={"BASH_ENV": tmp_path / "init"}).stdout == "set\n"
    assert run(*command, env={"BASH_ENV": None}).stdout == "None\n"


@pytest.mark.parametrize(
    ("package", "key", "wanted"),
    [("nvidia-nccl-cu13", "", True), ("nvidia-nccl-cu13", "rdma = false", False), ("six", "", False)],
)
def test_nccl_brings_the_rdma_libraries_and_a_python_mirror_reaches_the_build(tmp_path, package, key, wanted):
    tiny_wheel(tmp_path / "wheels", package)
    uv_project(tmp_path, package, extra='[tool.uv]\nno-index = true\nfind-links = ["wheels"]', config=key)
    mirror = {"UV_PYTHON_INSTALL_MIRROR": "https://me:open-sesame@mirror.example/python"}
    imgtool("render", "--arch=9.0", "-o", tmp_path / "out", cwd=tmp_path, env=mirror, check=True)
    text = (tmp_path / "out/Dockerfile").read_text()
    assert ("/tools/provide-rdma #" in text) == wanted
    assert "UV_PYTHON_INSTALL_MIRROR=https://mirror.example/python " in text
