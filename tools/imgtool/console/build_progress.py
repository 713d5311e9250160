"""Shows a build's progress: a live list on a terminal, and a line for each step elsewhere."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from imgprobe.report.summary import printable
from imgtool.console import note
from imgtool.engine.buildlog import BuildStep, Progress

_MOST_SHOWN = 8
_WIDTH = 100


@contextlib.contextmanager
def watch(progress: Progress) -> Iterator[Callable[[BuildStep], None]]:
    """Yields what to call when a step begins or ends."""
    console = Console(stderr=True)
    if not console.is_terminal or console.is_dumb_terminal or os.environ.get("CI"):
        yield lambda step: _plain(progress, step)
        return
    started = time.monotonic()
    live = Live(console=console, transient=True, redirect_stdout=False, get_renderable=lambda: _view(progress, started))
    with live:
        yield lambda step: None


def _plain(progress: Progress, step: BuildStep) -> None:
    # Cached steps begin and end at once, and copying layers together is no news.
    if step.state == "running" or "internal" in step.scope or (step.state == "done" and step.seconds < 1):
        return
    if step.state != "cached" and not (step.error and step.is_optional):
        outcome = f"{step.seconds:.0f} s" if step.state == "done" else step.state
        note(f"  {outcome:>8}  {progress.shown_title(step)[:_WIDTH]}")


def _view(progress: Progress, started: float) -> Group:
    steps = list(progress.steps.values())
    running = [step for step in steps if step.state == "running"]
    cached = sum(step.state == "cached" for step in steps)
    head = f"{time.monotonic() - started:.0f} s: {len(steps) - len(running)} steps done ({cached} cached)"
    lines = [(f"{head}, {len(running)} running", "bold")]
    for step in running[:_MOST_SHOWN]:
        last = progress.redact(step.tail[-1]) if step.tail else ""
        lines += [(f"  {progress.shown_title(step)}", ""), (f"    {last}", "dim")]
    return Group(*(Text(printable(text), style, no_wrap=True, overflow="ellipsis") for text, style in lines))
