"""examples/project: two conflicting extras, a workspace member and a CUDA extension."""

import re
import shutil
import uuid
from pathlib import Path

import pytest

from helpers import CHECKOUT, IMGTOOL, in_terminal, inside, inspect, lock, run, steps_that_ran, uv

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.usefixtures("frees_its_disk")]

CUBINS = """
dump=$(ls /opt/venv/lib/*/site-packages/triton/backends/nvidia/bin/cuobjdump)
$dump -lelf "$(python -c 'import saxpy; print(saxpy.__file__)')"
"""


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    folder = shutil.copytree(CHECKOUT / "examples/project", tmp_path_factory.mktemp("example") / "project")
    config = folder / "imgtool.toml"
    config.write_text(config.read_text().replace('# build-base = "debian:13"', f'build-base = "{base}"'))
    return lock(folder)


@pytest.fixture(scope="module")
def built(original, build):
    before = {path: path.read_bytes() for path in original.rglob("*") if path.is_file()}
    tag, result = build(original)
    assert {path: path.read_bytes() for path in original.rglob("*") if path.is_file()} == before
    return tag, result


@pytest.fixture
def copy(original, built, tmp_path):
    return shutil.copytree(original, tmp_path / "project")


def compiled_stages(result):
    """The packages whose compile really ran, by the build's own log."""
    log = Path(re.search(r"The whole log is (.*)", result.stderr)[1]).read_text()
    steps = dict(re.findall(r"^(#\d+) \[compile-(\S+) .*build_wheel", log, re.MULTILINE))
    return {steps[number] for number in re.findall(r"^(#\d+) [\d.]+ Compiling with", log, re.MULTILINE)}


def test_each_venv_has_its_own_triton_and_the_right_assembler(built):
    used = {f["subject"]: f["evidence"] for f in built[1].findings("triton.matmul", arch="10.3", status="pass")}
    assert {venv: (e["triton_version"], e["ptxas_version"]) for venv, e in used.items()} == {
        "/opt/venv": ("3.9.0", "13.4.59"),
        "/opt/venvs/stable": ("3.5.1", "13.2.86"),
    }


def test_the_project_runs_in_both_venvs_as_a_stranger(built):
    result = inside(built[0], "python -m trainer; /opt/venvs/stable/bin/python -m trainer", "--user=12345")
    assert result.stdout.splitlines() == [
        f"dense with Triton {version}, and saxpy compiled for 900,1000,1030" for version in ("3.9.0", "3.5.1")
    ], result


def test_the_steps_the_patch_and_the_entrypoint_take_effect(built):
    script = (
        "id -un; umask; site-info; python -c 'import saxpy; print(saxpy.__doc__)'; test -s /opt/build-info/compiler"
    )
    result = inside(built[0], script + "; ls src/trainer/__pycache__/__main__.*; ! command -v pkgconf")
    assert result.status == 0, result
    assert result.stdout.splitlines()[:4] == ["trainer", "0002", "cluster = example", "Patched for this project."]
    assert run("docker", "run", "--rm", "--network=none", built[0]).stdout.startswith("dense with Triton 3.9.0")
    assert inspect(built[0])["Config"]["Labels"]["com.example.team"] == "training"


@pytest.mark.parametrize("user", ["0", "12345"])
def test_uv_run_and_uv_sync_need_no_network_and_keep_the_assembler(built, user):
    script = """
    uv sync --extra latest
    uv run python -m trainer
    unset VIRTUAL_ENV TRITON_PTXAS_PATH
    export UV_PROJECT_ENVIRONMENT=/opt/venvs/stable
    uv sync --extra stable
    uv run --extra stable python -c 'from triton import knobs; print(knobs.nvidia.ptxas.version)'
    """
    result = inside(built[0], script, f"--user={user}")
    assert result.status == 0, result
    assert result.stdout.splitlines()[-1] == "13.2"
    assert "nstalled" not in result.stderr


def test_nothing_lives_under_root_or_behind_a_link_into_a_cache(built):
    links = inside(built[0], "find /opt /usr/local -type l -exec readlink -m {} +")
    assert links.status == 0, links
    assert "/bin/python3" in links.stdout
    assert not [target for target in links.stdout.splitlines() if re.search("^/root|cache", target)]
    caches = inside(built[0], "find /root -name '*cache*'", "--user=0")
    assert (caches.status, caches.stdout) == (0, ""), caches


def test_the_extension_holds_the_code_of_each_architecture_set(built, copy, build):
    small, _ = build(copy, "--arch=9.0", "--no-verify")
    assert set(re.findall(r"sm_\d+", inside(small, CUBINS).stdout)) == {"sm_90"}
    larger, _ = build(copy, "--arch=8.0,9.0,10.3", "--no-verify")
    assert set(re.findall(r"sm_\d+", inside(larger, CUBINS).stdout)) == {"sm_80", "sm_90", "sm_103"}


def test_only_a_change_to_its_own_source_recompiles_the_extension(built, copy, build):
    uv("add", "--no-sync", "six", cwd=copy)
    # An earlier run's edits are still in the build cache, so each run makes new ones.
    (copy / "src/trainer/new.py").write_text(f"# {uuid.uuid4()}")
    tag, result = build(copy, "--no-verify")
    assert compiled_stages(result) == {"trainer"}
    assert not [title for title in steps_that_ran(result) if re.search("steps/(system|build)-", title)]
    assert inside(tag, "python -c 'import six, trainer.new'").status == 0

    with (copy / "packages/saxpy/kernel.cu").open("a") as source:
        source.write(f"// {uuid.uuid4()}\n")
    assert compiled_stages(build(copy, "--no-verify")[1]) == {"saxpy"}

    (copy / "src/trainer/new.py").write_text("print('edited')")
    tag, result = build(copy, "--no-verify")
    assert compiled_stages(result) == set()
    assert inside(tag, "python -m trainer.new").stdout == "edited\n"


def test_a_second_venv_with_the_same_wheels_adds_under_two_percent(triton_image, build, tmp_path):
    (tmp_path / "imgtool.toml").write_text('stack = "triton"\narch = "9.0,10.0,10.3"\n[venvs.a]\n[venvs.b]')
    tag, result = build(tmp_path)
    assert len(result.findings("triton.matmul", status="pass")) == 6
    assert inspect(tag)["Size"] < 1.02 * inspect(triton_image)["Size"]


def test_nvccs_error_is_on_the_terminal_and_debug_opens_a_shell_in_its_step(built, copy):
    with (copy / "packages/saxpy/kernel.cu").open("a") as source:
        source.write("__global__ void broken(float *x) { *x = undefined_name; }\n")
    typed = "test -f kernel.cu && nvcc --version | grep -c release; "
    typed += "failed-step 2>&1 | grep -c 'error.*undefined_name'; exit\n"
    status, text = in_terminal([*IMGTOOL, "build", "-C", copy, "--debug"], rb"`failed-step` runs.*# $", typed)
    assert status == 1
    error = r'kernel\.cu\(\d+\): error: identifier "undefined_name" is undefined'
    assert re.search(rf"(?<![\d\[])1 [1-9] exit.*first error was: \S*{error}", text), text
