"""Times what is compiled at run time. native/compiles.c times NVRTC."""

from __future__ import annotations

import functools
import subprocess
import time
from collections.abc import Callable
from typing import Any

from . import native


def _timed(compiler: str, function: Callable[..., Any], name_of: Callable[[Any], str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        began, succeeded = time.monotonic(), False
        try:
            result = function(*args, **kwargs)
            succeeded = True
            return result
        finally:
            name = name_of(next(iter((*args, *kwargs.values())), ""))
            native.record("compile", compiler, name, f"{time.monotonic() - began:.3f}", str(int(succeeded)))

    return timed


def watch_triton(module: Any) -> None:
    module.compile = _timed("Triton", module.compile, lambda source: str(getattr(source, "name", source)))


def watch_extensions(module: Any) -> None:
    build = module._run_ninja_build

    def build_and_record_complaint(build_directory: str, *args: Any, **kwargs: Any) -> None:
        try:
            build(build_directory, *args, **kwargs)
        except RuntimeError:
            # In verbose mode the exception lacks the compiler's output. Only the failed steps are run again.
            again = subprocess.run(["ninja"], cwd=build_directory, capture_output=True, text=True, errors="replace")
            native.record("compiler-output", again.stdout[:100_000])
            raise

    module._run_ninja_build = build_and_record_complaint
    for name in ("load", "load_inline"):
        setattr(module, name, _timed("torch extensions", getattr(module, name), str))
