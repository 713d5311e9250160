"""Writes an image as the squashfs file that enroot and pyxis run, with the files that their runtime needs added."""

import contextlib
import io
import os
import posixpath
import re
import shlex
import signal
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from imgprobe import manifest
from imgprobe.errors import BadInput, MachineLacks
from imgtool import process
from imgtool.console import note
from imgtool.engine.daemon import Image
from imgtool.publish.sources import Member, Source

COPIES = 1
# Like enroot, this leaves large files uncompressed, so that they load fast. Every kernel can read gzip.
_OPTIONS = "-comp gzip -Xcompression-level 1 -noD"
_OPTIONS_VARIABLE = "ENROOT_SQUASH_OPTIONS"

Addition = tuple[tarfile.TarInfo, bytes]

_SECONDS_BETWEEN_NOTES = 15
_BUFFER = 2**16
_MOST_LINKS = 40
_SQUASHFS_TOOLS = "squashfs-tools 4.5 or later, with `apt install squashfs-tools` or from conda-forge"
_SOURCES = {
    "mksquashfs": _SQUASHFS_TOOLS,
    "unsquashfs": _SQUASHFS_TOOLS,
    "apptainer": "Apptainer, with `conda install -c conda-forge apptainer` or from apptainer.org",
}


def require_programs() -> None:
    version = program_version("mksquashfs", "-version")
    program_version("unsquashfs", "-version")
    if any(f"version 4.{minor}" in version for minor in ("0 ", "1 ", "2", "3", "4")):
        raise MachineLacks(f"{version} cannot read a tar stream.", _how_to_get("mksquashfs"))


def source_record(path: Path) -> str | None:
    done = attempt_program("unsquashfs", "-cat", path, manifest.SOURCE_PATH)
    return None if done.returncode else done.stdout


def write(source: Source, record: str, path: Path) -> None:
    chosen = os.environ.get(_OPTIONS_VARIABLE)
    # enroot splits this variable at spaces, and reads no quotes in it.
    options = (chosen or _OPTIONS).split()
    additions = [*_for_enroot(source.image), added_file(manifest.SOURCE_PATH, record)]
    pack(source, additions, options, path, _OPTIONS_VARIABLE if chosen else "")


def pack(source: Source, additions: Iterable[Addition], options: list[str], path: Path, suspect: str = "") -> None:
    """The files go to mksquashfs as a stream, so no root is needed to keep their owners."""
    root = ["-root-mode", "755", "-root-uid", "0", "-root-gid", "0"]
    command = ["mksquashfs", "-", str(path), "-tar", "-quiet", "-no-progress", *root, *options]
    with tempfile.TemporaryFile("w+", errors="replace") as log, source.members(path.parent) as members:
        packer = process.start(*command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        assert packer.stdin
        try:
            # If mksquashfs stops reading, its own message says why.
            with contextlib.suppress(BrokenPipeError), packer.stdin:
                write_archive(members, additions, packer.stdin)
            if packer.wait():
                log.seek(0)
                raise _failure("mksquashfs", packer.returncode, log.read(), suspect)
        finally:
            packer.kill()
            packer.wait()


def _for_enroot(image: Image) -> Iterator[Addition]:
    """enroot reads no image config. It takes the environment, the volumes and the command from these files."""
    yield added_file("/etc/environment", "".join(_environment(image)))
    paths = (_unexpanded(re.sub(r"[ \t\n\\]", lambda found: f"\\{ord(found[0]):03o}", each)) for each in image.volumes)
    mounts = (f"${{ENROOT_ROOTFS}}{path} {path} none x-create=dir,bind,rw,nosuid,nodev\n" for path in paths)
    yield added_file("/etc/fstab", "".join(mounts))
    yield added_file("/etc/rc", _start_script(image))
    yield added_file("/etc/rc.local", "# /etc/rc reads this file before it starts the command.\n")
    yield added_folder(image.workdir)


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


def added_file(name: str, content: str, mode: int = 0o644) -> Addition:
    member, data = tarfile.TarInfo(name.lstrip("/")), content.encode()
    member.size, member.mode = len(data), mode
    return member, data


def added_folder(name: str) -> Addition:
    member = tarfile.TarInfo(name.lstrip("/"))
    member.type, member.mode = tarfile.DIRTYPE, 0o755
    return member, b""


def copy_of(path: Path, name: str) -> Addition:
    if path.is_symlink():
        member = tarfile.TarInfo(name)
        member.type, member.linkname, member.mode = tarfile.SYMTYPE, str(path.readlink()), 0o777
        return member, b""
    return (
        added_folder(name) if path.is_dir() else added_file(name, path.read_text("utf-8"), path.stat().st_mode & 0o755)
    )


def write_archive(members: Iterable[Member], additions: Iterable[Addition], output: IO[bytes]) -> None:
    """An added file replaces the image's. An added folder or link is made only if the image has nothing there."""
    added = {member.name: (member, content) for member, content in additions if member.name}
    seen: dict[str, tarfile.TarInfo] = {}
    written, last_note = 0, time.monotonic()
    with tarfile.open(fileobj=output, mode="w|", bufsize=_BUFFER) as target:
        for member, file in members:
            name = member.name
            is_replaced = name in added and added[name][0].isfile() and not member.isdir()
            # Docker puts these into each container. They are no part of the image.
            if is_replaced or name == ".dockerenv" or name.startswith("dev/"):
                continue
            seen[name] = member
            target.addfile(member, file)
            written += member.size
            if time.monotonic() - last_note > _SECONDS_BETWEEN_NOTES:
                note(f"  {written / 10**9:.1f} GB exported")
                last_note = time.monotonic()
        for member, content in _missing(added.values(), seen):
            target.addfile(member, io.BytesIO(content))


def _missing(additions: Iterable[Addition], seen: dict[str, tarfile.TarInfo]) -> Iterator[Addition]:
    """Yield what the image lacks, after the folders above it. mksquashfs takes no path that leads through a link."""
    for member, content in sorted(additions, key=lambda each: each[0].name):
        parent, name = posixpath.split(member.name)
        path = _real(member.name, seen) if member.isdir() else posixpath.join(_real(parent, seen), name)
        above = [str(each) for each in reversed(PurePosixPath(path).parents[:-1])]
        obstacles = [each for each in above if each in seen and not seen[each].isdir()] + [path] * (path in seen)
        if obstacles and member.isfile():
            raise BadInput(
                f"The exported file needs its own /{member.name}, and the image's /{obstacles[0]} is in the way.",
                f"Build the image with another name for /{obstacles[0]}.",
            )
        if path and not obstacles:
            for each, data in [
                *(added_folder(x) for x in above if x not in seen),
                (member.replace(name=path), content),
            ]:
                seen[each.name] = each
                yield each, data


def _real(path: str, seen: Mapping[str, tarfile.TarInfo]) -> str:
    """Follow the image's links, as a process inside it would."""
    real, pending, links = "", path.split("/"), 0
    while pending:
        step = posixpath.normpath(posixpath.join("/", real, pending.pop(0))).lstrip("/")
        if step in seen and seen[step].issym() and (links := links + 1) <= _MOST_LINKS:
            pending[:0] = seen[step].linkname.split("/")
            real = "" if seen[step].linkname.startswith("/") else real
        else:
            real = step
    return real


def program_version(name: str, option: str) -> str:
    """Return the first line that the program prints for this option. Raise if it is missing or cannot start."""
    done = attempt_program(name, option)
    # Some releases of unsquashfs exit with 1 after printing their version.
    if done.returncode and "version" not in done.stdout:
        raise MachineLacks(f"`{name}` cannot start: {_last_words(done.stderr)}", _how_to_get(name))
    return done.stdout.partition("\n")[0]


def _how_to_get(name: str) -> str:
    return f"Install {_SOURCES[name]}. conda-forge's needs no root."


def attempt_program(name: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return process.run(name, *arguments, remedy=_how_to_get(name))


def run_program(name: str, *arguments: str | Path) -> str:
    done = attempt_program(name, *arguments)
    if done.returncode:
        raise _failure(name, done.returncode, done.stderr)
    return done.stdout


def _failure(name: str, status: int, output: str, suspect: str | None = None) -> MachineLacks:
    """`suspect` is a setting of the user's that the program was given."""
    if re.search(r"no space left|quota exceeded|file too large", output, re.IGNORECASE):
        step = "Free disk space there, or write the file to another disk."
    elif status == -signal.SIGKILL:
        step = "It was killed, probably for lack of memory. Export on a machine with more."
    elif suspect:
        step = f"Check {suspect}, or unset it."
    else:
        step = f"--verbose shows its command. If the program is at fault: {_how_to_get(name)}"
    return MachineLacks(f"{name} failed: {_last_words(output)}", step)


def _last_words(output: str) -> str:
    return " ".join(output.strip().splitlines()[-3:]) or "It printed nothing."
