"""Prints what a long command is doing whenever it has been silent for a while."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from imgtool import console

SECONDS = 25.0
_activities: list[Callable[[], str | None]] = []


@contextlib.contextmanager
def doing(activity: str | Callable[[], str | None]) -> Iterator[None]:
    """Name what the block does. A function may return None while something else shows the progress."""
    started = time.monotonic()

    def describe() -> str | None:
        text = activity if isinstance(activity, str) else activity()
        return text and f"  After {time.monotonic() - started:.0f} s, still {text}"

    _activities.append(describe)
    try:
        yield
    finally:
        _activities.remove(describe)


@contextlib.contextmanager
def beating() -> Iterator[None]:
    stop, started = threading.Event(), time.monotonic()

    def beat() -> None:
        while not stop.wait(SECONDS / 25):
            latest = _activities[-1:]
            is_due = time.monotonic() - max(started, console.last_note_time()) >= SECONDS
            if is_due and latest and (text := latest[0]()):
                console.note(text)

    thread = threading.Thread(target=beat, daemon=True)
    # The thread must not take a signal that the main thread has put off.
    held = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    thread.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, held)
    try:
        with doing("reading and checking the project."):
            yield
    finally:
        stop.set()
        thread.join()
