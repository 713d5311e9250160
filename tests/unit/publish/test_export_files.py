"""`export` with the real mksquashfs and Apptainer, of images that an engine in memory serves."""

import io
import json
import os
import re
import shutil
import tarfile
import threading

import pytest

import stand_ins
from helpers import imgtool, run, write_files
from imgprobe.report import identity
from imgtool.launchers.clusters import SrunLauncher

pytestmark = pytest.mark.skipif(not shutil.which("mksquashfs"), reason="needs squashfs-tools")
needs_apptainer = pytest.mark.skipif(not shutil.which("apptainer"), reason="needs Apptainer")
SUFFIXES = [".sqsh", pytest.param(".sif", marks=needs_apptainer)]


class Engine:
    """It has an image of any name. In `files`, a name that ends in / is a folder, and `-> x` is a link."""

    def __init__(self):
        self.config, self.files = {}, {"etc/": "", "data": "one"}
        self.export_ended, self.removed_in_mid_export = threading.Event(), False
        self.routes = {
            "GET /images/.*/json": self.image,
            "GET /images/.*/history": [{"Size": 1, "CreatedBy": ""}],
            "POST /containers/create": {"Id": "made"},
            "GET /containers/made/export": self.export,
            "DELETE /containers/made": self.remove,
        }

    def image(self, request):
        return {"Id": stand_ins.digest_of(request.path.encode()), "Architecture": "amd64", "Config": self.config}

    def export(self, request):
        self.export_ended.clear()
        request.when_sent, archive = self.export_ended.set, io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for name, text in self.files.items():
                member = tarfile.TarInfo(name)
                if name.endswith("/"):
                    member.type, member.mode = tarfile.DIRTYPE, 0o755
                elif text.startswith("-> "):
                    member.type, member.linkname = tarfile.SYMTYPE, text[3:]
                else:
                    member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
        return archive.getvalue()

    def remove(self, request):
        # Podman holds a container's lock for as long as it is exporting it.
        self.removed_in_mid_export = not self.export_ended.wait(30)
        return b""


@pytest.fixture
def engine(monkeypatch):
    made = Engine()
    with stand_ins.engine(made.routes) as host:
        monkeypatch.setenv("DOCKER_HOST", host)
        yield made


def unpacked(file):
    offset = str(file.read_bytes().index(b"hsqs"))
    run("unsquashfs", "-quiet", "-offset", offset, "-dest", file.with_name("root"), file, check=True)
    return file.with_name("root")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_export_is_replaced_only_while_it_is_unchanged(engine, suffix, tmp_path):
    file = tmp_path / f"train{suffix}"
    imgtool("export", "one", "-o", file, check=True)
    assert "exported from" in imgtool("export", "two", "-o", file, check=True).stdout
    assert os.listdir(tmp_path) == [file.name]
    exported = file.read_bytes()
    write_files(tmp_path, {"added/results": "mine"})

    def edit_a_byte():
        file.write_bytes(exported[:2000] + bytes([exported[2000] ^ 1]) + exported[2001:])

    def add_to_it():
        if suffix == ".sif":
            run("apptainer", "sif", "add", "--datatype=7", file, tmp_path / "added/results", check=True)
        else:
            run("mksquashfs", tmp_path / "added", file, "-no-recovery", check=True)

    def save_a_container():
        run("mksquashfs", write_files(unpacked(file), {"results": "mine"}), file, "-noappend", check=True)

    for change in (edit_a_byte, add_to_it, save_a_container):
        file.write_bytes(exported)
        change()
        changed = file.read_bytes()
        for image in ("one", "two"):
            imgtool("export", image, "-o", file).refused(2, str(file), "another name")
        assert file.read_bytes() == changed


def test_a_report_from_a_changed_file_is_not_tied_to_the_image_that_it_was(engine, tmp_path, monkeypatch):
    file, digest = tmp_path / "train.sqsh", stand_ins.digest_of(b"any")
    # The node reads source.json, which a saved container still has.
    monkeypatch.setattr(SrunLauncher, "launch", lambda *_: [identity.known(str(file), [digest], "x86_64")])

    def digests():
        result = imgtool("verify", file, "--launcher=srun", "--json")
        return result.finding("check.image")["evidence"].get("digests")

    imgtool("export", "one", "-o", file, check=True)
    assert digests() == [digest]
    run("mksquashfs", write_files(unpacked(file), {"patched.py": ""}), file, "-noappend", check=True)
    assert digests() is None


def test_an_export_of_release_0_1_is_reused_and_is_kept_when_it_is_replaced(engine, tmp_path):
    record = json.dumps({"schema": 1, "digests": [stand_ins.digest_of(b"/v1.45/images/one/json")]})
    (file := tmp_path / "out/train.sqsh").parent.mkdir()
    run("mksquashfs", write_files(tmp_path / "root", {"etc/imgtool/source.json": record}), file, check=True)
    old = file.read_bytes()
    assert "already has" in imgtool("export", "one", "-o", file, check=True).stdout
    result = imgtool("export", "two", "-o", file, check=True)
    (kept,) = set(file.parent.iterdir()) - {file}
    assert (kept.read_bytes(), kept.name in result.stderr) == (old, True)
    assert file.read_bytes() != old


def test_values_reach_a_job_under_enroot_as_they_are(engine, tmp_path):
    values = {"A": "${HOME}/x:$${B}{C}", "B": "$HOME ${x:-y} $", "C": "'a b'", "D": '""${A}"" ', "E": "it's"}
    engine.config = {"Env": [f"{name}={value}" for name, value in values.items()], "Volumes": {"/a ${HOME}": {}}}
    imgtool("export", "one", "-o", tmp_path / "a.sqsh", check=True)
    root = unpacked(tmp_path / "a.sqsh")

    # enroot fills in the node's variables, and then takes quotes off twice.
    def expanded(name):
        return re.sub(r"\$\{([A-Za-z_]\w*)\}", lambda x: {"HOME": "/home"}.get(x[1], ""), (root / name).read_text())

    text = expanded("etc/environment")
    for _ in range(2):
        text = re.sub(r"""(?m)^(\w+)=["'](.*)["'] *$""", r"\1=\2", text)
    assert dict(line.split("=", 1) for line in text.splitlines()) == values
    assert expanded("etc/fstab").split()[1] == r"/a\040${HOME}"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_images_own_links_and_folders_stay(engine, suffix, tmp_path):
    engine.config = {"WorkingDir": "/app/work/new"}
    engine.files |= {"app": "-> /srv/now", "srv/": "", "srv/now": "-> ../srv/v2", "srv/v2/": ""}
    engine.files |= {"environment/": "", "environment/a": "mine", "singularity": "mine", "etc/imgtool": "-> ../srv"}
    imgtool("export", "one", "-o", tmp_path / f"a{suffix}", check=True)
    root = unpacked(tmp_path / f"a{suffix}")
    assert (os.readlink(root / "app"), (root / "srv/v2/work/new").is_dir()) == ("/srv/now", suffix == ".sqsh")
    assert [(root / name).read_text() for name in ("environment/a", "singularity")] == ["mine", "mine"]
    assert "digests" in (root / "etc/imgtool/source.json").read_text()
    assert "already has" in imgtool("export", "one", "-o", tmp_path / f"a{suffix}", check=True).stdout


def test_a_failure_names_its_own_cause_and_ends_the_engines_stream(engine, tmp_path):
    command = ["export", "one", "-o", tmp_path / "a.sqsh"]

    def with_mksquashfs(script):
        (write_files(tmp_path, {"bin/mksquashfs": script}) / "bin/mksquashfs").chmod(0o755)
        return imgtool(*command, env={"PATH": tmp_path / "bin"})

    engine.files["large"] = "x" * 30_000_000
    starts = '#!/bin/sh\n[ "$1" != -version ] || { echo mksquashfs version 4.6; exit; }\n'
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/unsquashfs").symlink_to(shutil.which("unsquashfs"))
    with_mksquashfs(starts + "echo No space left on device; exit 1").refused(3, "Free disk space")
    assert not engine.removed_in_mid_export
    results = {
        "cannot start: no liblz4": with_mksquashfs("#!/bin/sh\necho no liblz4 >&2; exit 127"),
        "cannot start: Exec format error": with_mksquashfs("for another CPU"),
        "Check ENROOT_SQUASH_OPTIONS": imgtool(*command, env={"ENROOT_SQUASH_OPTIONS": "-comp it's"}),
    }
    engine.files = {"etc/": "", "etc/rc/": ""}
    imgtool(*command).refused(2, "/etc/rc is in the way")
    for words, result in results.items():
        result.refused(3, words)
        assert "disk" not in result.stderr
    assert os.listdir(tmp_path) == ["bin"]
