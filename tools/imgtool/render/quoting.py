"""Keeps text as text in a Dockerfile."""

import json
import re
import shlex
from collections.abc import Iterable

from imgprobe.errors import BadInput
from imgtool.plan import NEWLINE, Pairs

_WIDTH = 80


def shell_word(text: str) -> str:
    return shlex.quote(_one_line(text))


def shell_words(texts: Iterable[str]) -> str:
    lines: list[str] = []
    for word in map(shell_word, texts):
        if lines and len(lines[-1]) + len(word) < _WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return " \\\n        ".join(lines)


def exec_form(texts: Iterable[str]) -> str:
    return json.dumps(list(texts))


def literal(text: str) -> str:
    return f'"{_escaped(_one_line(text))}"'


def instruction(pairs: Pairs, name: str) -> str:
    """Return an ENV or a LABEL with one value on each line, or nothing if there are no values."""
    if not pairs:
        return ""
    line_break = f"${{{NEWLINE}:?pass a line break in the build argument {NEWLINE}}}"
    values = []
    for key, value in pairs:
        lines = [_escaped(_one_line(line)) for line in value.split("\n")]
        values.append(f'{key}="{line_break.join(lines)}"')
    declaration = f"ARG {NEWLINE}\n" if any("\n" in value for _, value in pairs) else ""
    return f"{declaration}{name} " + (" \\\n" + " " * (len(name) + 1)).join(values)


def search_path(folders: Iterable[str]) -> str:
    return f'ENV PATH="{_escaped(_one_line(":".join(folders)))}:$PATH"'


def prepended(pairs: Pairs) -> str:
    """Return an ENV that puts each value before the old one. An empty entry would mean the working folder."""
    values = [f'{name}="{_escaped(_one_line(value))}${{{name}:+:${name}}}"' for name, value in pairs]
    return "ENV " + " \\\n    ".join(values)


def _escaped(text: str) -> str:
    return re.sub(r'([\\"$])', r"\\\1", text)


def _one_line(text: str) -> str:
    if re.search(r"[\0\n\r]", text):
        raise BadInput(f"A Dockerfile cannot contain the line break in {text!r}.", "Put the value on one line.")
    return text
