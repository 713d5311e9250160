"""Records uncaught exceptions, and finds the Python line behind a fault."""

from __future__ import annotations

import atexit
import ctypes
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType, ModuleType, TracebackType
from typing import Any

from . import native

_NOT_USERS = (os.path.dirname(__file__), os.path.dirname(os.__file__), "<frozen")
_LONGEST_MESSAGE = 20_000


def _line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Of frames that begin with the innermost, describe the first in the user's own code, or else in a package."""
    places = [(frame.f_code.co_filename, number) for frame, number in frames]
    in_packages = [place for place in places if "site-packages" in place[0] or "dist-packages" in place[0]]
    generated = os.environ.get("IMGTOOL_SIMULATION", "<frozen")
    own = [place for place in places if place not in in_packages and not place[0].startswith((*_NOT_USERS, generated))]
    if not own and not in_packages:
        return ""
    file, number = (own or in_packages)[0]
    source = linecache.getline(file, number).strip()
    return f"{file}:{number} (`{source}`)" if source else f"{file}:{number}"


def current_line() -> str:
    # A backward pass runs in a thread that has no frames of the user's, while the main thread waits for it.
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    return _line([*traceback.walk_stack(sys._getframe()), *(traceback.walk_stack(main) if main else ())])


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)  # type: ignore[untyped-decorator]
def _write_current_line(buffer: int, size: int) -> None:
    text = native.field(current_line())[: size - 1] + b"\0"
    ctypes.memmove(buffer, text, len(text))


def _record(error: BaseException) -> None:
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    text = " It followed ".join("".join(traceback.format_exception_only(each))[:_LONGEST_MESSAGE] for each in chain)
    native.record("exception", text, _line(reversed(list(traceback.walk_tb(error.__traceback__)))))


def watch_exceptions() -> None:
    native.set_line_finder(_write_current_line)
    atexit.register(native.set_line_finder, None)
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> Any:
        _record(error)
        return previous(kind, error, trace)

    sys.excepthook = excepthook


def watch_triton_limits(module: ModuleType) -> None:
    """Triton compares a kernel with the GPU's limits itself, and never asks the driver to launch one that is over."""
    initialize = module.OutOfResources.__init__

    def record_and_initialize(self: Any, required: int, limit: int, name: str) -> None:
        initialize(self, required, limit, name)
        if name == "shared memory":
            owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
            kernel = next(
                (each.name for each in owners if each is not None and type(each).__name__ == "CompiledKernel"), ""
            )
            detail = f"It asks for {required} bytes, and the limit is {limit}."
            native.record("fault", "shared-memory", str(kernel), "", "", detail, current_line())
            native.record("error-read", "")

    module.OutOfResources.__init__ = record_and_initialize
