"""A uv.lock. uv says which packages a venv gets and why; their files are then looked up in the lock."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from imgprobe.errors import BadInput
from imgtool import uv
from imgtool.access import placeholders
from imgtool.access.placeholders import without_credentials
from imgtool.config import config_file
from imgtool.locks import File, Git, Package, Target, hashes

Entry = Mapping[str, Any]
_LOCAL = ("editable", "directory", "path")


@dataclass
class _Line:
    """One requirement of `uv export`."""

    text: str
    marker: str
    hashes: set[str] = field(default_factory=set)
    via: list[str] = field(default_factory=list)


class Lockfile:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.path = folder / "uv.lock"
        try:
            self.data = config_file.read_toml(self.path)
        except BadInput as error:
            raise BadInput(
                error.cause, "If a merge left conflicts in it, take either side and run `uv lock`."
            ) from None
        self.sha256 = hashlib.sha256(self.path.read_bytes()).hexdigest()
        self.files: tuple[Path, ...] = (self.path,)
        """The packages were read from these files."""
        self._by_name: dict[str, list[Entry]] = {}
        self._by_path: dict[Path, Entry] = {}
        for entry in self.entries:
            self._by_name.setdefault(entry["name"], []).append(entry)
            self._by_path.update({self._place(entry["source"][key]): entry for key in _LOCAL if key in entry["source"]})
        self._exports: dict[tuple[str, ...], list[_Line]] = {}

    @property
    def entries(self) -> Sequence[Entry]:
        entries: Sequence[Entry] = self.data.get("package", ())
        return entries

    @property
    def local_packages(self) -> frozenset[str]:
        return frozenset(self.local_folders)

    @property
    def _indexes(self) -> set[str]:
        return {entry["source"].get("registry", "") for entry in self.entries}

    @property
    def local_folders(self) -> dict[str, Path]:
        kinds = ("editable", "directory", "virtual")
        return {x["name"]: self._place(x["source"][key]) for x in self.entries for key in kinds if key in x["source"]}

    @cached_property
    def overridden(self) -> frozenset[str]:
        """Return the packages that override-dependencies or exclude-dependencies names."""
        manifest = self.data.get("manifest", {})
        items = [*manifest.get("overrides", ()), *manifest.get("excludes", ())]
        # An override that is scoped to one package lists its requirements under `dependencies`.
        items += [each for item in items if isinstance(item, dict) for each in item.get("dependencies", ())]
        return frozenset(item if isinstance(item, str) else item.get("name", "") for item in items)

    def export(self, selection: tuple[str, ...]) -> None:
        """Ask uv, once for each selection. Raises UvFailed."""
        if selection not in self._exports:
            self._exports[selection] = list(_lines(uv.export(self.folder, *selection)))

    def select(
        self, selection: tuple[str, ...], target: Target
    ) -> tuple[tuple[Package, ...], dict[str, frozenset[str]]]:
        """Return the packages that uv's flags select, and the dependencies of each. Raises UvFailed."""
        self.export(selection)
        # uv writes a variable's value into the lock.
        secrets = placeholders.of([config_file.read_text(self.folder / "pyproject.toml"), *self._indexes])
        packages, requires = {}, dict[str, set[str]]()
        for line in self._exports[selection]:
            if target.matches(line.marker):
                package = self._package(line, target).with_addresses(secrets.conceal)
                hashes.require_local_source(package)
                packages[package.name] = package
                for parent in line.via:
                    requires.setdefault(parent, set()).add(package.name)
        return tuple(packages[name] for name in sorted(packages)), {k: frozenset(v) for k, v in requires.items()}

    def _place(self, path: str) -> Path:
        return Path(
            os.path.normpath(self.folder / (unquote(urlsplit(path).path) if path.startswith("file:") else path))
        )

    def _package(self, line: _Line, target: Target) -> Package:
        if pinned := re.fullmatch(r"([\w.-]+)==(\S+)", line.text):
            named = self._by_name.get(pinned[1], ())
            found = [each for each in named if "registry" in each["source"] and each["version"] == pinned[2]]
        elif direct := re.fullmatch(r"([\w.-]+) @ (.+)", line.text):
            found = [each for each in self._by_name.get(direct[1], ()) if _is_at(each["source"], direct[2])]
        else:
            local = self._by_path.get(self._place(line.text.removeprefix("-e ")))
            found = [local] if local else []
        if not found:
            raise uv.UvFailed(f"uv exports {without_credentials(line.text)}, which imgtool cannot find in the lock")
        # One release may be locked from two indexes.
        packages = [self._read(each, target) for each in found]
        return max(
            packages, key=lambda each: (any(line.hashes & {*f.hashes.values()} for f in each.files), bool(each.wheels))
        )

    def _read(self, entry: Entry, target: Target) -> Package:
        source, name, version = entry["source"], entry["name"], entry.get("version", "")
        if folder := source.get("editable") or source.get("directory"):
            return Package(
                name, version, folder=os.path.relpath(self._place(folder), self.folder), editable="editable" in source
            )
        if "git" in source:
            parts = urlsplit(source["git"])
            query = {key: values[0] for key, values in parse_qs(parts.query).items()}
            require_supported_git(name, source["git"], can_fetch_lfs=parts.scheme != "file")
            url = without_credentials(re.split(r"[?#]", source["git"])[0])
            revision = query.get("rev") or query.get("tag") or query.get("branch")
            git = Git(url, parts.fragment, revision, query.get("lfs") == "true")
            return Package(name, version, git=git, subdirectory=query.get("subdirectory"))
        wheels = [self._file(each, source) for each in entry.get("wheels", ()) if _may_suit(each, target)]
        return Package(
            name,
            version,
            index=without_credentials(source["registry"]) if "registry" in source else None,
            wheels=tuple(wheel for wheel in wheels if target.suits(wheel.name)),
            sdist=self._file(entry["sdist"], source) if "sdist" in entry else None,
            subdirectory=source.get("subdirectory"),
            has_other_wheels=bool(entry.get("wheels")),
        )

    def _file(self, file: Entry, source: Entry) -> File:
        url = file.get("url") or source.get("url")
        if not url:
            url = (
                self._place(source["path"]) if "path" in source else self._place(source["registry"]) / file["path"]
            ).as_uri()
        algorithm, _, digest = file.get("hash", "").partition(":")
        return File.hashed(without_credentials(url), {algorithm: digest}, file.get("size"))


def require_supported_git(name: str, address: str, can_fetch_lfs: bool) -> None:
    if re.search(r"[?#&]path=", address):
        raise BadInput(
            f"{name} is locked to a file inside a git repository, which imgtool cannot install.",
            "Give its source a `url` or a local `path` of that file in place of `git`, and lock again.",
        )
    if not can_fetch_lfs and re.search(r"[?#&]lfs=true", address):
        raise BadInput(
            f"{name} has `lfs = true`, and imgtool fetches Git LFS files only for a remote repository in a uv.lock.",
            "Check the repository out, and name that folder as the package's source.",
        )


def _may_suit(wheel: Entry, target: Target) -> bool:
    """Filter quickly by URL, because most wheels in a lock are for other systems and parsing them all is slow."""
    url = wheel.get("url")
    return not url or "any.whl" in url or target.platform.machine in url


def _is_at(source: Entry, address: str) -> bool:
    if "git" in source:
        return f"@{urlsplit(source['git']).fragment}" in address
    return "url" in source and unquote(address.partition("#")[0]) == unquote(source["url"].partition("#")[0])


def _lines(exported: str) -> Iterator[_Line]:
    line = None
    for text in exported.splitlines():
        if text and not text.startswith((" ", "#", "--")):
            requirement, _, marker = text.removesuffix(" \\").partition(" ; ")
            yield (line := _Line(requirement, marker))
        elif line and (digest := re.match(r"\s+--hash=\w+:(\w+)", text)):
            line.hashes.add(digest[1])
        elif line and (parent := re.match(r"\s+#(?: via|  ) (\S+)", text)):
            line.via.append(parent[1])
