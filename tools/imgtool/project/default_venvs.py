"""Chooses the venvs of a project whose config names none, from the extras and groups that conflict."""

import re
from collections.abc import Mapping, Sequence

from packaging.utils import canonicalize_name

from imgtool.config.pyproject import Pyproject
from imgtool.config.schema import VenvConfig

# This is ("extra", NAME) or ("group", NAME).
_Choice = tuple[str, str]
_OTHER_HARDWARE = re.compile(r"(.*-)?(cpu|tpu|rocm|amd|hip|xpu|npu|hpu|mps|metal|mac|macos|neuron|ascend)[\d.]*(-.*)?")
_CUDA = re.compile(r"(.*-)?(?:cu|cuda|gpu|nvidia)-?(?:(1\d)[.-]?(\d?))?(-.*)?")


def venvs(project: Pyproject, locked_conflicts: Sequence[Sequence[Mapping[str, str]]]) -> dict[str, VenvConfig]:
    """Return the default venv, and one for each rival. Among kinds of hardware, only the newest CUDA stays."""
    own = [[x for x in items if x.get("package", project.name) == project.name] for items in locked_conflicts]
    conflicts = [{(kind, item[kind]) for item in items for kind in ("extra", "group") if kind in item} for items in own]
    choices = sorted({choice for conflict in conflicts for choice in conflict})
    unwanted = {each for each in choices if _OTHER_HARDWARE.fullmatch(each[1])}
    hardware: list[_Choice] = []
    for choice in sorted((each for each in choices if _cuda(each)), key=_cuda, reverse=True):
        rivals = {each for conflict in conflicts if choice in conflict for each in conflict} - {choice}
        if choice not in unwanted and all(_cuda(each) or each in unwanted for each in rivals):
            hardware.append(choice)
            unwanted |= rivals

    defaults = [("group", str(canonicalize_name(name))) for name in project.default_groups]
    found = {"default": _venv([*hardware, *defaults], defaults, conflicts)}
    for kind, name in (each for each in choices if each not in {*unwanted, *hardware, *defaults}):
        found[f"{name}-{kind}" if name in found else name] = _venv(
            [(kind, name), *hardware, *defaults], defaults, conflicts
        )
    return found


def _cuda(choice: _Choice) -> tuple[int, ...]:
    """Return the CUDA release in the name, (0, 0) if it only says CUDA, or nothing."""
    match = _CUDA.fullmatch(choice[1])
    return (int(match[2] or 0), int(match[3] or 0)) if match else ()


def _venv(wanted: Sequence[_Choice], defaults: Sequence[_Choice], conflicts: Sequence[set[_Choice]]) -> VenvConfig:
    """Take each of `wanted` that does not conflict with an earlier one."""
    taken: list[_Choice] = []
    for choice in wanted:
        if not any(choice in conflict and conflict & set(taken) for conflict in conflicts) and choice not in taken:
            taken.append(choice)
    groups = [each for each in taken if each[0] == "group"]
    return VenvConfig(
        extras=[name for kind, name in taken if kind == "extra"],
        groups=None if set(groups) == set(defaults) else [name for _, name in groups],
    )
