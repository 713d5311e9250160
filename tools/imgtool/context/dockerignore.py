"""Reads a .dockerignore as BuildKit does. tests/engine/test_dockerignore.py compares the two."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imgprobe import masking
from imgprobe.errors import BadInput
from imgtool import context
from imgtool.config import config_file

NAME = ".dockerignore"
OF_DOCKERFILE = f"Dockerfile{NAME}"
_TOKEN = re.compile(r"\*\*/?|\\.|\[\^?(?:\\.|[^\]\\])+\]|.", re.DOTALL)
_CLASS_MEMBER = re.compile(r"(\\.|[^\\-])(?:-(\\.|[^\\-]))?")
_WILDCARD = re.compile(r"[*\[\]?^\\]")


@dataclass(frozen=True)
class Pattern:
    text: str
    is_exception: bool
    """The line began with `!`."""
    expression: re.Pattern[str]

    def matches(self, path: str) -> bool:
        return self.expression.fullmatch(path) is not None

    def spells_out(self, name: str) -> bool:
        """Return whether a part of the pattern matches this file name, and is more than a bare wildcard."""
        parts = (part for part in self.text.split("/") if part.strip("*?"))
        return any(_expression(re.sub(r"\*+", "*", part)).fullmatch(name) for part in parts)

    def asks_for_secret(self, path: str) -> bool:
        """`!src` and `!*.json` are about other files. A line asks if it names the file, or says that it is a secret."""
        if not any(map(self.matches, (path, *context.folders_of([path])))):
            return False
        forms = (re.sub(r"\*+", filler, self.text) for filler in ("", "x"))
        return posixpath.basename(self.text) == posixpath.basename(path) or any(map(masking.is_secret_path, forms))

    def may_match_below(self, folder: str) -> bool:
        literal = _WILDCARD.split(self.text)[0]
        return literal.startswith(f"{folder}/") or (literal != self.text and f"{folder}/".startswith(literal))


@dataclass(frozen=True)
class IgnoreResult:
    ignored: bool = False
    applied: frozenset[int] = frozenset()
    """The patterns at these positions changed the verdict on the path or on a folder above it."""
    matched: frozenset[int] = frozenset()
    """The patterns at these positions match the path or a folder above it."""


class Dockerignore:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self.exceptions = [pattern for pattern in patterns if pattern.is_exception]
        self._stems = [pattern.text.removesuffix("/**").removesuffix("/*") for pattern in self.exceptions]
        self._has_wild_exception = any(map(_WILDCARD.search, self._stems))

    def judge(self, path: str, parent: IgnoreResult, is_file: bool) -> IgnoreResult:
        """The last pattern that applies decides. BuildKit hands down only those that changed a folder's verdict."""
        own = [number for number, pattern in enumerate(self._patterns) if pattern.matches(path)]
        if not own and not parent.matched:
            return parent
        ignored, applied = False, set(parent.applied)
        for number in sorted({*own, *parent.applied}):
            is_exception = self._patterns[number].is_exception
            if number in applied or is_exception == ignored:
                ignored = not is_exception
                applied.add(number)
        matched = parent.matched.union(own)
        # BuildKit asks again as it opens a file, with every pattern that matches. It withholds what that one ignores.
        if is_file and not self._patterns[max(matched)].is_exception:
            ignored = True
        return IgnoreResult(ignored, frozenset(applied), matched)

    def looks_inside(self, folder: str) -> bool:
        """Return whether an exception can take back something from this ignored folder."""
        if self._has_wild_exception:
            return any(pattern.may_match_below(folder) for pattern in self.exceptions)
        return any(f"{stem}/".startswith(f"{folder}/") for stem in self._stems)


def files_of(folder: Path, chosen: str | None = None) -> list[Path]:
    """Return the files that say what is left out. The last has the last word, as the Dockerfile's own has in Docker."""
    if chosen:
        if not (folder / chosen).is_file():
            raise BadInput(f"`dockerignore` names {chosen}, which is not in {folder}.", "Correct that path.")
        return [folder / chosen]
    has_own = (folder / OF_DOCKERFILE).is_file() and OF_DOCKERFILE not in context.listed(folder)
    return [folder / NAME, folder / OF_DOCKERFILE] if has_own else [folder / NAME]


def read(folder: Path, chosen: str | None = None) -> Dockerignore:
    return Dockerignore([pattern for path in files_of(folder, chosen) for pattern in _patterns(path)])


def _patterns(path: Path) -> list[Pattern]:
    patterns = []
    for number, line in enumerate(config_file.read_text(path).split("\n") if path.is_file() else (), 1):
        if line.startswith("#") or not line.strip():
            continue
        try:
            patterns.append(_pattern(line.strip()))
        except ValueError as error:
            raise BadInput(
                f"Line {number} of {path}, {line.strip()!r}, is not a valid pattern: {error}.",
                "Fix that line. To match a special character itself, put a backslash before it.",
            ) from None
    return patterns


def _pattern(line: str) -> Pattern:
    text = line.removeprefix("!").strip()
    if not text:
        raise ValueError("nothing follows the `!`")
    text = posixpath.normpath(text).lstrip("/") or "/"
    return Pattern(text, line.startswith("!"), _expression(text))


def _expression(text: str) -> re.Pattern[str]:
    tokens = _TOKEN.findall(text)
    if tokens[0] == "**" and not _WILDCARD.search(text[2:]):
        # Only before plain text, as in `**.ckpt`, does `**` match part of a name.
        return re.compile(".*" + re.escape(text[2:]), re.DOTALL)
    parts = []
    for position, token in enumerate(tokens, 1):
        if token.startswith("**"):
            parts.append(".*" if position == len(tokens) else "(?:.*/)?")
        elif token in ("*", "?"):
            parts.append("[^/]*" if token == "*" else "[^/]")
        elif token == "[":
            raise ValueError("a `[` has no characters and `]` after it")
        elif token == "\\":
            raise ValueError("it ends with a backslash")
        elif token.startswith("["):
            parts.append(_character_class(token[1:-1]))
        else:
            parts.append(re.escape(token[-1]))
    return re.compile("".join(parts), re.DOTALL)


def _character_class(inside: str) -> str:
    members = inside.removeprefix("^")
    if not members or _CLASS_MEMBER.sub("", members):
        raise ValueError(f"[{inside}] is empty or has a `-` that is in no range")
    ranges = []
    for first, last in _CLASS_MEMBER.findall(members):
        low, high = first[-1], (last or first)[-1]
        if low > high:
            raise ValueError(f"the range {low}-{high} runs backwards")
        ranges.append(f"{re.escape(low)}-{re.escape(high)}")
    return ("[^" if inside.startswith("^") else "[") + "".join(ranges) + "]"
