"""Writes an image as the SIF file that Apptainer runs.

`apptainer build` would unpack the whole image, and without root lose its owners. So it builds only an empty image with
the same config. That file's start-up scripts go into a squashfs of the real files, which then replaces its own.
"""

import hashlib
import io
import json
import re
import tarfile
from pathlib import Path
from typing import Any

from imgprobe import manifest
from imgtool.engine.daemon import Image
from imgtool.publish import squashfs
from imgtool.publish.sources import Source

COPIES = 2
_RECORD_LABEL = "imgtool.source"
_OCI = "application/vnd.oci.image"
# These are the numbers that `apptainer sif add --help` gives.
_CPUS = {"amd64": "2", "arm64": "4"}
_SYSTEM_PARTITION = ("--datatype=4", "--parttype=2", "--partfs=1", "--groupid=1")
_OPTIONS = ["-comp", "gzip", "-Xcompression-level", "1", "-noD"]


def require_programs() -> None:
    squashfs.require_programs()
    squashfs.program_version("apptainer", "--version")


def source_record(path: Path) -> str | None:
    done = squashfs.attempt_program("apptainer", "inspect", "--json", "--labels", path)
    if done.returncode:
        return None
    record: str | None = json.loads(done.stdout)["data"]["attributes"].get("labels", {}).get(_RECORD_LABEL)
    return record


def write(source: Source, record: str, path: Path) -> None:
    """The folder of `path` is also used for scratch files."""
    image = source.image
    layout, empty, root = (path.with_name(name) for name in ("oci", "empty", "root.squashfs"))
    _write_empty_image(image, record, layout)
    build = ("--quiet", "build", "--disable-cache", f"--arch={image.machine}")
    _apptainer(*build, "--sandbox", empty, f"oci:{layout}")
    _apptainer(*build, path, f"oci:{layout}")

    # Of its other files, such as /etc/hosts, the image has its own.
    wanted = (each for each in empty.rglob("*") if each.is_symlink() or each.is_dir() or ".singularity.d" in each.parts)
    additions = [squashfs.copy_of(each, each.relative_to(empty).as_posix()) for each in wanted]
    additions.append(squashfs.added_file(manifest.SOURCE_PATH, record))
    squashfs.pack(source, additions, _OPTIONS, root)

    for number in re.findall(r"^(\d+) .*Squashfs", _apptainer("sif", "list", path), re.MULTILINE):
        _apptainer("sif", "del", number, path)
    squashfs.run_program(
        "apptainer", "sif", "add", *_SYSTEM_PARTITION, f"--partarch={_CPUS[image.machine]}", path, root
    )


def _apptainer(*arguments: str | Path) -> str:
    return squashfs.run_program("apptainer", *arguments)


def _write_empty_image(image: Image, record: str, layout: Path) -> None:
    (layout / "blobs/sha256").mkdir(parents=True)

    def blob(kind: str, content: bytes) -> dict[str, Any]:
        digest = hashlib.sha256(content).hexdigest()
        (layout / "blobs/sha256" / digest).write_bytes(content)
        return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(squashfs.added_folder("etc")[0])
    layer = blob("layer.v1.tar", archive.getvalue())
    settings = {
        "Env": [f"{name}={value}" for name, value in image.env.items()],
        "Entrypoint": image.entrypoint,
        "Cmd": image.cmd,
        "WorkingDir": image.workdir,
        "Labels": {**image.labels, _RECORD_LABEL: record},
    }
    root = {"type": "layers", "diff_ids": [layer["digest"]]}
    config = {"architecture": image.machine, "os": "linux", "config": settings, "rootfs": root}
    parts = {"config": blob("config.v1+json", json.dumps(config).encode()), "layers": [layer]}
    description = {"schemaVersion": 2, "mediaType": f"{_OCI}.manifest.v1+json", **parts}
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", json.dumps(description).encode())]}
    (layout / "index.json").write_text(json.dumps(index))
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
