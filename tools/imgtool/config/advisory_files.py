"""Reads imgtool's own advisory file and those that a project names."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from imgprobe.errors import BadInput
from imgprobe.suggestions import closest
from imgtool.config import config_file
from imgtool.config.advisory import Advisory
from imgtool.project.lookup import Project

BUILT_IN = Path(__file__).parents[1] / "check" / "advisories.toml"
_KEYS = list(Advisory.model_fields)
_FORMAT = (
    "Each [[advisory]] has id, packages, severity, reason, remedy and source, and may have arch, python and unless."
)


def load(project: Project) -> tuple[Advisory, ...]:
    paths = [BUILT_IN, *(project.folder / name for name in project.config.advisories)]
    advisories: list[Advisory] = []
    origins: dict[str, Path] = {}
    for path in dict.fromkeys(paths):
        for advisory in _read(path):
            if advisory.id in origins:
                cause = f"{path}: the id {advisory.id!r} is already used in {origins[advisory.id]}."
                raise BadInput(cause, "Give each advisory an id of its own.")
            origins[advisory.id] = path
            advisories.append(advisory)
    return tuple(advisories)


def _read(path: Path) -> Iterator[Advisory]:
    if not path.is_file():
        cause = f"`advisories` names {path}, which is not a file."
        raise BadInput(cause, "Give the path of a TOML file, relative to the project's folder.")
    data = config_file.read_toml(path)
    entries = data.pop("advisory", [])
    if data:
        raise BadInput(f"{path}: `{next(iter(data))}` is not inside an [[advisory]] table.", _FORMAT)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadInput(f"{path}: `advisory` is not a list of tables.", "Begin each entry with the line [[advisory]].")
    for number, entry in enumerate(entries, 1):
        try:
            yield Advisory.model_validate(entry)
        except ValidationError as error:
            raise _explained(error, f"{path}, advisory {number}") from None


def _explained(error: ValidationError, where: str) -> BadInput:
    # A misspelt key also causes a missing one, so it is reported first.
    problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    if problem["type"] == "extra_forbidden":
        close = closest(key.lower(), _KEYS)
        return BadInput(f"{where}: `{key}` is not a key.", f"Did you mean `{close}`?" if close else _FORMAT)
    if problem["type"] == "missing":
        return BadInput(f"{where}: `{key}` is missing.", _FORMAT)
    step = "Correct that value."
    if problem["loc"][0] in ("packages", "unless"):
        step = f'Write it like {problem["loc"][0]} = {{ torch = ">=2.9,<2.10", triton = "*" }}.'
    return BadInput(f"{where}: `{key}`: {problem['msg'].removeprefix('Value error, ')}.", step)
