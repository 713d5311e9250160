"""Runs one of imgprobe's modules under another Python, installing nothing into it."""

from __future__ import annotations

import json
import re
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import imgprobe

# Only this package is loaded, by its path. Putting its parent on sys.path would show the venv under test
# every library that is installed beside imgtool.
_BOOTSTRAP = """
import importlib.util, runpy, sys
sys.path[:] = filter(None, sys.path)
spec = importlib.util.spec_from_file_location("imgprobe", sys.argv.pop(1))
spec.loader.exec_module(sys.modules.setdefault("imgprobe", importlib.util.module_from_spec(spec)))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
_ANSWER = "imgprobe-answer:"
# The linker's own line says more than the compiler's "error: ld returned 1 exit status", which follows it.
_COMPLAINTS = (
    r"LLVM ERROR|\bfatal\b",
    r"(?<!collect2: )\berror\b(\[[^]]*\])? ?:",
    r"cannot find -l|undefined reference to|\bld: ",
    r"\berror\b ?:",
)


class ChildFailed(Exception):
    pass


def command(python: str | Path, module: str, request: object) -> list[str]:
    package = str(Path(imgprobe.__file__))
    return [str(python), "-B", "-c", _BOOTSTRAP, package, module, json.dumps(request)]


def ask(
    python: str | Path,
    module: str,
    request: object = None,
    env: Mapping[str, str] | None = None,
    time_limit: float = 300,
) -> Any:
    """Run a module that ends by calling `answer`, and return what it gave."""
    try:
        done = subprocess.run(
            command(python, module, request),
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=time_limit,
        )
    except subprocess.TimeoutExpired as error:
        raise ChildFailed(f"no answer in {time_limit:g} s") from error
    except OSError as error:
        raise ChildFailed(str(error)) from error
    for line in done.stdout.splitlines():
        if line.startswith(_ANSWER):
            return json.loads(line.removeprefix(_ANSWER))
    raise ChildFailed(telling_line(done.stderr) or ending(done.returncode))


def answer(value: object) -> None:
    print(f"\n{_ANSWER}{json.dumps(value)}", flush=True)


def ending(returncode: int) -> str:
    if returncode >= 0:
        return f"exit status {returncode}"
    try:
        return signal.Signals(-returncode).name
    except ValueError:
        return f"signal {-returncode}"


def telling_line(output: str, otherwise: str = "") -> str:
    """The line of a compiler's or interpreter's output that is most likely to name the cause."""
    lines = _plain_lines(output)
    return (complaint(output) or otherwise or (lines[-1] if lines else ""))[:300]


def complaint(output: str) -> str:
    """The first line in which a compiler or a linker says what is wrong, if there is one."""
    lines = _plain_lines(output)
    for pattern in _COMPLAINTS:
        for line in lines:
            if match := re.search(pattern, line):
                # A long path may come before the words.
                return line[max(0, match.start() - 120) :][:300]
    return ""


def _plain_lines(output: str) -> list[str]:
    return [" ".join(line.split()) for line in without_colours(output).splitlines() if line.strip()]


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)
