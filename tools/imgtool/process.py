"""Starts every program that imgtool runs, and shows its command line under --verbose."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from imgprobe.errors import MachineLacks
from imgprobe.masking import mask

LOG = logging.getLogger("imgtool.commands")


def start(
    *words: str | Path,
    remedy: str = "Install it.",
    env: Mapping[str, str | None] | None = None,
    secrets: Mapping[str, str] | None = None,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """`env` changes the inherited environment, and None removes a variable. `secrets` are further variables to mask."""
    environment = {name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    if LOG.isEnabledFor(logging.INFO):
        # Each word is masked before it is quoted, since quoting could split a secret.
        shown = shlex.join(mask(str(word), {**environment, **(secrets or {})}) for word in words)
        LOG.info("%s", f"cd {shlex.quote(str(options['cwd']))} && {shown}" if options.get("cwd") else shown)
    try:
        return subprocess.Popen(words, env=environment, **{"stdin": DEVNULL, **options})
    except OSError as error:
        why = f"cannot start: {error.strerror}" if shutil.which(words[0]) else "is not on PATH"
        raise MachineLacks(f"The `{words[0]}` command {why}.", remedy) from None


def run(
    *words: str | Path, timeout: float | None = None, errors: str = "replace", **options: Any
) -> subprocess.CompletedProcess[str]:
    with start(*words, stdout=PIPE, stderr=PIPE, **options) as process:
        try:
            out, err = (each.decode(errors=errors) for each in process.communicate(timeout=timeout))
        finally:
            process.kill()
    return subprocess.CompletedProcess(words, process.returncode, out, err)


def answer(*words: str | Path, **options: Any) -> str:
    """Return what the program prints, or nothing if it fails or is not installed."""
    try:
        done = run(*words, **options)
    except (MachineLacks, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout


def threads(count: int) -> ThreadPoolExecutor:
    """These take no signal, since the main thread may have put one off."""
    return ThreadPoolExecutor(count, "", lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()))
