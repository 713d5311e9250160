"""Runs imgtool's command line inside the test's process, which saves starting Python and importing for each call."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

from imgprobe.errors import INTERRUPTED
from imgtool.__main__ import main

# Python and the dynamic loader read these once, as a process starts.
_READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TMPDIR")


def is_possible(changed_variables):
    # Only the main thread may set signal handlers, and only one command at a time can own the environment.
    if threading.current_thread() is not threading.main_thread():
        return False
    return not any(name.startswith(_READ_AT_START) for name in changed_variables)


def run(arguments, environment, folder):
    """Returns the exit status, standard output and standard error. An unexpected exception reaches the test."""
    _clear_caches()
    with (
        tempfile.NamedTemporaryFile() as stdout,
        tempfile.NamedTemporaryFile() as stderr,
    ):
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.object(sys, "argv", ["imgtool", *arguments]),
            contextlib.chdir(folder or "."),
            _restored_signal_handlers(),
            _redirected("stdin", 0, os.devnull, "r"),
            _redirected("stdout", 1, stdout.name, "a"),
            _redirected("stderr", 2, stderr.name, "a"),
        ):
            status = _exit_status()
        output = Path(stdout.name).read_bytes().decode(), Path(stderr.name).read_bytes().decode()
    if status == INTERRUPTED:
        # The command caught a Ctrl-C that was meant for pytest.
        raise KeyboardInterrupt
    return status, *output


def _exit_status():
    try:
        main()
    except SystemExit as ending:
        return ending.code or 0
    return 0


def _clear_caches():
    """A new process would remember nothing, such as whether Docker had buildx."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("imgtool", "imgprobe"):
            for value in list(vars(module).values()):
                if hasattr(value, "cache_clear"):
                    value.cache_clear()


@contextlib.contextmanager
def _restored_signal_handlers():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _redirected(name, descriptor, path, mode):
    """Redirects the file descriptor as well as Python's stream, so that child processes follow."""
    original = os.dup(descriptor)
    errors = "backslashreplace" if name == "stderr" else "strict"
    try:
        with open(path, mode, buffering=1, encoding="utf-8", errors=errors) as file, mock.patch.object(sys, name, file):
            os.dup2(file.fileno(), descriptor)
            yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)
