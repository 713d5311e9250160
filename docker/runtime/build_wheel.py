"""Builds one package into /wheel with this Python and its packages, so that it compiles against the locked torch.

In a build context this file is a zip application that also contains pyproject_hooks: see imgtool.render.build_frontend.
"""

import argparse
import contextlib
import fcntl
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pyproject_hooks import BackendUnavailable, BuildBackendHookCaller, HookMissing

WHEEL = Path("/wheel")
# Every build on the builder shares this folder.
CCACHE = "/var/cache/ccache"
GB_PER_NVCC_THREAD = 5
# The lock decides these, whatever a package asks for.
LOCKED = re.compile(r"(torch|triton|nvidia-.*|cuda-toolkit)$")
COMPILED = re.compile(r"\.(c|cc|cpp|cxx|cu|pyx|rs|f90)$|^(CMakeLists\.txt|meson\.build|Cargo\.toml)$")
LEGACY_BACKEND = "setuptools.build_meta:__legacy__"


def jobs(cores: int, memory: int, threads: int) -> int:
    return max(1, min(cores, memory // (GB_PER_NVCC_THREAD * 10**9 * threads)))


def memory_limit() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.is_file() and path.read_text().strip().isdigit():
            limits.append(int(path.read_text()))
    return min(limits)


def set_environment(threads: int) -> None:
    """Set the environment variables that depend on the machine, which must stay out of the stage's cache key."""
    count = os.environ.get("MAX_JOBS") or str(jobs(len(os.sched_getaffinity(0)), memory_limit(), threads))
    print(f"Compiling with {count} job(s) of {threads} thread(s).", flush=True)
    defaults = {
        "MAX_JOBS": count,
        "CMAKE_BUILD_PARALLEL_LEVEL": count,
        "NVCC_THREADS": str(threads),
        "NVTE_BUILD_THREADS_PER_JOB": str(threads),
        "CCACHE_DIR": CCACHE,
        "CCACHE_STATSLOG": "/tmp/ccache-statistics",
        "CCACHE_COMPILERCHECK": "content",
        "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
        "PYTORCH_NVCC": "ccache /usr/local/cuda/bin/nvcc",
    }
    if Path("/usr/local/cuda/bin/nvcc").exists():
        # Many extensions look for a GPU, find none in a build, and quietly compile for the CPU alone.
        defaults["FORCE_CUDA"] = "1"
    nvidia = Path(sysconfig.get_path("purelib"), "nvidia")
    if (nvidia / "cudnn").is_dir():
        defaults.update(CUDNN_HOME=str(nvidia / "cudnn"), CUDNN_PATH=str(nvidia / "cudnn"))
    os.environ.update({**defaults, **os.environ})

    own = [nvidia / name for name in ("cudnn", "nccl", "nvshmem")]
    prepend("PATH", [Path(sys.prefix, "bin"), Path("/usr/lib/ccache"), Path("/usr/local/cuda/bin")])
    prepend("CPATH", [folder / "include" for folder in own])
    prepend("LIBRARY_PATH", [folder / "lib" for folder in own])
    # CUDA 13 moved libcu++ here. nvcc knows that, and a host compiler does not.
    prepend("CPLUS_INCLUDE_PATH", [Path("/usr/local/cuda/include/cccl")])


def prepend(variable: str, folders: list[Path]) -> None:
    parts = [*(str(folder) for folder in folders if folder.is_dir()), os.environ.get(variable, "")]
    if any(parts):
        os.environ[variable] = ":".join(filter(None, parts))


def read_pyproject() -> dict[str, Any]:
    if not Path("pyproject.toml").is_file():
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        install(["tomli"])
        import tomli as tomllib
    return dict(tomllib.loads(Path("pyproject.toml").read_text("utf-8-sig")))


def install(requirements: list[str]) -> None:
    installed = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    locked = {name: version for name, version in installed.items() if LOCKED.match(name)}
    wanted = [each for each in requirements if re.split(r"[^\w.-]", each)[0].lower().replace("_", "-") not in locked]
    if wanted:
        Path("/tmp/locked.txt").write_text("".join(f"{name}=={version}\n" for name, version in locked.items()))
        options = ["--no-config", "--no-progress", "--link-mode=copy", "--constraints=/tmp/locked.txt"]
        subprocess.run(["uv", "pip", "install", *options, "--python", sys.executable, "--", *wanted], check=True)


def is_bare_checkout() -> bool:
    """Return whether the source is neither an sdist, which lists its files, nor in a git repository."""
    here = Path.cwd()
    return not (here / "PKG-INFO").exists() and not any((each / ".git").exists() for each in (here, *here.parents))


def track_with_git(root: str) -> None:
    """setuptools-scm packs the data files that git tracks, and these sources came without their repository."""
    git = ["git", "-c", "user.name=imgtool", "-c", "user.email=imgtool@localhost"]
    for arguments in (["init", "--initial-branch=main", "--", root], ["add", "."], ["commit", "--message=Sources"]):
        subprocess.run([*git, *arguments], stdout=subprocess.DEVNULL, check=True)


def files() -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}


def keep_products(before: dict[Path, int]) -> None:
    """An editable build leaves its libraries and generated modules among the sources, where they are imported from."""
    for path, changed in files().items():
        scratch = path.parts[0] in ("build", "target") or re.search(r"__pycache__|\.egg-info", str(path))
        if before.get(path) != changed and not scratch:
            kept = WHEEL / "tree" / path.absolute().relative_to("/")
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, kept)


@contextlib.contextmanager
def own_turn(sources: Iterable[Path]) -> Iterator[None]:
    """Compiles take turns, so that each may use all of the builder's memory. Pure Python waits for none."""
    with open(os.path.join(CCACHE, "imgtool-turn"), "w") as lock:
        if any(COMPILED.search(path.name) for path in sources):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("It is waiting for another compile, since each may need all the memory.", flush=True)
                fcntl.flock(lock, fcntl.LOCK_EX)
                print("The other compile has ended.", flush=True)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--editable", action="store_true")
    parser.add_argument("--requires", action="append", default=[])
    parser.add_argument("--settings", type=json.loads)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    os.chdir(args.folder)
    set_environment(args.threads)
    pyproject = read_pyproject()
    if "SETUPTOOLS_SCM_PRETEND_VERSION" in os.environ and not args.editable and is_bare_checkout():
        track_with_git(pyproject.get("tool", {}).get("setuptools_scm", {}).get("root", "."))
    before, system = files(), pyproject.get("build-system", {"requires": ["setuptools", "wheel"]})
    backend = BuildBackendHookCaller(".", system.get("build-backend", LEGACY_BACKEND), system.get("backend-path"))
    if args.editable:
        get_requires, build = backend.get_requires_for_build_editable, backend.build_editable
    else:
        get_requires, build = backend.get_requires_for_build_wheel, backend.build_wheel
    install([*system.get("requires", ()), *args.requires])
    install(list(get_requires(args.settings)))
    WHEEL.mkdir()
    with own_turn(before):
        build(str(WHEEL), args.settings)
    if os.path.exists(os.environ["CCACHE_STATSLOG"]):
        subprocess.run(["ccache", "--show-log-stats"])
    # The audit is strict with what was built here, and notices a CUDA package that came out with no device code.
    (WHEEL / "imgtool.json").write_text(json.dumps({"cuda_sources": any(path.suffix == ".cu" for path in before)}))
    if args.editable:
        keep_products(before)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except BackendUnavailable as error:
        print(error.traceback, file=sys.stderr)
        sys.exit(
            f"The build backend {error.backend_name} cannot be imported. "
            "Add its package to `requires` under [build-system] in the package's pyproject.toml."
        )
    except HookMissing as error:
        sys.exit(
            f"The package's build backend has no {error.hook_name}, so it cannot be installed as editable. "
            "Use a newer backend, or set editable = false in [tool.uv.sources]."
        )
