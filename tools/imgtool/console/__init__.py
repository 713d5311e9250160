"""What a person sees while a command works. All of it goes to standard error, which leaves --json clean."""

import sys
import time

from imgprobe.masking import mask
from imgprobe.report.summary import printable

_last_note_time = 0.0


def last_note_time() -> float:
    return _last_note_time


def note(text: str) -> None:
    global _last_note_time
    _last_note_time = time.monotonic()
    print(printable(mask(text)), file=sys.stderr, flush=True)
