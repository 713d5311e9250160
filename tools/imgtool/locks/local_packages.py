"""Finds a project's local packages, and the files that decide what each one requires."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from imgtool import uv
from imgtool.access import placeholders
from imgtool.config import config_file

_SCRIPTS = ("setup.py", "setup.cfg", "hatch.toml", "hatch_build.py", "pdm_build.py")
_ABOUT_REQUIREMENTS = re.compile(r"(?i)(req|dep|constraint).*\.(txt|in|pip)$")
_LARGEST_INPUT = 2**20


def is_package(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("pyproject.toml", "setup.py", "setup.cfg"))


def project_table(folder: Path) -> dict[str, Any]:
    table: dict[str, Any] = config_file.read_toml(folder / "pyproject.toml").get("project", {})
    return table


def is_dynamic(folder: Path) -> bool:
    """Return whether only the package's build backend knows what it requires."""
    project = project_table(folder)
    return not project or bool({"dependencies", "optional-dependencies"} & set(project.get("dynamic", ())))


def members(folder: Path) -> list[Path]:
    """Return the folders of the workspace's members, apart from its root."""
    workspace = uv.in_pyproject(folder).get("workspace", {})

    def matching(key: str) -> set[Path]:
        patterns = [each for each in workspace.get(key, ()) if each and not Path(each).is_absolute()]
        return {path.parent for pattern in patterns for path in folder.glob(f"{pattern}/pyproject.toml")}

    return sorted(matching("members") - matching("exclude") - {folder})


def reached(folder: Path, paths: Iterable[str]) -> list[Path]:
    """Return the packages at these paths from the project's folder, and the local packages that those name."""
    found: list[Path] = []
    pending = [_at(folder, path) for path in paths]
    while pending:
        package = Path(os.path.normpath(pending.pop()))
        if package not in found and is_package(package):
            found.append(package)
            sources = uv.in_pyproject(package).get("sources", {}).values()
            tables = [table for each in sources for table in (each if isinstance(each, list) else [each])]
            pending += [_at(package, table["path"]) for table in tables if "path" in table and "git" not in table]
            pending += members(package)
            text = config_file.read_text(package / "pyproject.toml") if project_table(package) else ""
            pending += [_at(package, url) for url in re.findall(r"@\s*((?:file:|\{root:uri\}|\$\{)[^\s\"';]+)", text)]
    return sorted(found)


def _at(folder: Path, path: str) -> Path:
    path = re.sub(r"^(file:/*)?(\$\{PROJECT_ROOT\}|\{root:uri\})", ".", path)
    return folder / placeholders.expanded(unquote(re.sub(r"^file:(//)?", "", path)) if "file:" in path else path)


def digest(packages: Iterable[Path]) -> str:
    """This changes whenever one of the packages may require something else. It may also change when none does."""
    inputs: list[object] = []
    for folder in packages:
        pyproject = config_file.read_toml(folder / "pyproject.toml")
        inputs += [pyproject.get("project"), uv.in_pyproject(folder), pyproject.get("dependency-groups")]
        if is_dynamic(folder):
            inputs += [{os.path.relpath(path, folder): text for path, text in _read_by_backend(folder).items()}]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()


def _read_by_backend(folder: Path) -> dict[Path, str]:
    """Return the build's scripts, the files that look like requirements, and each file that those name."""
    pending = [folder / name for name in ("pyproject.toml", *_SCRIPTS)]
    for pattern in ("*", "*/*"):
        pending += [path for path in folder.glob(pattern) if _ABOUT_REQUIREMENTS.search(str(path.relative_to(folder)))]
    system = config_file.read_toml(folder / "pyproject.toml").get("build-system", {})
    module = system.get("build-backend", "").partition(":")[0].replace(".", "/")
    scripts = [folder / str(below) / f"{module}.py" for below in system.get("backend-path", ())]
    pending += scripts
    texts: dict[Path, str] = {}
    while pending:
        path = Path(os.path.normpath(pending.pop()))
        if path not in texts and os.access(path, os.R_OK) and path.is_file() and path.stat().st_size < _LARGEST_INPUT:
            texts[path] = config_file.decode(path.read_bytes(), "replace").replace("\r\n", "\n")
            if (
                path.name in ("pyproject.toml", *_SCRIPTS)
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
