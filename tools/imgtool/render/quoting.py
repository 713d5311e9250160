"""Keeps text as text in a Dockerfile."""

import re
import shlex

from imgprobe.errors import BadInput
from imgtool.plan.model import Pairs


def shell_word(text: str) -> str:
    return shlex.quote(_one_line(text))


def assignments(pairs: Pairs, instruction: str = "ENV") -> str:
    """The arguments of an ENV or a LABEL, one on each line."""
    separator = " \\\n" + " " * (len(instruction) + 1)
    return separator.join(f'{name}="{_escaped(value)}"' for name, value in pairs)


def _escaped(text: str) -> str:
    return re.sub(r'([\\"$])', r"\\\1", _one_line(text))


def _one_line(text: str) -> str:
    if re.search(r"[\0\n\r]", text):
        raise BadInput(f"A Dockerfile cannot hold the line break in {text!r}.", "Put the value on one line.")
    return text
