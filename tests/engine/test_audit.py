"""The audit on real images: as a command, and as the gate of a build."""

import pytest

from helpers import docker, imgtool, inspect, write_files

pytestmark = pytest.mark.engine

HOPPER_ONLY = "echo '__global__ void k(int *x) { *x = 1; }' >/tmp/k.cu && nvcc -shared -Xcompiler=-fPIC "
HOPPER_ONLY += "-gencode=arch=compute_90a,code=sm_90a /tmp/k.cu -o /usr/local/lib/libk.so"


@pytest.fixture(scope="module")
def hopper_only(triton_image, derive):
    return derive(triton_image, f"RUN {HOPPER_ONLY}")


def all_images():
    """Docker lists images of the same age in any order."""
    return sorted(docker("images", "--all", "--quiet").split())


@pytest.mark.alone
def test_an_image_is_audited_for_its_own_targets_and_is_left_as_it_was(hopper_only):
    before = inspect(hopper_only)["Id"], all_images()
    result = imgtool("audit", hopper_only, "--json")
    assert result.failures() == {("audit.device-code", "10.0"), ("audit.device-code", "10.3")}
    assert not result.findings(status="warn")
    assert ("audit.driver", "9.0") in imgtool("audit", hopper_only, "--arch=9.0", "--driver=570", "--json").failures()
    assert (inspect(hopper_only)["Id"], all_images()) == before


def test_an_image_with_no_shell_and_no_python_is_read_from_a_copy(hopper_only, derive):
    result = imgtool(
        "audit", derive("scratch", f"COPY --from={hopper_only} /usr/local/lib/libk.so /lib/"), "--arch=b300", "--json"
    )
    assert result.finding("audit.device-code", status="fail")["subject"] == "/lib/libk.so"
    assert result.finding("audit.enroot")["status"] == "warn"


def test_a_base_with_no_device_code_says_so(base):
    result = imgtool("audit", base, "--arch=9.0")
    assert result.status == 0, result
    assert "No device code was found" in result.stdout


def test_it_gates_a_build_unless_it_is_waived(triton_image, new_tag, build, tmp_path):
    config = 'stack = "triton"\narch = "9.0,10.3"\nsetup = ["add.sh"]\n'
    write_files(tmp_path, {"imgtool.toml": config, "add.sh": HOPPER_ONLY})
    result = imgtool("build", "--tag", new_tag(), "--json", cwd=tmp_path)
    assert result.failures() == {("audit.device-code", "10.3"), ("check.build", None)}
    waiver = '[[waive]]\nid = "audit.device-code"\nsubject = "*/libk.so"\nreason = "Hopper only."'
    write_files(tmp_path, {"imgtool.toml": config + waiver})
    assert build(tmp_path)[1].finding("audit.device-code", status="warn")["evidence"]["waived"] == "Hopper only."
