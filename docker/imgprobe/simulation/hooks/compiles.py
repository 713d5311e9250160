"""Times what is compiled at run time, and limits what autotuning compiles. native/compiles.c times NVRTC."""

from __future__ import annotations

import functools
import itertools
import math
import subprocess
import time
from collections.abc import Callable
from typing import Any

from . import native

_MOST_SPARE_CANDIDATES = 32


def _timed(compiler: str, function: Callable[..., Any], name_of: Callable[[Any], str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        began, succeeded = time.monotonic(), False
        try:
            result = function(*args, **kwargs)
            succeeded = True
            return result
        finally:
            name = name_of(next(iter((*args, *kwargs.values())), ""))
            native.record("compile", compiler, name, f"{time.monotonic() - began:.3f}", str(int(succeeded)))

    return timed


def watch_triton(module: Any) -> None:
    module.compile = _timed("Triton", module.compile, lambda source: str(getattr(source, "name", source)))


def limit_autotuning(module: Any) -> None:
    """Made-up times choose nothing, and a model of Mamba or linear attention has hundreds of candidates to compile.

    Once a process has tried some spare ones, a kernel takes its first candidate that compiles and fits the GPU.
    """
    prune, bench, spares = module.Autotuner.prune_configs, module.Autotuner._bench, itertools.count()

    def begin_tuning(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner._imgtool_has_candidate = False
        return prune(tuner, *args, **kwargs)

    def bench_or_pass_over(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_candidate = getattr(tuner, "_imgtool_has_candidate", None)
        if has_candidate and next(spares) >= _MOST_SPARE_CANDIDATES:
            native.record("untried", "")
            return [math.inf] * 3
        times = bench(tuner, *args, **kwargs)
        # It is None for a subclass that chooses its candidates in a way of its own.
        if has_candidate is False and isinstance(times, list):
            tuner._imgtool_has_candidate = math.isfinite(times[0])
        return times

    module.Autotuner.prune_configs, module.Autotuner._bench = begin_tuning, bench_or_pass_over


def watch_extensions(module: Any) -> None:
    build = module._run_ninja_build

    def build_and_record_complaint(build_directory: str, *args: Any, **kwargs: Any) -> None:
        try:
            build(build_directory, *args, **kwargs)
        except RuntimeError:
            # In verbose mode the exception lacks the compiler's output. Only the failed steps are run again.
            again = subprocess.run(["ninja"], cwd=build_directory, capture_output=True, text=True, errors="replace")
            native.record("compiler-output", again.stdout[:100_000])
            raise

    module._run_ninja_build = build_and_record_complaint
    for name in ("load", "load_inline"):
        setattr(module, name, _timed("torch extensions", getattr(module, name), str))
