"""Wheels that install different bytes at the same paths, judged by what is on the disk now."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Iterator, Mapping

from imgprobe.audit import known_libraries, usage
from imgprobe.audit.survey import Owner, Site, Survey
from imgprobe.audit.tree import Tree
from imgprobe.audit.variants import Stack
from imgprobe.findings import Finding, Status

_CUDA_SUFFIX = re.compile(r"-cu(?:da)?(1[1-9])")
# For each path, the digest that each of the two wheels records.
_Digests = Mapping[str, tuple[str, str]]


def findings(survey: Survey, site: Site) -> Iterator[Finding]:
    for pair, digests in site.overwritten.items():
        tops = {top for top in set(map(_top_level, digests)) if _can_be_used(survey, pair, top)}
        used = {file: recorded for file, recorded in digests.items() if _top_level(file) in tops}
        if not used:
            continue
        code = {file: recorded for file, recorded in used.items() if known_libraries.CODE_FILE.search(file)}
        # Namespace packages each bring an __init__.py, which often differs only in its comments.
        serious = [file for file in code if not file.endswith("__init__.py")]
        status, outcome, remedy = _judge(survey.tree, site, pair, code if serious else {})
        example = next(iter(serious or code or used))
        message = f"{pair[0]} and {pair[1]} write different bytes to {len(used)} path(s), such as {example}. {outcome}"
        evidence = {"packages": [owner.name for owner in pair], "files": list(used)[:20]}
        yield Finding("audit.overwrite", status, None, "read", site.venv, message, remedy, evidence)


def _judge(tree: Tree, site: Site, pair: tuple[Owner, Owner], code: _Digests) -> tuple[Status, str, str | None]:
    remedy = "Remove one of them from the lock, and install the other again."
    if not code:
        return "warn", "None of those is a library or a module that is likely to matter.", remedy
    sides = set()
    for file, recorded in code.items():
        on_disk = _digest(tree, f"{site.path}/{file}", recorded[0].partition("=")[0])
        sides.add(recorded.index(on_disk) if on_disk in recorded else None)
    if len(sides) > 1 or (side := sides.pop()) is None:
        return "fail", "The files on disk are not all from one of them.", remedy

    winner, loser = pair[side], pair[1 - side]
    outcome = f"The files on disk are all from {winner.name}."
    cuda = Stack.of(site).cuda[:1]
    if cuda and _cuda_of(loser) == cuda != _cuda_of(winner):
        remedy = f"Remove {winner.name} from the lock, or install {loser.name} again after it."
        return "fail" if _cuda_of(winner) else "warn", f"{outcome} This venv uses CUDA {cuda[0]}.", remedy
    if cuda and _cuda_of(winner) == cuda and not _cuda_of(loser):
        return "pass", f"{outcome} That is the one for this venv's CUDA.", None
    return "warn", f"{outcome} Installing them in another order would change that.", remedy


def _cuda_of(owner: Owner) -> tuple[int, ...]:
    return tuple(map(int, _CUDA_SUFFIX.findall(owner.name)[:1]))


def _top_level(file: str) -> str:
    """The name at the top of site-packages, with a slash if it is a folder's."""
    return "".join(file.partition("/")[:2])


def _can_be_used(survey: Survey, pair: tuple[Owner, Owner], top: str) -> bool:
    """Whether a name at the top of site-packages is a real module or package, and not a stray file of a source tree."""
    module = top.removesuffix("/").partition(".")[0]
    if any(module == owner.name.replace("-", "_") for owner in pair):
        return True
    if not module.isidentifier() or known_libraries.STRAY_MODULE.fullmatch(module):
        return False
    if top.endswith("/") or ".so" in top:
        return True
    if not top.endswith(".py"):
        return False
    for owner in pair:
        others = [source for file, source in survey.sources(owner) if file != top]
        names = (name for source in others if module.encode() in source for name in usage.imported_names(source))
        if not others or any(name.partition(".")[0] == module for name in names):
            return True
    return False


def _digest(tree: Tree, path: str, algorithm: str) -> str:
    """As a RECORD writes it. Empty if the file cannot be read."""
    try:
        digest = hashlib.new(algorithm)
        if tree.identity(path) is None:
            return ""
        with open(tree.outside(path), "rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    except (OSError, ValueError):
        return ""
    return f"{algorithm}={base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')}"
