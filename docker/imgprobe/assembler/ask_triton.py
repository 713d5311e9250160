"""Questions that only the installed Triton can answer. This runs in the venv's own Python."""

from __future__ import annotations

import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from imgprobe.gpus import Gpu
from imgprobe.system import child
from imgprobe.versions import Version


def _compiler(module: str) -> ModuleType:
    return importlib.import_module(f"{module}.backends.nvidia.compiler")


def resolved_path(capability: int, module: str = "triton") -> str:
    """The assembler that Triton will really run for the capability."""
    compiler = _compiler(module)
    if not hasattr(compiler, "get_ptxas"):  # before 3.3
        return str(compiler._path_to_binary("ptxas")[0])
    # 3.4 and 3.5 have one assembler and take no argument. 3.3 returns a tuple.
    tool = compiler.get_ptxas(capability) if inspect.signature(compiler.get_ptxas).parameters else compiler.get_ptxas()
    return str(tool[0] if isinstance(tool, tuple) else tool.path)


def accepts(assembler: Version, module: str = "triton") -> bool:
    compiler = _compiler(module)
    try:
        compiler.ptx_get_version(f"{assembler[0]}.{assembler[1]}")
    except RuntimeError:
        return False
    return True


def slot(capability: int, module: str = "triton") -> str:
    """The name of the bundled entry that serves the capability. No variable may be pinning an assembler."""
    try:
        return os.path.basename(resolved_path(capability, module))
    except RuntimeError as error:
        if missing := re.fullmatch(r"Cannot find (ptxas\S*)", str(error)):
            return missing[1]
        raise


def ask(python: str, module: str, gpus: Sequence[Gpu], assemblers: Sequence[Version]) -> tuple[list[str], set[Version]]:
    """Asks in a new process which entry that Triton uses for each GPU, and which of the versions it accepts."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_PTXAS")}
    request = {"module": module, "capabilities": [gpu.capability for gpu in gpus], "assemblers": assemblers}
    said = child.ask(python, __name__, request, env)
    return said["slots"], {tuple(version) for version in said["accepted"]}


def ask_paths(python: str, module: str, gpus: Sequence[Gpu]) -> list[str]:
    """Asks in a new process which ptxas that Triton runs for each GPU, with the environment variables as they are."""
    request = {"module": module, "capabilities": [gpu.capability for gpu in gpus], "paths": True}
    return list(child.ask(python, __name__, request))


def _answer(request: dict[str, Any]) -> object:
    module = request["module"]
    if "paths" in request:
        return [resolved_path(capability, module) for capability in request["capabilities"]]
    return {
        "slots": [slot(capability, module) for capability in request["capabilities"]],
        "accepted": [version for version in request["assemblers"] if accepts(version, module)],
    }


if __name__ == "__main__":
    child.answer(_answer(json.loads(sys.argv[1])))
