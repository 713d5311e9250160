"""Finds what packages themselves require of torch, where an override has kept that out of the lock.

uv.lock records the requirements only of local and direct-URL packages. For the others, uv is asked to resolve them
against the locked torch from its cache, without the override. What is not in the cache stays unknown.
"""

import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from imgtool import uv
from imgtool.locks import Package, Resolution, Target

# uv has no structured form of a conflict. It says, for instance, "torchvision==0.25.0 depends on torch==2.10.0 and".
_CONFLICT = re.compile(r"([\w.-]+)(?:\{[^}]*\})?(?:[<>=]\S*)? depends? on torch(?:\{[^}]*\})?([<>=!~]\S*?),? ")


def recorded(entries: Iterable[Mapping[str, Any]], target: Target) -> Iterator[tuple[tuple[str, str], str]]:
    """Yield the version range that each package, by name and version, requires of torch."""
    for entry in entries:
        for requirement in entry.get("metadata", {}).get("requires-dist", ()):
            marker = requirement.get("marker", "")
            if requirement["name"] == "torch" and "extra" not in marker and target.matches(marker):
                yield (entry["name"], entry.get("version", "")), requirement.get("specifier", "")


def from_cache(
    venv: Resolution, locked: Set[str], folder: Path, target: Target
) -> Iterator[tuple[tuple[str, str], str]]:
    indexed = {package.name: package for package in venv.packages if package.index and package.wheels}
    pending = {name: package for name, package in indexed.items() if "torch" in venv.requires.get(name, ())}
    while pending and "torch" in indexed:
        # uv names one conflict at a time.
        conflict = _CONFLICT.search(_resolution_error([*pending.values(), indexed["torch"]], locked, folder, target))
        if not conflict or conflict[1] not in pending:
            return
        package = pending.pop(conflict[1])
        try:
            yield (package.name, package.version), str(SpecifierSet(conflict[2]))
        except InvalidSpecifier:
            continue


def _resolution_error(packages: Sequence[Package], locked: Set[str], folder: Path, target: Target) -> str:
    """Resolves these packages alone, with every requirement set aside but those on torch, which is the last."""
    pins = [f"{package.name}=={package.version}" for package in packages]
    others = locked - {package.name for package in packages}
    command = ["pip", "compile", "requirements.txt", "--overrides=overrides.txt", "--excludes=excludes.txt"]
    command += ["--offline", "--no-config", "--no-build", "--universal", "--index-strategy=unsafe-best-match"]
    command += [f"--python={sys.executable}", f"--python-version={target.python}"]
    for index in sorted({package.index or "" for package in packages}):
        command.append(f"--index={index}" if "://" in index else f"--find-links={folder / index}")
    with tempfile.TemporaryDirectory() as scratch:
        for name, lines in (("requirements", pins), ("overrides", pins[:-1]), ("excludes", others)):
            Path(scratch, f"{name}.txt").write_text("\n".join(lines))
        try:
            uv.run(Path(scratch), *command)
        except uv.UvFailed as error:
            return " ".join(str(error).split())
    return ""
