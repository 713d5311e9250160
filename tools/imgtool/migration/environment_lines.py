"""Places a Dockerfile's environment variables."""

import re

from imgprobe import arch, masking
from imgprobe.errors import BadInput
from imgtool.migration.dockerfile import INHERITED, WITHHELD, Line
from imgtool.migration.draft import Draft

_INDEXES = re.compile(r"(UV|PIP)_(DEFAULT_|EXTRA_)?(INDEX|FIND_LINKS|TORCH_BACKEND).*")
# imgtool sets these itself, or they tune an installation that it does in its own way.
_NOT_NEEDED = re.compile(
    r"UV_.*|PIP_.*|DEBIAN_FRONTEND|VIRTUAL_ENV|TRITON_PTXAS.*|(NVTE|FLASH_ATTN)_CUDA_ARCHS|FLASHINFER_CUDA_ARCH_LIST"
    r"|CUDAARCHS|PYTHON_VERSION|CCACHE_.*"
)
_FOR_COMPILES = re.compile(
    r"MAX_JOBS|NVTE_(BUILD.*|FRAMEWORK|WITH.*)|NVCC_.*|CMAKE_.*[^N]|.*FLAGS|.*INCLUDE_PATH|CPATH|CC|CXX|FORCE_CUDA"
    r"|(CUDNN|NCCL|MPI|NVSHMEM|UCX|RDMA_CORE)_(HOME|PATH|DIR|ROOT)|DS_BUILD.*|.*_FORCE_BUILD|FLASH_.*"
)
_ON_PATH = re.compile(r"(/usr(/local)?)?/s?bin|/usr/local/cuda/bin|/root/\.(local|cargo)/bin|.*(venv|conda).*/bin")


def is_for_compiles(name: str) -> bool:
    return bool(_FOR_COMPILES.fullmatch(name))


def place(draft: Draft, line: Line, name: str, value: str | None, key: str) -> None:
    """Put a variable into the table `key`, which is `env` or `build-env`, or wherever else it belongs."""
    shown = f"ENV {name}" if line.instruction.name == "ENV" else name
    if _INDEXES.fullmatch(name):
        draft.leave(line, "Name the index in pyproject.toml or in the requirements file.", shown)
    elif (
        _NOT_NEEDED.fullmatch(name)
        or (name, value) == ("CUDA_HOME", "/usr/local/cuda")
        or (name.lower() in ("http_proxy", "https_proxy") and not value)
    ):
        return
    elif value and (WITHHELD in value or masking.is_secret(name, value)):
        draft.leave(line, "Pass it when the container starts, or to the build with `secrets`.", shown)
    elif value is None:
        draft.leave(line, f"Write its value out in `[{key}]`, which expands no variable.", shown)
    elif name == "TORCH_CUDA_ARCH_LIST":
        _place_targets(draft, line, value)
    elif INHERITED in value or name == "PATH":
        _place_search_path(draft, line, name, value)
    else:
        draft.put(line, (key, name), value)


def _place_targets(draft: Draft, line: Line, value: str) -> None:
    known = []
    for word in re.split(r"[;,\s]+", value.strip()):
        try:
            known.append(str(arch.parse(word)))
        except BadInput:
            draft.leave(line, f"`arch` does not take {word}, so it is left out.", "TORCH_CUDA_ARCH_LIST")
    if known:
        draft.put(line, ("arch",), known)


def _place_search_path(draft: Draft, line: Line, name: str, value: str) -> None:
    venv = line.variables.get("UV_PROJECT_ENVIRONMENT") or line.variables.get("VIRTUAL_ENV")
    before, _, after = value.partition(INHERITED)
    shown = f"{line.instruction.name} {name}"
    if before[-1:] not in ("", ":") or after[:1] not in ("", ":"):
        draft.leave(line, "Write its whole value out in `[env]`, which expands no variable.", shown)
        return

    def folders(text: str) -> list[str]:
        named = [each for each in dict.fromkeys(text.split(":")) if each and each != INHERITED]
        return [each for each in named if name != "PATH" or not (_ON_PATH.fullmatch(each) or each == f"{venv}/bin")]

    if folders(before):
        draft.put(line, ("env-prepend", name), folders(before))
    earlier = folders(line.variables.get(name, ""))
    if appended := [each for each in folders(after) if each not in earlier]:
        draft.leave(line, f"`[env-prepend]` can add {':'.join(appended)}, at the front and not at the end.", shown)
