"""What a person sees while a command works. All of it goes to standard error, which leaves --json clean."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from imgprobe.findings import Finding, masked
from imgprobe.masking import mask
from imgprobe.report import output
from imgprobe.report.summary import printable
from imgtool import ci, process

_last_note_time = 0.0

HEARTBEAT_SECONDS = 25.0
_activities: list[Callable[[], str | None]] = []


def note(text: str) -> None:
    global _last_note_time
    _last_note_time = time.monotonic()
    print(printable(mask(text)), file=sys.stderr, flush=True)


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
def heartbeat() -> Iterator[None]:
    stop, started = threading.Event(), time.monotonic()

    def beat() -> None:
        while not stop.wait(HEARTBEAT_SECONDS / 25):
            latest = _activities[-1:]
            is_due = time.monotonic() - max(started, _last_note_time) >= HEARTBEAT_SECONDS
            if is_due and latest and (text := latest[0]()):
                note(text)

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


class _MaskingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"+ {mask(record.getMessage(), os.environ)}")


@contextlib.contextmanager
def commands_shown() -> Iterator[None]:
    logger, handler = process.LOG, _MaskingHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def readable_size(size: int, signed: bool = False) -> str:
    sign = "+" if signed else ""
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if abs(size) >= factor:
            return f"{size / factor:{sign}.1f} {unit}"
    return f"{size:{sign}} B"


def conclude(findings: Sequence[Finding], as_json: bool) -> int:
    return conclude_each({"": findings}, as_json)


def conclude_each(sections: Mapping[str, Sequence[Finding]], as_json: bool) -> int:
    """People get a grid for each section, and programs one report."""
    for title, findings in sections.items():
        ci.publish(title if len(sections) > 1 else "", masked(findings))
    if as_json or len(sections) == 1:
        return output.conclude([finding for findings in sections.values() for finding in findings], as_json)
    statuses = {}
    for title, findings in sections.items():
        print(f"== {title} ==")
        statuses[title] = output.conclude(findings, as_json)
        print()
    print("\n".join(f"{'FAIL' if status else 'pass'}  {title}" for title, status in statuses.items()))
    return max(statuses.values())
