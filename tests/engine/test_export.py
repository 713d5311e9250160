"""The triton stack as a squashfs file and as a SIF."""

import json
import os
import shutil

import pytest

from helpers import imgtool, inspect, run, write_files

pytestmark = [
    pytest.mark.engine,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("mksquashfs"), reason="needs squashfs-tools"),
]

SMALL = """
RUN mkdir /data && echo hi >/data/a && ln /data/a /data/b && chown 1234:5678 /data/a && chmod 2750 /data/a
ENV QUOTED="'a b'" LINES=one
WORKDIR "/it's here"
VOLUME /scratch
ENTRYPOINT ["printf", "%s|", "$x y"]
CMD ["default"]
"""


@pytest.fixture(scope="module")
def small(base, derive):
    return derive(base, SMALL)


def listing(file, *flags):
    rows = run("unsquashfs", *flags, "-lln", file, "data", check=True).stdout.splitlines()
    return {row.split()[-1].rpartition("/")[2]: " ".join(row.split()[:2]) for row in rows if "/data/" in row}


@pytest.mark.skipif(os.geteuid() != 0, reason="entering the unpacked file as another user needs root")
def test_imgprobe_passes_in_the_unpacked_file_as_an_ordinary_user(triton_image, tmp_path):
    file, root = tmp_path / "triton.sqsh", tmp_path / "root"
    imgtool("export", triton_image, "-o", file, check=True)
    run("unsquashfs", "-quiet", "-dest", root, file, check=True)
    variables = (root / "etc/environment").read_text().splitlines()
    # The mounts last only as long as the command.
    enter = 'mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && exec "$@"'
    command = ["/usr/bin/env", "-i", *variables, "sh", "/etc/rc", "imgprobe", "verify", "--arch=10.3", "--json"]
    result = run("unshare", "--mount", "sh", "-c", enter, root, "chroot", "--userspec=12345:12345", root, *command)
    shutil.rmtree(root)
    file.unlink()
    assert result.status == 0, result
    assert result.finding("imports.user")["evidence"]["uid"] == 12345
    assert result.finding("triton.matmul")["status"] == "pass"
    assert inspect(triton_image)["Id"] in result.finding("check.image", status="pass")["evidence"]["digests"]


@pytest.mark.essential
def test_owners_modes_links_and_the_command_are_kept(small, tmp_path):
    file, root = tmp_path / "a b.sqsh", tmp_path / "root"
    imgtool("export", small, "-o", file, check=True)
    assert listing(file) == dict.fromkeys("ab", "-rwxr-s--- 1234/5678")
    run("unsquashfs", "-quiet", "-dest", root, file, "data", "etc", check=True)
    assert (root / "data/a").samefile(root / "data/b")
    # enroot takes two pairs of quotes off.
    assert 'QUOTED=""\'a b\'""' in (root / "etc/environment").read_text().splitlines()
    assert "/scratch none" in (root / "etc/fstab").read_text()

    def started(*words):
        flags = ["--rm", "--network=none", "--entrypoint=sh", "--workdir=/", f"--volume={root}/etc/rc:/rc:ro"]
        return run("docker", "run", *flags, small, "/rc", *words, check=True).stdout

    assert (started(), started("a", "b c")) == ("$x y|default|", "$x y|a|b c|")


def test_only_another_digest_or_a_finished_export_replaces_the_file(small, base, tmp_path):
    file = tmp_path / "out/image.sqsh"
    file.parent.mkdir()
    imgtool("export", small, "-o", file, check=True)
    before = file.stat()
    assert imgtool("export", small, "-o", file, "--json").finding("check.export")["evidence"]["reused"]
    imgtool("export", base, "-o", file, env={"ENROOT_SQUASH_OPTIONS": "-comp none"}).refused(3, "mksquashfs failed")
    assert (file.stat().st_mtime_ns, os.listdir(file.parent)) == (before.st_mtime_ns, [file.name])
    imgtool("export", base, "-o", file, check=True)
    assert listing(file) == {}


def test_what_cannot_be_exported_is_refused(small, tmp_path):
    write_files(tmp_path, {"own.sqsh": "mine"})
    imgtool("export", small, "-o", tmp_path / "own.sqsh").refused(2, "did not export")
    imgtool("export", small, "-o", tmp_path / "a.tar").refused(2, ".sqsh", ".sif")
    imgtool("export", small, "-o", tmp_path / "absent/a.sqsh").refused(2, "not a folder")
    imgtool("export", small, "-o", tmp_path / "a.sqsh", env={"PATH": tmp_path}).refused(3, "squashfs-tools")
    assert (tmp_path / "own.sqsh").read_text() == "mine"


@pytest.mark.skipif(not shutil.which("apptainer"), reason="needs Apptainer")
def test_apptainer_reads_the_sif(small, tmp_path):
    file = tmp_path / "image.sif"
    imgtool("export", small, "-o", file, check=True)
    seen = json.loads(run("apptainer", "inspect", "--all", file, check=True).stdout)["data"]["attributes"]
    assert inspect(small)["Id"] in seen["labels"]["imgtool.source"]
    assert "printf" in seen["runscript"]
    assert "LINES" in "".join(seen["environment"].values())
    (partition,) = (row for row in run("apptainer", "sif", "list", file).stdout.splitlines() if "Squashfs" in row)
    offset = partition.split("|")[3].partition("-")[0].strip()
    assert listing(file, "-offset", offset) == dict.fromkeys("ab", "-rwxr-s--- 1234/5678")
    assert "printf" in run("unsquashfs", "-offset", offset, "-cat", file, ".singularity.d/runscript").stdout
    assert imgtool("export", small, "-o", file, "--json").finding("check.export")["evidence"]["reused"]
