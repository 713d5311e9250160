"""A description or a comparison, for a terminal or a pull request."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from imgprobe.gpus import Gpu
from imgprobe.report import formats
from imgprobe.report.summary import printable
from imgtool.console import readable_size
from imgtool.engine.buildlog import short_title
from imgtool.inspection import Change, Comparison, Description

_LARGEST_SHOWN = 15
_WIDEST_CELL = 100


@dataclass(frozen=True)
class TextSection:
    title: str
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()


def plain(sections: Sequence[TextSection]) -> str:
    lines = []
    for section in sections:
        rows = [[" ".join(printable(cell).splitlines()) for cell in row] for row in (section.headings, *section.rows)]
        widths = [min(_WIDEST_CELL, max(map(len, column))) for column in zip(*rows, strict=True)]
        lines += ["", printable(section.title)] if section.rows else [printable(section.title)]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows if section.rows]
    return "\n".join(lines)


def markdown(sections: Sequence[TextSection]) -> str:
    parts = []
    for section in sections:
        title = formats.markdown_text(section.title)
        parts += [f"### {title}", formats.markdown_table(section.headings, section.rows)] if section.rows else [title]
    return "\n\n".join(parts)


def of_description(described: Description, gpus: Sequence[Gpu], everything: bool) -> list[TextSection]:
    image, most = described.image, None if everything else _LARGEST_SHOWN
    versions = [f"{name} {' and '.join(found)}" for name, found in described.contents.versions.items() if found]
    size = readable_size(described.size)
    lines = [f"{image.title} is {size} in {len(described.layers)} layers, for linux/{image.machine}."]
    lines.append(f"It has {', '.join(versions)}." if versions else "It has no CUDA runtime, cuDNN or NCCL.")
    if described.oldest_driver:
        lines.append(f"That CUDA needs driver {described.oldest_driver} or later.")
    if described.built_for:
        lines.append(f"It was built for {', '.join(gpu.arch for gpu in described.built_for)}.")
    lines += described.verified_for.values() or ["imgtool has not verified it on this machine."]

    packages = sorted(described.contents.packages, key=lambda each: -each.bytes)
    layers = sorted(described.layers, key=lambda each: -each.bytes)
    with_code = [each for each in packages if each.code]
    tables = [
        TextSection(
            _largest("packages", len(packages), most) + ", without bytecode",
            ("size", "package", "version", "in"),
            [(readable_size(each.bytes), each.name, each.version, each.place) for each in packages[:most]],
        ),
        TextSection(
            _largest("layers", len(layers), most),
            ("size", "made by"),
            [
                (readable_size(each.bytes), _maker(described.masked(each.created_by), everything))
                for each in layers[:most]
            ],
        ),
        TextSection(
            "GPU code. This is the best that any of a package's libraries has; `imgtool audit` judges each",
            ("package", "in", *(gpu.arch for gpu in gpus), "has code for"),
            [
                (each.name, each.place, *(each.serves.get(gpu.arch, "none") for gpu in gpus), " ".join(each.code))
                for each in with_code
            ],
        ),
    ]
    return [*map(TextSection, lines), *(each for each in tables if each.rows)]


def _largest(things: str, count: int, most: int | None) -> str:
    return f"The largest {most} of {count} {things}" if most and count > most else f"All {count} {things}"


def _maker(created_by: str, whole: bool) -> str:
    if packages := re.match(r"COPY /(\S+)/\.\./imgtool-layer/ /", created_by):
        text = packages[1].replace(",", ", ").replace("==", " ")
    else:
        text = short_title(re.sub(r"/bin/sh -c (#\(nop\) +)?|# buildkit$", "", created_by)) or "(not recorded)"
    return text if whole or len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."


def of_comparison(found: Comparison) -> list[TextSection]:
    lines = [f"{found.old} is {readable_size(found.old_bytes)}, and {found.new} is {readable_size(found.new_bytes)}."]
    if found.pull_layers:
        layers = "1 layer" if found.pull_layers == 1 else f"{found.pull_layers} layers"
        lines.append(f"A node that has the first must pull {readable_size(found.pull_bytes)}, in {layers}.")
    else:
        lines.append("A node that has the first has every layer of the second.")
    tables = [
        TextSection(
            "Packages",
            ("package", "in", "old", "new", "size"),
            [(each.name, each.place, *_sides(each), readable_size(each.bytes, signed=True)) for each in found.packages],
        ),
        TextSection("GPU code", ("target", "package", "in", "old", "new", "change"), list(_code_rows(found))),
        TextSection("Environment variables", ("name", "old", "new"), [(x.name, *_sides(x)) for x in found.environment]),
        TextSection("Settings", ("setting", "old", "new"), [(each.name, *_sides(each)) for each in found.settings]),
    ]
    if not any(each.rows for each in tables):
        lines.append("They have the same package versions, GPU code, environment variables and settings.")
    return [*map(TextSection, lines), *(each for each in tables if each.rows)]


def _code_rows(found: Comparison) -> Iterator[tuple[str, ...]]:
    for each in sorted(found.gpu_code, key=lambda change: float(change.arch)):
        verdict = "lost" if each.new is None else "gained" if each.old is None else "changed"
        yield each.arch, each.name, each.place, *_sides(each), verdict


def _sides(change: Change) -> list[str]:
    return ["(none)" if value is None else value for value in (change.old, change.new)]
