"""Times what is compiled at run time. native/compiles.c times NVRTC."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from types import ModuleType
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


def watch_extensions(module: ModuleType) -> None:
    for name in ("load", "load_inline"):
        setattr(module, name, _timed("torch extensions", getattr(module, name), str))
