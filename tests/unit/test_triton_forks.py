"""Forks of Triton follow the ptxas rule. The forks and their ptxas are stand-ins."""

import base64
import hashlib
import venv as stdlib_venv

import pytest

from helpers import ALL, write_files
from imgprobe import arch
from imgprobe.assembler.patch import patch
from imgprobe.harness.steps import Context
from imgprobe.probes import triton
from imgprobe.system import venvs
from imgtool.locks import File, Package
from imgtool.plan import PlannedVenv, toolkits
from imgtool.plan.make import make_patch

GPUS = arch.parse(ALL).gpus
COMPILER = """
import os, types
def get_ptxas(arch):
    path = os.environ.get("TRITON_PTXAS_PATH", "")
    return types.SimpleNamespace(path=path if os.path.isfile(path) else os.path.dirname(__file__) + "/bin/ptxas")
def ptx_get_version(version):
    return 90
"""


def wheel(name, version="1", megabytes=1):
    return Package(name, version, wheels=(File(f"https://files.example/{name}.whl", "0" * 64, megabytes * 2**20),))


def write_ptxas(path, version):
    known = "'sm_90a' 'sm_100a'" if version.startswith("12.8") else "'sm_90a' 'sm_100a' 'sm_103a'"
    write_files(path.parent, {path.name: f'#!/bin/sh\necho "ptxas release {version[:4]}, V{version} {known}"\n'})
    path.chmod(0o755)
    return path


@pytest.fixture
def root(tmp_path, monkeypatch):
    for variable in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.delenv(variable, raising=False)
    stdlib_venv.create(tmp_path / "venv", symlinks=True)
    return tmp_path / "venv"


def install(root, distribution, package, ptxas_version, compiler=COMPILER):
    (site,) = root.glob("lib/*/site-packages")
    ptxas = write_ptxas(site / package / "backends/nvidia/bin/ptxas", ptxas_version)
    digest = base64.urlsafe_b64encode(hashlib.sha256(ptxas.read_bytes()).digest()).decode().rstrip("=")
    record = f"{ptxas.relative_to(site)},sha256={digest},{ptxas.stat().st_size}\n"
    files = {f"{package}/__init__.py": "", f"{package}/backends/nvidia/compiler.py": compiler}
    write_files(site, {**files, f"{distribution}-3.5.0.dist-info/RECORD": record})
    return ptxas


def outcomes(root):
    context = Context(venvs.inspect(str(root)), GPUS, root, {}, 60, print)
    return {step.gpu.arch: step.run() for step in triton.steps(context) if step.id == "triton.assembler"}


@pytest.mark.parametrize("package", ["quick", "quick/_vendor/compiler"])
def test_a_fork_of_any_name_fails_for_b300_until_it_is_patched(root, tmp_path, package):
    entry = install(root, "quick_kernels", package, "12.8.93")
    before = outcomes(root)
    assert [each.status for each in before.values()] == ["pass", "pass", "fail"]
    assert "quick-kernels 3.5.0 uses ptxas 12.8.93" in before["10.3"].message
    assert "imgtool patch" in before["10.3"].remedy

    newer = write_ptxas(tmp_path / "ptxas", "13.2.86")
    assert {each.status for each in patch([str(root)], GPUS, "auto", str(newer))} == {"pass"}
    assert entry.samefile(newer)
    assert {each.status for each in outcomes(root).values()} == {"pass"}

    patch([str(root)], GPUS[:1], "bundled")
    assert "12.8.93" in entry.read_text()


def test_a_variable_that_downgrades_a_fork_is_a_warning(root, tmp_path, monkeypatch):
    install(root, "quick_kernels", "quick", "13.5.79")
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(write_ptxas(tmp_path / "ptxas", "13.2.86")))
    outcome = outcomes(root)["9.0"]
    assert (outcome.status, outcome.evidence["package"]) == ("warn", "quick-kernels")
    assert "downgrade from 13.5.79" in outcome.message
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/per-venv")
    assert outcomes(root)["9.0"].status == "pass"


@pytest.mark.parametrize(
    ("version", "compiler", "shared"),
    [("12.8.93", COMPILER, True), ("13.5.79", COMPILER, False), ("13.5.79", "import absent", False)],
    ids=["older", "newer", "broken"],
)
def test_a_patched_image_sets_a_variable_only_if_it_suits_the_fork_too(root, tmp_path, version, compiler, shared):
    install(root, "other_triton", "triton", "12.8.93")
    fork = install(root, "quick_kernels", "quick", version, compiler)
    toolkit = write_ptxas(tmp_path / "ptxas", "13.2.86")
    trial = patch([str(root)], GPUS, "auto", str(toolkit))
    assert "fail" not in {each.status for each in trial}
    assert fork.samefile(toolkit) == shared
    env = dict(make_patch("image", "", {"TRITON_PTXAS_PATH": "/old"}, arch.parse(ALL), trial, []).env)
    assert env["TRITON_PTXAS_PATH"] == (str(toolkit) if shared else "/per-venv")


@pytest.mark.parametrize(
    ("package", "mode", "is_set"),
    [
        (wheel("tokenspeed-triton"), "auto", False),
        (wheel("tokenspeed-triton"), "bundled", False),
        (wheel("tokenspeed-triton"), "toolkit", True),
        (wheel("quick-kernels", megabytes=90), "auto", False),
        (wheel("scipy", megabytes=35), "auto", True),
    ],
)
def test_an_image_sets_no_variable_where_the_lock_may_have_a_fork(package, mode, is_set):
    first = PlannedVenv("first", "/first", "3.12", (wheel("triton", "3.8.0", 200), wheel("torch", "2.14.0", 500)))
    second = PlannedVenv("second", "/second", "3.12", (package,))
    assert bool(toolkits.for_triton([first, second], GPUS, None, mode)) == is_set
