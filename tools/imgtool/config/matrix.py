"""Expands a config's matrix into cells: configs of their own, each with a name that depends on no other cell."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from imgprobe import arch
from imgprobe.errors import BadInput
from imgprobe.suggestions import did_you_mean
from imgtool.config import references
from imgtool.config.schema import Config, Matrix, Selection

# Each axis with the key that it sets, in the order of a cell's name.
AXES = {
    "stack": "stack",
    "base": "base",
    "python": "python",
    "ptxas": "ptxas",
    "arch": "arch",
    "platform": "platforms",
    "venvs": "venvs",
}
# What bake allows in a target's name, and Docker at the start of a tag.
_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}"


@dataclass(frozen=True)
class MatrixCell:
    name: str
    config: Config
    labels: Mapping[str, str]
    """This maps each axis to the cell's value, spelled as in the cell's name."""
    pattern: str | None = None
    """The cell's tag is made from this pattern."""


@dataclass(frozen=True)
class _Value:
    label: str
    written: object
    meaning: object


def varied(matrix: Matrix) -> set[str]:
    """Return the config keys that differ between cells."""
    return {key for axis, key in AXES.items() if any(getattr(x, axis) is not None for x in (matrix, *matrix.include))}


def single(config: Config) -> MatrixCell:
    """Return the only cell of a config that has no matrix. It is named after its target GPUs."""
    label = _label("arch", config)
    return MatrixCell(label, config, {"arch": label}, config.tag)


def cells(config: Config) -> list[MatrixCell]:
    matrix = config.matrix
    if matrix is None:
        return [single(config)]
    axes = {axis: list(_values(axis, getattr(matrix, axis))) for axis in AXES if getattr(matrix, axis)}
    rows = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())] if axes else []
    unwanted = [_exclusion(each, axes) for each in matrix.exclude]
    rows = [row for row in rows if not any(all(row[axis] == value for axis, value in x.items()) for x in unwanted)]

    pattern = matrix.tag or (config.tag and references.suffixed(config.tag, "{name}"))
    made = [_cell(config, row, None, pattern) for row in rows]
    made += [_cell(config, _chosen(each, axes), each.name, each.tag or pattern) for each in matrix.include]
    if not made:
        raise BadInput("The matrix has no cells.", "Give it an axis, such as `arch`, or exclude less.")
    if name := repeated([cell.name.lower() for cell in made]):
        raise BadInput(
            f"Two cells of the matrix are named {name}.",
            "Remove one, give the included one a `name`, or write the axis as a table that names its values.",
        )
    return made


def select(made: Sequence[MatrixCell], names: Sequence[str]) -> list[MatrixCell]:
    known = [cell.name for cell in made]
    for name in names:
        if name not in known:
            remedy = f"{did_you_mean(name, known)}The cells are {', '.join(known)}."
            raise BadInput(f"There is no cell {name!r}.", remedy)
    return [cell for cell in made if cell.name in names]


def tag(cell: MatrixCell, project: str, pattern: str | None = None) -> str:
    """Return the cell's image tag. If `pattern` is given, the cell's own pattern is ignored."""
    text = pattern or cell.pattern or "imgtool-{project}:{name}"
    fields = {**{axis: _label(axis, cell.config) for axis in AXES}, **cell.labels}
    fields.update(name=cell.name, project=project)

    def fill(match: re.Match[str]) -> str:
        if not fields.get(match[1]):
            known = ", ".join(f"{{{name}}}" for name, value in fields.items() if value)
            raise BadInput(f"The tag {text} contains {match[0]}, which {cell.name} has no value for.", f"Use {known}.")
        return fields[match[1]]

    filled = re.sub(r"\{([^{}]*)\}", fill, text)
    _checked("tag", filled, "--tag" if pattern else f"The tag of {cell.name}")
    return filled


def repeated(texts: Sequence[str]) -> str | None:
    return next((text for index, text in enumerate(texts) if text in texts[:index]), None)


def _checked(key: str, value: object, where: str) -> Config:
    try:
        return Config().overridden({key: value})
    except ValidationError as error:
        said = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", f"{value!r} should")
        raise BadInput(f"{where}: {said}.", "Fix that value. `imgtool schema` describes every key.") from None


def _label(axis: str, config: Config) -> str:
    if axis == "arch":
        return "-".join(_arch_label(entry) for entry in arch.parse(config.arch).entries)
    if axis == "platform":
        named = config.platforms or [each.docker for each in config.implied_platforms]
        return "-".join(each.removeprefix("linux/") for each in named)
    if axis == "venvs":
        return re.sub(r"[^A-Za-z0-9_]+", "-", "-".join(config.venvs))
    if axis == "python":
        return "py" + config.python.replace(".", "") if config.python else ""
    text = (getattr(config, axis) or "").partition("@")[0].rpartition("/")[2]
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")


def _arch_label(entry: arch.Entry) -> str:
    label = f"sm{entry.gpu.capability}"
    if entry.specific:
        label += "a"
    if entry.ptx:
        label += "ptx"
    return label


def _value(axis: str, written: object, label: str | None = None) -> _Value:
    if axis == "venvs":
        names = tuple(map(str, written if isinstance(written, list) else [written]))
        return _Value(label or re.sub(r"[^A-Za-z0-9_]+", "-", "-".join(names)), written, names)
    config = _checked(AXES[axis], written, f"`matrix.{axis}`")
    # b300 and gb300 are the same target on different CPUs.
    cpus = "".join(f"-{each.name}" for each in config.implied_platforms)
    meaning = (getattr(config, AXES[axis]), cpus)
    return _Value(label or _label(axis, config) + cpus, written, meaning)


def _values(axis: str, listed: Sequence[object] | Mapping[str, object]) -> Iterator[_Value]:
    if isinstance(listed, Mapping):
        return (_value(axis, written, label) for label, written in listed.items())
    return (_value(axis, written) for written in listed)


def _chosen(selection: Selection, axes: Mapping[str, Sequence[_Value]]) -> dict[str, _Value]:
    row = {}
    for axis in (each for each in AXES if getattr(selection, each) is not None):
        written, known = getattr(selection, axis), axes.get(axis, ())
        value = next((each for each in known if each.label == written), None) or _value(axis, written)
        row[axis] = next((each for each in known if each.meaning == value.meaning), value)
    return row


def _exclusion(selection: Selection, axes: Mapping[str, Sequence[_Value]]) -> dict[str, _Value]:
    row = _chosen(selection, axes)
    for axis, value in row.items():
        if value not in axes.get(axis, ()):
            known = ", ".join(each.label for each in axes.get(axis, ()))
            raise BadInput(
                f"`matrix.exclude` names the {axis} {value.written!r}, which no cell has.",
                f"That axis has {known}." if known else f"The matrix has no axis `{axis}`.",
            )
    return row


def _with_venvs(config: Config, written: object) -> Config:
    """Keep only the named venvs, in that order."""
    names = list(map(str, written if isinstance(written, list) else [written]))
    if not names:
        raise BadInput("`matrix.venvs` has a value with no venvs.", "Name at least one of the [venvs.NAME] tables.")
    for name in names:
        if name not in config.venvs:
            remedy = f"{did_you_mean(name, config.venvs)}Each name needs a [venvs.NAME] table."
            raise BadInput(f"`matrix.venvs` names {name}, which is not a venv of the config.", remedy)
    return config.model_copy(update={"venvs": {name: config.venvs[name] for name in names}})


def _cell(config: Config, row: Mapping[str, _Value], name: str | None, pattern: str | None) -> MatrixCell:
    own = config.overridden({AXES[axis]: value.written for axis, value in row.items() if axis != "venvs"})
    if "venvs" in row:
        own = _with_venvs(own, row["venvs"].written)
    name = name or "-".join(value.label for value in row.values())
    if not re.fullmatch(_NAME, name):
        raise BadInput(f"{name!r} cannot name a cell.", "Use at most 100 letters, digits, - and _.")
    if own.arch is None:
        raise BadInput(
            f"The cell {name} has no target GPUs.",
            "Set `arch` in that cell or at the top of the config, or pass --arch.",
        )
    return MatrixCell(name, own, {axis: value.label for axis, value in row.items()}, pattern)
