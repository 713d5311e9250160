import hashlib
import os
import shutil

import pytest

from helpers import ALL, imgtool

pytestmark = pytest.mark.wheels


def entry(venv, name="ptxas"):
    (folder,) = venv.glob("lib/*/site-packages/triton/backends/nvidia/bin")
    return folder / name


def patch(venv, assembler, *flags, arch=ALL, **options):
    given = ["--ptxas", assembler] if assembler else []
    return imgtool("patch", "--venv", venv, "--arch", arch, *given, "--json", *flags, **options)


def verify(venv, arch=ALL, **options):
    return imgtool("verify", "--venv", venv, "--arch", arch, "--probe", "triton", "--json", **options)


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def snapshot(folder):
    """Enough to see any file added, removed, replaced or written to."""
    stats = {path: path.lstat() for path in folder.rglob("*") if not path.is_dir()}
    return {path: (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_mode) for path, stat in stats.items()}


@pytest.mark.parametrize("mode", ["symlink", "hardlink", "copy"])
def test_triton_351_fails_for_b300_until_it_is_patched(make_venv, uv_cache, ptxas, mode):
    venv = make_venv("triton==3.5.1", mode=mode)
    sibling = make_venv("triton==3.5.1", mode=mode, name="sibling")
    cached = {path.parent: snapshot(path.parent) for path in uv_cache.glob("archive-*/*/triton-3.5.1.dist-info")}
    assert cached
    original, toolkit = digest(entry(venv)), digest(ptxas["12.9"])

    before = verify(venv)
    assert before.status == 1
    assert before.failures() == {(f"triton.{name}", "10.3") for name in ("assembler", "elementwise", "matmul")}
    assert "sm_103a" in before.finding("triton.matmul", arch="10.3")["message"]
    assert "imgtool patch" in before.finding("triton.matmul", arch="10.3")["remedy"]

    patched = patch(venv, ptxas["12.9"])
    assert patched.status == 0, patched
    decision = patched.finding("patch.assembler", arch="10.3")
    assert decision["evidence"]["changed"]
    assert "12.8.93" in decision["message"]
    assert "12.9.86" in decision["message"]

    after = imgtool("verify", "--venv", venv, "--arch", ALL, "--json")
    assert after.status == 0, after
    matmul = after.finding("triton.matmul", arch="10.3")
    assert (matmul["status"], matmul["level"], matmul["evidence"]["ptxas_version"]) == ("pass", "compiled", "12.9.86")

    state = snapshot(venv)
    again = patch(venv, ptxas["12.9"])
    assert [f["evidence"]["changed"] for f in again.findings()] == [False] * 3
    assert again.finding("patch.assembler", arch="10.3")["evidence"]["bundled_version"] == "12.8.93"
    assert snapshot(venv) == state

    assert patch(venv, None, "--ptxas-mode=bundled", arch="9.0").status == 0
    assert digest(entry(venv)) == digest(entry(sibling)) == original
    assert entry(venv).is_symlink() == (mode == "symlink")
    assert digest(ptxas["12.9"]) == toolkit
    assert {folder: snapshot(folder) for folder in cached} == cached


def test_triton_350_still_fails_and_the_remedy_names_the_release(make_venv, ptxas):
    venv = make_venv("triton==3.5.0")
    assert patch(venv, ptxas["12.9"]).finding("patch.assembler", arch="10.3")["status"] == "warn"
    result = verify(venv)
    assert result.status == 1
    assert result.failures() == {("triton.matmul", "10.3")}
    matmul = result.finding("triton.matmul", arch="10.3")
    assert "LLVM ERROR" in matmul["message"]
    assert "Triton 3.5.1 (torch 2.9.1)" in matmul["remedy"]


@pytest.mark.parametrize("mode", ["auto", "toolkit"])
def test_triton_340_is_never_given_a_cuda_13_assembler(make_venv, ptxas, mode):
    venv = make_venv("triton==3.4.0")
    state = snapshot(venv)
    result = patch(venv, ptxas["13.2"], f"--ptxas-mode={mode}")
    assert result.status == 1
    assert "refuses" in result.finding("patch.assembler", arch="10.3")["message"]
    assert snapshot(venv) == state


def test_triton_340_forced_onto_cuda_13_is_caught_and_129_fixes_it(make_venv, ptxas):
    venv = make_venv("triton==3.4.0")
    forced = verify(venv, "9.0", env={"TRITON_PTXAS_PATH": ptxas["13.2"]})
    assert ("triton.matmul", "9.0") in forced.failures()
    assert "12.9" in forced.finding("triton.assembler", status="fail")["remedy"]
    assert patch(venv, ptxas["12.9"]).status == 0
    assert verify(venv).status == 0


def test_triton_390_is_downgraded_only_on_request_and_with_a_warning(make_venv, ptxas):
    venv = make_venv("triton==3.9.0")
    state = snapshot(venv)
    for release in ("12.9", "13.2"):
        kept = patch(venv, ptxas[release])
        assert {(f["status"], f["evidence"]["ptxas_version"]) for f in kept.findings()} == {("pass", "13.4.59")}
    assert snapshot(venv) == state

    forced = patch(venv, ptxas["12.9"], "--ptxas-mode=toolkit")
    assert forced.status == 0
    assert "downgrade from 13.4.59" in forced.finding("patch.assembler", arch="9.0", status="warn")["message"]
    assert "downgrade" in verify(venv, "9.0").finding("triton.assembler", status="warn")["message"]

    assert patch(venv, ptxas["12.9"]).finding("patch.assembler", arch="9.0")["evidence"]["changed"]
    assert verify(venv, "9.0").finding("triton.assembler", status="pass")["evidence"]["ptxas_version"] == "13.4.59"


def test_ptxas_blackwell_of_360_is_really_replaced(make_venv, ptxas):
    venv = make_venv("triton==3.6.0", mode="symlink")
    assert verify(venv, "10.3").finding("triton.matmul")["evidence"]["ptxas_version"] == "12.9.86"
    assert patch(venv, ptxas["13.2"], arch="10.3").status == 0
    assert os.readlink(entry(venv, "ptxas-blackwell")) == str(ptxas["13.2"])
    assert verify(venv, "10.3").finding("triton.matmul", status="pass")["evidence"]["ptxas_version"] == "13.2.86"


def test_a_toolkit_that_would_break_a_target_is_not_linked(make_venv, ptxas):
    venv = make_venv("triton==3.6.0")
    result = patch(venv, ptxas["12.8"], "--ptxas-mode=toolkit")
    assert result.failures() == {("patch.assembler", "10.0"), ("patch.assembler", "10.3")}
    assert verify(venv, "10.3").status == 0


def test_a_cuda_12_venv_finds_its_own_assembler_and_prefers_it_to_13(make_venv, ptxas):
    venv = make_venv("triton==3.5.1", "nvidia-cuda-runtime-cu12==12.8.90", "nvidia-cuda-nvcc-cu12==12.9.86")
    result = patch(venv, None, env={"CUDA_HOME": ptxas["13.2"].parents[1]})
    evidence = result.finding("patch.assembler", arch="10.3")["evidence"]
    assert "13.2.86" in evidence["toolkit_versions"]
    assert evidence["ptxas_version"] == "12.9.86"


def test_a_folder_of_venvs_is_patched_each_by_its_own_triton(make_venv, ptxas, tmp_path):
    old, new = make_venv("triton==3.5.1", name="all/a b"), make_venv("triton==3.9.0", name="all/deep/new")
    empty = make_venv(name="all/empty")
    result = patch(tmp_path / "all", ptxas["12.9"], arch="10.3")
    assert result.status == 0
    seen = {f["subject"]: (f["status"], f["evidence"].get("changed")) for f in result.findings()}
    assert seen == {str(old): ("pass", True), str(new): ("pass", False), str(empty): ("skip", None)}


def test_an_absent_folder_is_a_skip(tmp_path):
    result = patch(tmp_path / "absent", None)
    assert result.status == 0
    assert "does not exist" in result.finding("patch.venv", status="skip")["message"]


def test_a_link_whose_toolkit_has_gone_is_reported_and_fixed(make_venv, ptxas, tmp_path):
    venv, copy = make_venv("triton==3.5.1"), tmp_path / "my assembler"
    shutil.copy(ptxas["12.9"], copy)
    assert patch(venv, copy).status == 0
    copy.unlink()
    assert ("triton.assembler", "10.3") in verify(venv, "10.3").failures()
    assert patch(venv, ptxas["12.9"]).status == 0
    assert verify(venv, "10.3").status == 0


def test_a_reinstall_leaves_nothing_stale_and_can_be_patched_again(make_venv, uv, ptxas):
    venv = make_venv("triton==3.5.1")
    patch(venv, ptxas["12.9"])
    uv("pip", "uninstall", "--python", venv, "triton")
    assert not list(venv.glob("lib/*/site-packages/triton"))
    uv("pip", "install", "--python", venv, "triton==3.5.1")
    assert patch(venv, ptxas["12.9"]).finding("patch.assembler", arch="10.3")["evidence"]["changed"]


def test_a_linked_package_folder_is_never_written_through(make_venv, ptxas, tmp_path):
    venv = make_venv("triton==3.5.1")
    package = entry(venv).parents[3]
    package.rename(tmp_path / "shared")
    package.symlink_to(tmp_path / "shared")
    state = snapshot(tmp_path / "shared")
    assert "outside the venv" in patch(venv, ptxas["12.9"]).finding("patch.venv", status="fail")["message"]
    assert snapshot(tmp_path / "shared") == state


def test_a_variable_that_undoes_the_patch_or_names_nothing_is_a_warning(make_venv, ptxas):
    venv = make_venv("triton==3.5.1")
    result = patch(venv, ptxas["12.9"], arch="10.3", env={"TRITON_PTXAS_PATH": ptxas["12.8"]})
    assert "overrides" in result.finding("patch.variable", status="warn")["message"]
    result = verify(venv, "10.3", env={"TRITON_PTXAS_PATH": "/no/such/ptxas"})
    assert "names no working ptxas" in result.finding("triton.assembler", status="warn")["message"]


def test_a_file_that_is_not_an_assembler_is_refused(tmp_path):
    patch(tmp_path, "/bin/true").refused(2, "not a ptxas")
