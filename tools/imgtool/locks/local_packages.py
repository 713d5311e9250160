"""Finds a project's local packages, and the files that decide what each one requires."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from imgtool import store
from imgtool.access import placeholders
from imgtool.config import config_file, pyproject
from imgtool.config.pyproject import Pyproject

_SCRIPTS = (*pyproject.SETUP_FILES, "hatch.toml", "hatch_build.py", "pdm_build.py")
_ABOUT_REQUIREMENTS = re.compile(r"(?i)(req|dep|constraint).*\.(txt|in|pip)$")
_LARGEST_INPUT = 2**20


def is_package(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (pyproject.NAME, *pyproject.SETUP_FILES))


def is_dynamic(package: Pyproject) -> bool:
    return package.is_dynamic("dependencies", "optional-dependencies")


def reached(folder: Path, paths: Iterable[str]) -> list[Pyproject]:
    """Return the packages at these paths from the project's folder, and the local packages that those name."""
    found: dict[Path, Pyproject] = {}
    pending = [_at(folder, path) for path in paths]
    while pending:
        place = Path(os.path.normpath(pending.pop()))
        if place not in found and is_package(place):
            package = found[place] = pyproject.read(place)
            sources = package.uv.get("sources", {}).values()
            tables = [table for each in sources for table in (each if isinstance(each, list) else [each])]
            pending += [_at(place, table["path"]) for table in tables if "path" in table and "git" not in table]
            pending += package.members
            text = package.text if package.project else ""
            pending += [_at(place, url) for url in re.findall(r"@\s*((?:file:|\{root:uri\}|\$\{)[^\s\"';]+)", text)]
    return [found[place] for place in sorted(found)]


def _at(folder: Path, path: str) -> Path:
    path = re.sub(r"^(file:/*)?(\$\{PROJECT_ROOT\}|\{root:uri\})", ".", path)
    return folder / placeholders.expanded(unquote(re.sub(r"^file:(//)?", "", path)) if "file:" in path else path)


def digest(packages: Iterable[Pyproject]) -> str:
    """This changes whenever one of the packages may require something else. It may also change when none does."""
    inputs: list[object] = []
    for each in packages:
        inputs += [each.tables.get("project"), each.uv, each.tables.get("dependency-groups")]
        if is_dynamic(each):
            inputs += [{os.path.relpath(path, each.folder): text for path, text in _read_by_backend(each).items()}]
    return store.digest(inputs)


def _read_by_backend(package: Pyproject) -> dict[Path, str]:
    """Return the build's scripts, the files that look like requirements, and each file that those name."""
    folder, system = package.folder, package.table("build-system")
    pending = [folder / name for name in _SCRIPTS]
    for pattern in ("*", "*/*"):
        pending += [path for path in folder.glob(pattern) if _ABOUT_REQUIREMENTS.search(str(path.relative_to(folder)))]
    module = system.get("build-backend", "").partition(":")[0].replace(".", "/")
    scripts = [folder / str(below) / f"{module}.py" for below in system.get("backend-path", ())]
    pending += scripts
    texts = {Path(os.path.normpath(package.path)): package.text} if package.path.is_file() else {}
    pending += _named_in(package.text, folder)
    while pending:
        path = Path(os.path.normpath(pending.pop()))
        if path not in texts and os.access(path, os.R_OK) and path.is_file() and path.stat().st_size < _LARGEST_INPUT:
            texts[path] = config_file.decode(path.read_bytes(), "replace").replace("\r\n", "\n")
            if (
                path.name in (pyproject.NAME, *_SCRIPTS)
                or path in scripts
                or (path.suffix == ".py" and path.parent == folder)
            ):
                pending += _named_in(texts[path], folder)
            elif path.suffix in (".txt", ".in"):
                pending += _named_in(texts[path], path.parent)
    return texts


def _named_in(text: str, folder: Path) -> Iterator[Path]:
    """A script may name a file in parts, as in `HERE / "deps" / "train.txt"`, or import it."""
    words = {word for word in re.findall(r"[\w./-]+", text) if len(word) < 200 and not word.startswith("/")}
    names = [word for word in words if re.search(r"\.[a-z]+$", word) and not word.endswith((".md", ".rst"))]
    modules = re.findall(r"(?m)^\s*(?:from|import) ([\w.]+)", text)
    names += [f"{module.replace('.', '/')}.py".lstrip("/") for module in modules]
    for below in (folder, *(folder / word for word in words if word.strip("./") and os.path.isdir(folder / word))):
        yield from (below / name for name in names)
