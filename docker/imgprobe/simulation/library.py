"""Compiles the simulator's library with this machine's C compiler, once for each version of the sources."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
import threading
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from imgprobe.errors import MachineLacks
from imgprobe.simulation import entry_points

NAME = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")
# A link sees only what the driver's own libraries have. With the whole simulator, -lcuda would stand in for -lcudart.
_FOR_LINKING = "link"
_EXPORTS = {"libcuda.so": r"cu[A-Z]", "libnvidia-ml.so": r"nvml"}
# The tests add -Werror. A warning that only a later compiler gives must not stop a user.
FLAGS = ("-std=gnu11", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fwrapv")
_ONE_BUILD_AT_A_TIME = threading.Lock()


class NoCompiler(MachineLacks):
    """There is no C compiler that can build the simulator."""


def build(cache: Path, environment: Mapping[str, str]) -> Path:
    """Return the library's path in `cache`, compiling it first if it is not there."""
    with _ONE_BUILD_AT_A_TIME:
        return _build(cache, environment)


def _build(cache: Path, environment: Mapping[str, str]) -> Path:
    generated = entry_points.generate()
    digest = hashlib.sha256(repr((generated, FLAGS, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(entry_points.NATIVE.glob("*.[ch]")):
        digest.update(source.read_bytes())
    folder = cache / digest.hexdigest()[:16]
    if (folder / NAME).exists():
        return folder / NAME
    compiler = _find_compiler(environment)
    with tempfile.TemporaryDirectory(dir=cache) as name:
        work = Path(name)
        (work / "generated.c").write_text(generated.source)
        (work / "aliases.ld").write_text(generated.linker_script)
        (work / "lib").mkdir()
        # The generated functions are many and trivial. The others need -O2, for the jump at the end of dlsym.
        _compile([compiler, *FLAGS, f"-I{entry_points.NATIVE}", "-c", "generated.c"], work)
        inputs = [*map(str, sorted(entry_points.NATIVE.glob("*.c"))), "generated.o", "aliases.ld"]
        linking = ["-shared", f"-Wl,-Bsymbolic,-soname,{NAME}", "-pthread", "-ldl"]
        _compile([compiler, *FLAGS, "-O2", *inputs, *linking, "-o", f"lib/{NAME}"], work)
        for other in _OTHER_NAMES:
            (work / "lib" / other).symlink_to(NAME)
        _build_for_linking(compiler, generated.names, work)
        try:
            (work / "lib").rename(folder)
        except OSError:
            # Another process may have finished the same build first.
            if not (folder / NAME).exists():
                raise
    return folder / NAME


def _build_for_linking(compiler: str, names: Sequence[str], work: Path) -> None:
    folder = work / "lib" / _FOR_LINKING
    folder.mkdir()
    (work / "stub.c").write_text("void stub(void) {}\n")
    for library, pattern in _EXPORTS.items():
        (work / "stub.ld").write_text("".join(f"{name} = stub;\n" for name in names if re.match(pattern, name)))
        output = [f"-Wl,-soname,{library}.1", "-o", str(folder / library)]
        _compile([compiler, "-shared", "-fPIC", "stub.c", "stub.ld", *output], work)
        (folder / f"{library}.1").symlink_to(library)


def pack(library: Path) -> dict[str, str]:
    """Return a build's files as text, by their paths in the cache. Links begin with an arrow."""
    files = (each for each in library.parent.rglob("*") if not each.is_dir())
    return {
        str(each.relative_to(library.parent.parent)): (
            f"->{os.readlink(each)}" if each.is_symlink() else zlib.compress(each.read_bytes()).hex()
        )
        for each in files
    }


def unpack(packed: Mapping[str, str], cache: Path) -> None:
    for name, text in packed.items():
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        if text.startswith("->"):
            (cache / name).symlink_to(text[2:])
        else:
            (cache / name).write_bytes(zlib.decompress(bytes.fromhex(text)))


def folder_for_linking(library: Path, environment: Mapping[str, str]) -> Path | None:
    """Stand in for the system's library folder, where the driver and NVIDIA's container toolkit put libcuda.so.

    A compiler with a sysroot of its own, such as conda's, does not look there, and so is given nothing.
    """
    names = (environment.get("CC", "gcc"), environment.get("CXX", "c++"))
    compilers = [found for name in names if (found := shutil.which(name, path=environment.get("PATH")))]
    if compilers and all(map(_has_own_sysroot, compilers)):
        return None
    return library.parent / _FOR_LINKING


@functools.cache
def _has_own_sysroot(compiler: str) -> bool:
    result = subprocess.run([compiler, "-print-sysroot"], capture_output=True)
    return result.returncode == 0 and bool(result.stdout.strip().strip(b"/"))


def _find_compiler(environment: Mapping[str, str]) -> str:
    for name in (environment.get("CC"), "gcc", "cc", "clang"):
        if name and (found := shutil.which(name, path=environment.get("PATH"))):
            return str(Path(found).absolute())
    raise NoCompiler(
        "There is no C compiler, and simulating a GPU needs one.",
        "Install gcc and the C library's headers (gcc and libc6-dev on Debian and Ubuntu), or name a compiler in CC.",
    )


def _compile(command: list[str], folder: Path) -> None:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise NoCompiler(
            f"{command[0]} cannot compile the GPU simulator: {errors[0] if errors else result.stderr.strip()}",
            "Install glibc's headers (libc6-dev on Debian and Ubuntu), or name another compiler in CC.",
        )
