"""Records the exceptions of each Python process, whether Python reports them or a framework does."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import traceback
from collections.abc import Sequence
from types import FrameType, ModuleType, TracebackType
from typing import Any, NoReturn

from . import doubts, native, places

_LONGEST_MESSAGE = 40_000
_MOST_SHOWN = 200

_shown: set[tuple[type, tuple[places.Place, ...]]] = set()
_is_recording = False


def _text_of(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error))
    if isinstance(error, subprocess.CalledProcessError):
        # A compiler's complaint is often only here.
        text += "".join(os.fsdecode(output) for output in (error.stdout, error.stderr) if output)
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"


def _record(event: str, error: BaseException, frames: Sequence[tuple[FrameType, int]] = ()) -> None:
    global _is_recording
    _is_recording = True
    # An exception's own __str__ may raise, and that must not take the place of the exception.
    with contextlib.suppress(Exception):
        chain = [error]
        while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
            chain.append(earlier)
        doubt = doubts.behind(error, frames) or next(filter(None, map(doubts.behind, chain[1:])), None)
        blamed = (doubt.kind, doubt.name, places.describe(doubt.stack)) if doubt else ("", "", "")
        line = places.describe(places.places_of(frames or traceback.walk_tb(error.__traceback__)))
        native.record(event, " It followed ".join(map(_text_of, chain)), line, str(os.getppid()), *blamed)
    _is_recording = False


def _watch_uncaught() -> None:
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> Any:
        _record("exception", error)
        return previous(kind, error, trace)

    sys.excepthook = excepthook


def _watch_exits() -> None:
    """Hydra, click and torch.multiprocessing catch an exception, and exit while they handle it."""
    real_exit = sys.exit

    @functools.wraps(real_exit)
    def exit(status: Any = None, /) -> NoReturn:
        if status:
            # Python sets last_value before it calls a program's own excepthook, such as CuTe DSL's.
            if isinstance(error := sys.exc_info()[1] or getattr(sys, "last_value", None), Exception):
                _record("exception", error)
            elif error is None:
                _record("exception", SystemExit(status), list(traceback.walk_stack(sys._getframe()))[::-1])
        real_exit(status)

    sys.exit = exit


def _watch_formatting() -> None:
    """multiprocessing, logging and Ray format an exception, to print it or to send it to another process."""
    initialize = traceback.TracebackException.__init__

    @functools.wraps(initialize)
    def record_and_initialize(self: Any, kind: Any, error: Any, trace: Any, **options: Any) -> None:
        if isinstance(error, Exception) and trace and not _is_recording and options.get("_seen") is None:
            key = type(error), places.places_of(traceback.walk_tb(trace))
            if trace.tb_frame.f_globals.get("__name__") == "multiprocessing.process":
                _record("exception", error)
            elif key not in _shown and len(_shown) < _MOST_SHOWN:
                _shown.add(key)
                _record("handled", error)
        initialize(self, kind, error, trace, **options)

    traceback.TracebackException.__init__ = record_and_initialize  # type: ignore[method-assign,assignment]


def install() -> None:
    _watch_uncaught()
    _watch_exits()
    _watch_formatting()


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
            native.record("fault", "shared-memory", str(kernel), "", "", detail, places.current_line())
            native.record("error-read", "")

    module.OutOfResources.__init__ = record_and_initialize
