"""Shows a running build: live on a terminal, and otherwise as a line for each step."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from imgprobe.report.summary import printable
from imgtool.console import doing, note
from imgtool.engine.buildlog import BuildStep, Progress

if TYPE_CHECKING:
    from rich.console import RenderableType

_MOST_SHOWN = 8
_WIDTH = 100


@contextlib.contextmanager
def watch(progress: Progress) -> Iterator[None]:
    if not _is_live():
        with doing(lambda: _still_running(progress)):
            yield
        return
    from rich.console import Console
    from rich.live import Live

    started, console = time.monotonic(), Console(stderr=True)
    live = Live(console=console, transient=True, redirect_stdout=False, get_renderable=lambda: _view(progress, started))
    with live, doing(lambda: None):
        yield


def _is_live() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown") and not os.environ.get("CI")


def show(progress: Progress, step: BuildStep) -> None:
    """Take a step that has begun or ended."""
    if _is_live():
        return
    # Cached steps begin and end at once, and copying layers together is no news.
    if step.state == "running" or "internal" in step.scope or (step.state == "done" and step.seconds < 1):
        return
    # Of two targets that share a step, BuildKit cancels one's.
    if step.state not in ("cached", "canceled") and not (step.error and step.is_optional):
        outcome = f"{step.seconds:.0f} s" if step.state == "done" else step.state
        note(f"  {outcome:>8}  {progress.shown_title(step)[:_WIDTH]}")


def _running(progress: Progress) -> list[BuildStep]:
    """Those that wait come last."""
    steps = [step for step in list(progress.steps.values()) if step.state == "running"]
    return sorted(steps, key=lambda step: step.is_waiting)


def _latest(progress: Progress, step: BuildStep) -> str:
    if step.tail:
        return progress.redact(step.tail[-1])
    return "It is waiting for its turn, because of --jobs." if step.is_waiting else ""


def _still_running(progress: Progress) -> str:
    running = _running(progress)
    # BuildKit names no step while it reads its cache.
    lines = [f"building. Steps running: {len(running)}." if running else "building."]
    for step in running[:_MOST_SHOWN]:
        lines.append(f"    {progress.shown_title(step)[:60]}  {_latest(progress, step)[:_WIDTH]}".rstrip())
    return "\n".join(lines)


def _view(progress: Progress, started: float) -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    steps = list(progress.steps.values())
    running = _running(progress)
    cached = sum(step.state == "cached" for step in steps)
    head = f"{time.monotonic() - started:.0f} s: {len(steps) - len(running)} steps done ({cached} cached)"
    lines = [(f"{head}, {len(running)} running", "bold")]
    for step in running[:_MOST_SHOWN]:
        lines += [(f"  {progress.shown_title(step)}", ""), (f"    {_latest(progress, step)}", "dim")]
    return Group(*(Text(printable(text), style, no_wrap=True, overflow="ellipsis") for text, style in lines))
