"""The TRITON_PTXAS variables. A Dockerfile must state them before anything can be measured, so they are predicted.

A variable reaches what a link cannot: a reinstalled Triton, a new venv, `uv run --isolated`. It also reaches every
venv, so it is set only where one value suits them all.
"""

from collections.abc import Sequence

from imgprobe.assembler import releases, rule
from imgprobe.assembler.rule import Assembler, Mode, Slot
from imgprobe.gpus import Gpu
from imgtool.plan.model import Pairs, Venv


def for_triton(venvs: Sequence[Venv], gpus: Sequence[Gpu], toolkit: Assembler | None, mode: Mode) -> Pairs:
    pins = []
    for name, variable in releases.VARIABLES.items():
        wanted = [_wanted(venv, name, gpus, toolkit, mode) for venv in venvs if "triton" in venv.versions]
        if len(values := set(filter(None, wanted))) == 1:
            pins.append((variable, values.pop()))
    return tuple(pins)


def _wanted(venv: Venv, name: str, gpus: Sequence[Gpu], toolkit: Assembler | None, mode: Mode) -> str | None:
    """None where this Triton has no such assembler, so that any value suits it."""
    # The patch makes a venv's own entry right whatever it measures, so that is the answer where nothing is known.
    entry = f"{venv.site_packages}/triton/backends/nvidia/bin/{name}"
    release = releases.lookup(venv.versions["triton"])
    if not release:
        return toolkit.path if toolkit and mode == "toolkit" else entry
    if name not in release.bundled:
        return None
    targets = tuple(gpu for gpu in gpus if release.slot(gpu) == name)
    slot = Slot(targets, release.bundled[name], Assembler.predicted(entry, release.bundled[name]))
    choice = rule.choose(mode, slot, [toolkit] if toolkit else [], release.accepts, rule.cuda_major(venv.versions))
    return choice.path if choice else entry
