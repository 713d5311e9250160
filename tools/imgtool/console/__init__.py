"""What a person sees while a command works. All of it goes to standard error, which leaves --json clean."""

import sys

from imgprobe.report.summary import printable


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
