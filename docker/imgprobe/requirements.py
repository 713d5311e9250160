"""Requirements as a package declares them (PEP 508), and whether a version meets one (PEP 440).

The `packaging` library does this on the host, but a venv under test need not have it. Tests compare the two.
"""

from __future__ import annotations

import math
import operator
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

_REQUIREMENT = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:\[([^\]]*)\])?\s*(?:@\s*\S+|\(?([^;()]*)\)?)\s*(?:;(.*))?")
_VERSION = re.compile(
    r"v?(?:(?P<epoch>\d+)!)?(?P<release>\d+(?:\.\d+)*)"
    r"(?:[-_.]?(?P<stage>alpha|beta|preview|pre|rc|a|b|c)[-_.]?(?P<pre>\d*))?"
    r"(?:(?:[-_.]?(?:post|rev|r)[-_.]?|-(?=\d))(?P<post>\d*))?"
    r"(?:[-_.]?dev[-_.]?(?P<dev>\d*))?"
    r"(?:\+(?P<local>[a-z0-9._-]+))?"
)
_CLAUSE = re.compile(r"\s*(===|==|!=|~=|<=|>=|<|>)\s*(\S+)\s*")
_MARKER_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[<>=!~]+|not\s+in\b|[\w.]+|\S""")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def normal_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@dataclass(frozen=True)
class Requirement:
    name: str
    extras: frozenset[str]
    specifier: str
    marker: str

    def __str__(self) -> str:
        return self.name + self.specifier

    def applies(self, extra: str = "") -> bool:
        """Whether it applies to this Python, when its package is installed with that extra."""
        try:
            return not self.marker or marker_holds(self.marker, {**_this_python(), "extra": extra})
        except (LookupError, ValueError):
            return False

    def accepts(self, version: str) -> bool:
        """A version or a clause that cannot be read is accepted, since nothing is then known against it."""
        clauses = filter(None, map(_CLAUSE.fullmatch, self.specifier.split(",")))
        try:
            return all(_meets(version, clause[1], clause[2]) for clause in clauses)
        except ValueError:
            return True


def parse(text: str) -> Requirement | None:
    match = _REQUIREMENT.fullmatch(text)
    if not match:
        return None
    extras = frozenset(map(normal_name, re.findall(r"[\w.-]+", match[2] or "")))
    return Requirement(normal_name(match[1]), extras, "".join((match[3] or "").split()), (match[4] or "").strip())


class _ParsedVersion(NamedTuple):
    epoch: int
    release: tuple[int, ...]
    pre: tuple[int, int] | None
    post: int | None
    dev: int | None
    local: str

    @property
    def base(self) -> tuple[int, ...]:
        """1.2 and 1.2.0 are the same release."""
        return (self.epoch, *self.release, *[0] * (16 - len(self.release)))

    @property
    def order(self) -> tuple[Any, ...]:
        only_dev = self.dev is not None and self.post is None
        pre = self.pre or ((-1, 0) if only_dev else (3, 0))
        return self.base, pre, -1 if self.post is None else self.post, math.inf if self.dev is None else self.dev


def _version(text: str) -> _ParsedVersion:
    match = _VERSION.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a version")
    pre = None
    if match["stage"]:
        pre = ({"a": 0, "b": 1}.get(match["stage"][0], 2), int(match["pre"] or 0))
    post, dev = (None if match[part] is None else int(match[part] or 0) for part in ("post", "dev"))
    release = tuple(map(int, match["release"].split(".")))
    return _ParsedVersion(int(match["epoch"] or 0), release, pre, post, dev, normal_name(match["local"] or ""))


def _meets(installed: str, comparison: str, wanted: str) -> bool:
    if comparison == "===":
        return installed.lower() == wanted.lower()
    have, want = _version(installed), _version(wanted.removesuffix(".*"))
    length = 1 + len(want.release)
    if comparison in ("==", "!="):
        if wanted.endswith(".*"):
            equal = have.base[:length] == want.base[:length]
        else:
            equal = have.order == want.order and want.local in ("", have.local)
        return equal == (comparison == "==")
    if comparison == "~=":
        return have.order >= want.order and have.base[: length - 1] == want.base[: length - 1]
    # `<2` excludes 2's own pre-releases, and `>2` its post-releases.
    if comparison == "<" and want.pre is None and want.dev is None:
        want = want._replace(dev=0)
    if comparison == ">" and want.post is None and want.dev is None and have.post is not None:
        have = have._replace(post=None, dev=None)
    return _COMPARISONS[comparison](have.order, want.order)


def _this_python() -> dict[str, str]:
    return {
        "implementation_name": sys.implementation.name,
        "implementation_version": platform.python_version(),
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_release": platform.release(),
        "platform_system": platform.system(),
        "platform_version": platform.version(),
        "python_full_version": platform.python_version(),
        "python_version": ".".join(platform.python_version_tuple()[:2]),
        "sys_platform": sys.platform,
    }


def marker_holds(marker: str, environment: Mapping[str, str]) -> bool:
    """Raises LookupError or ValueError if the marker cannot be read."""
    tokens = _MARKER_TOKEN.findall(marker)

    def joined(word: str, operand: Callable[[], bool]) -> list[bool]:
        results = [operand()]
        while tokens[:1] == [word]:
            tokens.pop(0)
            results.append(operand())
        return results

    def expression() -> bool:
        return any(joined("or", lambda: all(joined("and", term))))

    def term() -> bool:
        first = tokens.pop(0)
        if first == "(":
            result = expression()
            tokens.pop(0)
            return result
        return _compare(first, tokens.pop(0), tokens.pop(0), environment)

    return expression()


def _compare(first: str, comparison: str, second: str, environment: Mapping[str, str]) -> bool:
    left, right = (word[1:-1] if word[0] in "'\"" else environment[word] for word in (first, second))
    if "extra" in (first, second):
        left, right = normal_name(left), normal_name(right)
    if comparison.endswith("in"):
        return (left in right) == (comparison == "in")
    try:
        return _meets(left, comparison, right)
    except ValueError:
        return _COMPARISONS[comparison](left, right)
