"""Reads a .dockerignore as BuildKit does. tests/engine/test_dockerignore.py compares the two."""

import functools
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from e2b_dockerfile_utils import PatternMatcher

from imgprobe import masking
from imgprobe.errors import BadInput
from imgtool import context
from imgtool.config import config_file

NAME = ".dockerignore"
OF_DOCKERFILE = f"Dockerfile{NAME}"
_WILDCARD = re.compile(r"[*\[\]?^\\]")


class Pattern:
    def __init__(self, line: str) -> None:
        """Raises ValueError."""
        (cleaned,) = PatternMatcher([line]).patterns
        self.is_exception, self.text = cleaned.startswith("!"), cleaned.removeprefix("!")
        self.matches = PatternMatcher([f"/{self.text}"]).matches
        """This says whether the pattern matches a path, or a folder above it."""

    def spells_out(self, name: str) -> bool:
        """Return whether a part of the pattern matches this file name, and is more than a bare wildcard."""
        return any(Pattern("/" + re.sub(r"\*+", "*", x)).matches(name) for x in self.text.split("/") if x.strip("*?"))

    def asks_for_secret(self, path: str) -> bool:
        """`!src` and `!*.json` are about other files. A line asks if it names the file, or says that it is a secret."""
        forms = (re.sub(r"\*+", filler, self.text) for filler in ("", "x"))
        is_named = posixpath.basename(self.text) == posixpath.basename(path)
        return self.matches(path) and (is_named or any(map(masking.is_secret_path, forms)))

    def may_match_below(self, folder: str) -> bool:
        literal = _WILDCARD.split(self.text)[0]
        return literal.startswith(f"{folder}/") or (literal != self.text and f"{folder}/".startswith(literal))


class Dockerignore:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self._whole = PatternMatcher([("!/" if each.is_exception else "/") + each.text for each in patterns])
        # Matching whole paths is slow, and most patterns can be ruled out by their last part.
        by_path = [each.text for each in patterns if re.search(r"\*\*[^/]*$|[\[\\]", each.text)]
        self._by_path = PatternMatcher([f"/{text}" for text in by_path])
        self._by_name = PatternMatcher([f"/{posixpath.basename(x.text)}" for x in patterns if x.text not in by_path])
        self._verdict = functools.lru_cache(self._judged)
        self.exceptions = [pattern for pattern in patterns if pattern.is_exception]
        self._stems = [pattern.text.removesuffix("/**").removesuffix("/*") for pattern in self.exceptions]
        self._has_wild_exception = any(map(_WILDCARD.search, self._stems))

    def ignores(self, path: str, is_file: bool) -> bool:
        folder, _, name = path.rpartition("/")
        if self._by_name.matches(name) or self._by_path.matches(path):
            return self._judged(path, is_file)
        return bool(folder) and self._verdict(folder, is_file)

    def _judged(self, path: str, is_file: bool) -> bool:
        if self._whole.matches(path):
            return True
        # BuildKit asks again as it opens a file, and then the last pattern that matches decides.
        matching = (each for each in reversed(self._patterns) if is_file and self.exceptions and each.matches(path))
        return next((not each.is_exception for each in matching), False)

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
            patterns.append(Pattern(re.sub("^#", "/#", line.strip())))
        except ValueError:
            raise BadInput(
                f"Line {number} of {path}, {line.strip()!r}, is not a valid pattern.",
                "Fix that line. To match a special character itself, put a backslash before it.",
            ) from None
    return patterns
