"""Imported by each Python of a venv. A process's clock is a minute ahead for each byte of a file that has its id.

So a rank that hangs can run out its watcher's time limit in seconds, while a rank that is only slow has all of it.
"""

import os
import time

_real = time.monotonic


def _hurried():
    path = f"/tmp/minutes-ahead-{os.getpid()}"
    return _real() + (60 * os.path.getsize(path) if os.path.exists(path) else 0)


time.monotonic = _hurried
