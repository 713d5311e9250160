"""Puts a process tree on a simulated GPU, through environment variables alone."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from imgprobe.errors import BadInput, MachineLacks
from imgprobe.gpus import Gpu
from imgprobe.simulation import activity, hardware, library
from imgprobe.system.devices import SIMULATION_VARIABLE
from imgprobe.system.toolkit import DEFAULT_HOME

SEARCH_PATHS = ("LD_PRELOAD", "LD_LIBRARY_PATH", "LIBRARY_PATH", "PYTHONPATH")
_STARTUP = Path(__file__).with_name("startup")
# Autotuners see made-up times, and extensions are built for the simulated GPU. Nothing of either may be kept.
_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "QUACK_CACHE_DIR",
)
_NVCC_FLAGS = "NVCC_PREPEND_FLAGS"
_REMOTE_CACHES = ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE", "BUNDLED_AUTOTUNE")


@dataclass(frozen=True)
class Simulation:
    gpu: Gpu
    count: int
    folder: Path
    environment: dict[str, str]
    """The variables to add to the command's environment."""

    @classmethod
    def of_this_process(cls, gpu: Gpu, count: int) -> Simulation:
        return cls(gpu, count, Path(os.environ[SIMULATION_VARIABLE]), {})

    def position(self) -> int:
        """Mark this moment, for `summary`."""
        return (self.folder / "events").stat().st_size

    def summary(self, since: int = 0, running: int | None = None) -> activity.Summary:
        """Read what has happened so far. Call this before the `with` block ends.

        `running` is the id of a process that was already running at the position `since`.
        """
        return activity.read(self.folder / "events", self.gpu, self.count, since, running)


@contextmanager
def simulate(
    gpu: Gpu, count: int, scratch: Path, *, inherited: Mapping[str, str] = os.environ, cache: Path | None = None
) -> Iterator[Simulation]:
    """Prepare `count` simulated GPUs in a new folder under `scratch`, which is deleted afterwards.

    `inherited` is the environment that the command would otherwise have, whose search paths are extended.
    The compiled library is kept in `cache`. The default is the user's cache folder, or else `scratch`.
    """
    if not 1 <= count <= hardware.MAX_DEVICES:
        raise BadInput(f"{count} GPUs cannot be simulated.", f"Ask for 1 to {hardware.MAX_DEVICES}.")
    scratch = scratch.absolute()
    scratch.mkdir(parents=True, exist_ok=True)
    usable = [folder for folder in (cache or _user_cache(inherited), scratch) if _can_preload_from(folder)]
    if not usable:
        raise MachineLacks(
            f"The simulator's library cannot be loaded from {scratch}.",
            "Set TMPDIR to a writable folder that is not mounted noexec and has no space or colon in its path.",
        )
    preloaded = library.build(usable[0], inherited)
    with tempfile.TemporaryDirectory(prefix="simulation-", dir=scratch, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "events").touch()
        (folder / "messages").mkdir()
        (folder / "devices").write_bytes(b"".join(hardware.describe(gpu, index) for index in range(count)))
        (folder / "properties").write_text(json.dumps({field.name: field.attribute for field in hardware.FIELDS}))
        environment = {
            SIMULATION_VARIABLE: str(folder),
            "CUDA_VISIBLE_DEVICES": ",".join(str(index) for index in range(count)),
            "TRITON_LIBCUDA_PATH": str(preloaded.parent),
        }
        for variable in _CACHES:
            (folder / variable.lower()).mkdir()
            environment[variable] = str(folder / variable.lower())
        for kind in _REMOTE_CACHES:
            environment[f"TORCHINDUCTOR_{kind}_REMOTE_CACHE"] = "0"
        for_linking = library.folder_for_linking(preloaded, inherited) or folder
        added = {"LD_PRELOAD": preloaded, "PYTHONPATH": _STARTUP, "LIBRARY_PATH": for_linking}
        for variable in SEARCH_PATHS:
            first = added.get(variable, preloaded.parent)
            environment[variable] = os.pathsep.join(filter(None, (str(first), inherited.get(variable))))
        if flags := _flags_for_shared_runtime(folder, inherited):
            environment[_NVCC_FLAGS] = f"{flags} {inherited.get(_NVCC_FLAGS, '')}".rstrip()
        yield Simulation(gpu, count, folder, environment)


def _flags_for_shared_runtime(folder: Path, inherited: Mapping[str, str]) -> str:
    """Make nvcc link its toolkit's shared runtime where it would link the static one. The result still runs on a GPU.

    `-cudart shared` would clash with a program's own choice, and needs a libcudart.so, which NVIDIA's wheels lack.
    """
    homes = [Path(home) for home in (inherited.get("CUDA_HOME"), inherited.get("CUDA_PATH")) if home]
    if nvcc := shutil.which("nvcc", path=inherited.get("PATH")):
        homes.append(Path(nvcc).resolve().parent.parent)
    if python := shutil.which("python", path=inherited.get("PATH")):
        homes += Path(python).parent.parent.glob("lib/python*/site-packages/nvidia/cu[0-9]*")
    toolkits = [home for home in (*homes, Path(DEFAULT_HOME)) if os.path.exists(home / "bin/nvcc")]
    runtimes = [found.absolute() for home in toolkits for found in home.glob("lib*/libcudart.so.[0-9][0-9]")]
    # With two major versions, either compiler may be the one that runs. nvcc splits its flags at spaces and commas.
    if len({found.name for found in runtimes}) != 1 or {" ", ","} & set(f"{folder}{runtimes[0]}"):
        return ""
    (folder / "nvcc").mkdir()
    (folder / "nvcc/libcudart_static.so").symlink_to(runtimes[0])
    return f"-L{folder}/nvcc -Xlinker=-rpath={runtimes[0].parent}"


def _user_cache(environment: Mapping[str, str]) -> Path:
    default = Path(environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "imgtool")
    return Path(environment.get("IMGTOOL_CACHE_DIR") or default, "simulator")


def _can_preload_from(folder: Path) -> bool:
    """LD_PRELOAD splits at spaces and colons, and the loader only warns of a library that it cannot load."""
    if not folder.is_absolute() or {" ", ":"} & set(str(folder)):
        return False
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC
