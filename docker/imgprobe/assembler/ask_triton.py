"""Questions that only the installed Triton can answer. This runs in the venv's own Python."""

from __future__ import annotations

import inspect
import json
import os
import re
import sys

from imgprobe import child
from imgprobe.versions import Version


def resolved_path(capability: int) -> str:
    """The assembler that Triton will really run for the capability."""
    from triton.backends.nvidia import compiler

    if not hasattr(compiler, "get_ptxas"):  # before 3.3
        return str(compiler._path_to_binary("ptxas")[0])
    # 3.4 and 3.5 have one assembler and take no argument. 3.3 returns a tuple.
    tool = compiler.get_ptxas(capability) if inspect.signature(compiler.get_ptxas).parameters else compiler.get_ptxas()
    return str(tool[0] if isinstance(tool, tuple) else tool.path)


def accepts(assembler: Version) -> bool:
    from triton.backends.nvidia import compiler

    try:
        compiler.ptx_get_version(f"{assembler[0]}.{assembler[1]}")
    except RuntimeError:
        return False
    return True


def slot(capability: int) -> str:
    """The name of the bundled entry that serves the capability. No variable may be pinning an assembler."""
    try:
        return os.path.basename(resolved_path(capability))
    except RuntimeError as error:
        if missing := re.fullmatch(r"Cannot find (ptxas\S*)", str(error)):
            return missing[1]
        raise


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    child.answer(
        {
            "slots": [slot(capability) for capability in request["capabilities"]],
            "accepted": [version for version in request["assemblers"] if accepts(version)],
        }
    )
