"""linux/arm64 from an x86-64 machine."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

from helpers import docker, imgtool, run, uv_project, write_files
from servers import images, manifest

pytestmark = [
    pytest.mark.engine,
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="arm64 is native here"),
]

# dpkg runs on this CPU and installs into a folder, which takes a fraction of the time that emulating it would.
# Python's package cannot be installed that way, so it is only unpacked.
ARM_BASE = """
FROM --platform=linux/amd64 {base} AS maker
RUN apt-get update && apt-get install --yes --no-install-recommends mmdebstrap qemu-user
RUN --mount=type=secret,id=ca,mode=0444 \\
    mirror=$(apt-get indextargets --format '$(REPO_URI)' | head -n 1) \\
    && {{ [ ! -s /run/secrets/ca ] || echo 'Acquire::https::CaInfo "/run/secrets/ca";'; }} >/tmp/apt.conf \\
    && make="mmdebstrap --mode=chrootless --skip=check/chrootless --arch=arm64 --aptopt=/tmp/apt.conf" \\
    && $make --variant=apt --include=ca-certificates,curl,g++,unzip trixie /rootfs "$mirror" \\
    && $make --variant=extract --include=python3.13,python3.13-dev trixie /python "$mirror" \\
    && cp -a --update=none /python/usr /python/etc /rootfs/
FROM scratch AS emulator
COPY --from=maker /usr/bin/qemu-aarch64 /
FROM scratch
COPY --from=maker /rootfs/ /
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
"""
AARCH64 = r"\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00"
MASK = r"\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff"


@pytest.fixture(scope="module")
def both(ready_base, build_flags, new_tag, own_docker_config, tmp_path_factory):
    """A base for both platforms, and the emulator."""
    folder = write_files(tmp_path_factory.mktemp("arm"), {"Dockerfile": ARM_BASE.format(base=ready_base)})
    arm, tag = (new_tag(ready_base.rpartition(":")[0]) for _ in range(2))
    build = ["buildx", "build", *build_flags, "--provenance=false", "--platform=linux/arm64", folder]
    docker(*build, "--output=type=docker,compression=zstd,compression-level=1,oci-mediatypes=true", "--tag", arm)
    docker(*build, "--target=emulator", "--output", folder / "out")
    docker("push", arm)
    docker("buildx", "imagetools", "create", "--tag", tag, ready_base, arm)
    return tag, folder / "out/qemu-aarch64"


def runs_arm(base):
    return run("docker", "run", "--rm", "--network=none", "--platform=linux/arm64", base, "true").status == 0


@pytest.fixture
def emulated(both, tmp_path):
    """The kernel runs arm64 programs through QEMU, for as long as the test lasts."""
    if runs_arm(both[0]):
        yield both[0]
        return
    if os.geteuid():
        pytest.skip("needs an arm64 emulator, or root to register one")
    (folder := tmp_path / "binfmt").mkdir()
    subprocess.run(["mount", "-t", "binfmt_misc", "none", folder], check=True)
    try:
        (folder / "register").write_text(f":imgtool-test:M::{AARCH64}:{MASK}:{both[1]}:F")
        yield both[0]
    finally:
        if (entry := Path(folder, "imgtool-test")).exists():
            entry.write_text("-1")
        subprocess.run(["umount", folder], check=True)


def test_with_no_arm_builder_and_no_emulator_nothing_starts(both):
    if runs_arm(both[0]):
        pytest.skip("this machine has an emulator")
    result = imgtool("build", "--stack=triton", "--arch=gb300", "--base", both[0])
    result.refused(3, "linux/arm64", "--builder linux/arm64=NAME", "QEMU")
    assert "Building" not in result.stderr


def test_two_engines_make_one_index_whose_arm_image_holds_aarch64_libraries(
    emulated, second_engine, registry, new_tag, tmp_path
):
    folder = uv_project(tmp_path / "project", "nvidia-curand==10.4.0.35", "markupsafe", config='ptxas = "bundled"')
    tag = new_tag(f"{registry}/both")
    flags = ["--arch=b300,gb300", "--base", emulated, "--builder=linux/arm64=second", "--push", "--tag", tag, "--json"]
    result = imgtool("build", "-C", folder, *flags)
    assert result.status == 0, result
    assert manifest(tag)[0] == result.finding("check.push")["evidence"]["digest"]
    assert images(tag).keys() == {"amd64", "arm64", "unknown"}

    built = {f["evidence"]["platform"]: f["evidence"] for f in result.findings("check.build", status="pass")}
    assert (built["linux/amd64"]["verified"], built["linux/arm64"]["verified"]) == (True, False)
    arm = built["linux/arm64"]["image"]
    assert docker("inspect", "--format={{.Architecture}}", arm, env=second_engine) == "arm64"
    assert run("docker", "inspect", arm).status == 1
    on_arm = [f for f in result.findings() if f["evidence"]["platform"] == "linux/arm64"]
    assert {f["status"] for f in on_arm if f["id"].startswith("triton.")} == {"skip"}
    assert built["linux/arm64"]["verification"] == "emulated"
    imported = {f["subject"]: f for f in on_arm if f["id"] == "imports.package"}
    assert (imported["markupsafe"]["status"], imported["markupsafe"]["evidence"]["emulated"]) == ("pass", True)
    libraries = [f for f in on_arm if f["id"] == "audit.device-code"]
    assert {(f["status"], f["evidence"]["cpu"]) for f in libraries} == {("pass", "aarch64")}

    script = "import platform, markupsafe._speedups; print(platform.machine())"
    assert docker("run", "--rm", "--network=none", "--platform=arm64", tag, "python", "-c", script) == "aarch64"
