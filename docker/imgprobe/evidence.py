"""A typed view of the keys of a finding's evidence that code reads.

A report may come from another release or have been edited by hand. A value of the wrong type reads as absent.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class _Key(Generic[_Value]):
    """An attribute of `Evidence` that reads the key of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, evidence: Evidence, owner: type) -> _Value:
        return self._convert(evidence.raw.get(self._name))

    def _convert(self, value: object) -> _Value:
        raise NotImplementedError


class _Text(_Key[str]):
    def _convert(self, value: object) -> str:
        return str(value) if isinstance(value, str | int | float) else ""


class _Texts(_Key[list[str]]):
    def _convert(self, value: object) -> list[str]:
        return [str(each) for each in value] if isinstance(value, list | tuple) else []


class _Switch(_Key[bool]):
    def _convert(self, value: object) -> bool:
        return bool(value)


class _Number(_Key[float | None]):
    def _convert(self, value: object) -> float | None:
        return _finite(value)


class _Numbers(_Key[list[float | None]]):
    def _convert(self, value: object) -> list[float | None]:
        return [_finite(each) for each in value] if isinstance(value, list) else []


def _finite(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


@dataclass(frozen=True)
class Evidence:
    raw: Mapping[str, Any]

    # Any finding may have these.
    package = _Text()
    cause = _Text()
    log = _Text()
    seconds = _Number()
    left_out = _Texts()
    lacks = _Text()
    needs_gpu = _Switch()
    exit_status = _Number()
    last_line = _Text()
    log_name = _Text()
    ended_early = _Switch()

    # A simulated step names the GPU that it was given.
    system = _Text()

    # These describe the fullest GPU of a simulated job. The numbers are bytes.
    fit = _Text()
    needed = _Number()
    room = _Number()

    # Waivers add these.
    waivable = _Switch()
    waived = _Text()
    waived_status = _Text()

    # These say what was checked, and on which node.
    config = _Text()
    stack = _Text()
    image = _Text()
    digests = _Texts()
    platform = _Text()
    summary = _Text()
    driver = _Text()

    # The imports probe writes these.
    version = _Text()
    cuda = _Text()
    needs_driver = _Switch()
    needs_torch = _Switch()
    editable = _Switch()
    reused = _Switch()
    direct = _Switch()
    modules = _Texts()
    venv = _Text()

    # These say which ptxas Triton uses.
    ptxas = _Text()
    ptxas_version = _Text()
    entry = _Text()

    # The audit writes these.
    verdict = _Text()
    files = _Texts()
    missing = _Texts()
    optional = _Switch()
    loaded_on_demand = _Switch()
    one_of_several = _Switch()
    side_module = _Switch()
    only_slower = _Switch()
    for_other_gpus = _Switch()
    serving_alternatives = _Texts()

    # Training runs and all-reduces write these. JSON has no NaN, so None stands for a number that is not finite.
    losses = _Numbers()
    step_seconds = _Numbers()
    weights = _Texts()
    bus_gb_per_second = _Number()
