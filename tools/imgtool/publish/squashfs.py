"""Writes an image as the squashfs file that enroot and pyxis run."""

import contextlib
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from imgprobe import manifest
from imgprobe.errors import MachineLacks
from imgtool.engine.daemon import Daemon, Image
from imgtool.publish import programs, root_archive
from imgtool.publish.root_archive import Addition

# Like enroot, this leaves large files uncompressed, so that they load fast. Every kernel can read gzip.
_OPTIONS = "-comp gzip -Xcompression-level 1 -noD"
_OPTIONS_VARIABLE = "ENROOT_SQUASH_OPTIONS"


def require_programs() -> None:
    version = programs.version("mksquashfs", "-version")
    programs.version("unsquashfs", "-version")
    if any(f"version 4.{minor}" in version for minor in ("0 ", "1 ", "2", "3", "4")):
        raise MachineLacks(f"{version} cannot read a tar stream.", programs.how_to_get("mksquashfs"))


def source_record(path: Path) -> str | None:
    done = programs.attempt("unsquashfs", "-cat", path, manifest.SOURCE_PATH)
    return None if done.returncode else done.stdout


def write(daemon: Daemon, image: Image, record: str, path: Path, on_progress: Callable[[int], None]) -> None:
    chosen = os.environ.get(_OPTIONS_VARIABLE)
    # enroot splits this variable at spaces, and reads no quotes in it.
    options = (chosen or _OPTIONS).split()
    additions = [*_for_enroot(image), root_archive.file(manifest.SOURCE_PATH, record)]
    pack(daemon, image, additions, options, path, on_progress, _OPTIONS_VARIABLE if chosen else None)


def pack(
    daemon: Daemon,
    image: Image,
    additions: Iterable[Addition],
    options: list[str],
    path: Path,
    on_progress: Callable[[int], None],
    suspect: str | None = None,
) -> None:
    """The files go from Docker to mksquashfs as a stream, so no root is needed to keep their owners."""
    root = ["-root-mode", "755", "-root-uid", "0", "-root-gid", "0"]
    command = programs.logged("mksquashfs", "-", path, "-tar", "-quiet", "-no-progress", *root, *options)
    with tempfile.TemporaryFile("w+", errors="replace") as log, daemon.exported(image) as chunks:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        assert process.stdin
        try:
            # If mksquashfs stops reading, its own message says why.
            with contextlib.suppress(BrokenPipeError), process.stdin:
                root_archive.write(chunks, additions, process.stdin, on_progress)
            if process.wait():
                log.seek(0)
                raise programs.failure("mksquashfs", process.returncode, log.read(), suspect)
        finally:
            process.kill()
            process.wait()


def _for_enroot(image: Image) -> Iterator[Addition]:
    """enroot reads no image config. It takes the environment, the volumes and the command from these files."""
    yield root_archive.file("/etc/environment", "".join(_environment(image)))
    paths = (_unexpanded(re.sub(r"[ \t\n\\]", lambda found: f"\\{ord(found[0]):03o}", each)) for each in image.volumes)
    mounts = (f"${{ENROOT_ROOTFS}}{path} {path} none x-create=dir,bind,rw,nosuid,nodev\n" for path in paths)
    yield root_archive.file("/etc/fstab", "".join(mounts))
    yield root_archive.file("/etc/rc", _start_script(image))
    yield root_archive.file("/etc/rc.local", "# /etc/rc reads this file before it starts the command.\n")
    yield root_archive.folder(image.workdir)


def _environment(image: Image) -> Iterator[str]:
    for name, value in image.env.items():
        # enroot takes a pair of quotes off a value before it runs its hooks, and another after.
        quotes = '""' if re.fullmatch(r"""['"].*['"]\s*""", value) else ""
        if "\n" not in value:
            yield f"{name}={quotes}{_unexpanded(value)}{quotes}\n"


def _unexpanded(text: str) -> str:
    """enroot replaces each ${NAME} once, and has no escape. A variable that is never set keeps the $ from its {."""
    return re.sub(r"\$(?=\{[A-Za-z_]\w*\})", "$${IMGTOOL_NEVER_SET}", text)


def _start_script(image: Image) -> str:
    lines = [f"# {' '.join(f'{name} {value}'.splitlines())}" for name, value in image.labels.items()]
    # /etc/environment has one line for each variable, so a value of several lines is set here.
    lines += [f"export {shlex.quote(f'{name}={value}')}" for name, value in image.env.items() if "\n" in value]
    command = image.cmd if image.cmd or image.entrypoint else ["/bin/sh"]
    lines += [
        f"cd {shlex.quote(image.workdir or '/')} && unset OLDPWD || exit 1",
        "[ ! -s /etc/rc.local ] || . /etc/rc.local",
        f"[ $# -gt 0 ] || set -- {shlex.join(command)}",
        f'exec {shlex.join(image.entrypoint)} "$@"',
    ]
    return "".join(f"{line}\n" for line in lines)
