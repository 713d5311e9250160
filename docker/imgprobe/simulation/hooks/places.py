"""Finds the line of Python that a report should show for something that happened."""

from __future__ import annotations

import atexit
import ctypes
import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType

from . import native

Place = tuple[CodeType, int]

HOOKS = os.path.dirname(__file__)
_NOT_USERS = (os.path.dirname(os.__file__), "<frozen", os.environ.get("IMGTOOL_SIMULATION", "<frozen"))
_HTTP_CLIENT = re.compile(r"-packages/(urllib3|requests|http(x|core)\d*|aiohttp|anyio)/")


def is_hook(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(HOOKS)


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_users(file: str) -> bool:
    return not _is_installed(file) and not file.startswith(_NOT_USERS)


def places_of(frames: Iterable[tuple[FrameType, int]]) -> tuple[Place, ...]:
    return tuple((frame.f_code, number) for frame, number in frames if number and not is_hook(frame))


def current_stack() -> tuple[Place, ...]:
    """The outermost place comes first."""
    # With this frame in it, the list would be a cycle that keeps every caller's tensors alive.
    frames = list(traceback.walk_stack(sys._getframe(1)))
    if threading.current_thread() is not threading.main_thread():
        # A backward pass runs in a thread that has no frames of the user's, while the main thread waits for it.
        main = sys._current_frames().get(threading.main_thread().ident or 0)
        frames += traceback.walk_stack(main) if main else ()
    return places_of(reversed(frames))


def describe(stack: Sequence[Place]) -> str:
    """Describe the innermost place in the user's own code, or else in a package, passing over HTTP clients."""
    places = [(code.co_filename, number) for code, number in reversed(stack)]
    in_packages = [place for place in places if _is_installed(place[0])]
    own = [place for place in places if is_users(place[0])]
    if not own and not in_packages:
        return ""
    callers = [place for place in in_packages if not _HTTP_CLIENT.search(place[0])]
    file, number = (own or callers or in_packages)[0]
    source = linecache.getline(file, number).strip()
    return f"{file}:{number} (`{source}`)" if source else f"{file}:{number}"


def current_line() -> str:
    return describe(current_stack())


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)  # type: ignore[untyped-decorator]
def _write_current_line(buffer: int, size: int) -> None:
    text = native.field(current_line())[: size - 1] + b"\0"
    ctypes.memmove(buffer, text, len(text))


def install() -> None:
    native.set_line_finder(_write_current_line)
    atexit.register(native.set_line_finder, None)
