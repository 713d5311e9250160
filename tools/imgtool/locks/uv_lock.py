"""A uv.lock. uv says which packages a venv gets and why; their files are then looked up in the lock."""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from imgprobe.errors import BadInput
from imgprobe.masking import mask
from imgprobe.suggestions import did_you_mean
from imgtool import store, uv
from imgtool.access import placeholders
from imgtool.access.placeholders import without_credentials
from imgtool.config import config_file, pyproject
from imgtool.config.pyproject import Pyproject
from imgtool.config.schema import VenvConfig
from imgtool.locks import File, Git, Graph, Package, Resolution, Target, hashes

Entry = Mapping[str, Any]
_LOCAL = ("editable", "directory", "path")
# uv has no structured form of a conflict. It says, for instance, "torchvision==0.25.0 depends on torch==2.10.0 and".
_CONFLICT = re.compile(r"([\w.-]+)(?:\{[^}]*\})?(?:[<>=]\S*)? depends? on torch(?:\{[^}]*\})?([<>=!~]\S*?),? ")


@dataclass
class _Line:
    """One requirement of `uv export`."""

    text: str
    marker: str
    hashes: set[str] = field(default_factory=set)
    via: list[str] = field(default_factory=list)


class Lockfile:
    def __init__(self, project: Pyproject, redact: Callable[[str], str] = mask) -> None:
        self.pyproject, self.folder, self.path = project, project.folder.resolve(), project.folder / "uv.lock"
        self._redact = redact
        try:
            self.data = config_file.read_toml(self.path)
        except BadInput as error:
            remedy = "If a merge left conflicts in it, take either side and run `uv lock`."
            raise BadInput(error.cause, remedy) from None
        self.files: tuple[Path, ...] = (self.path,)
        self.description = f"locked in {self.path.resolve()}"
        self.sha256: str | None = hashlib.sha256(self.path.read_bytes()).hexdigest()
        self.requires_python: str = self.data.get("requires-python", "")
        self.supported_markers: Sequence[str] = self.data.get("supported-markers", ())
        self.conflicts: Sequence[Sequence[Mapping[str, str]]] = self.data.get("conflicts", ())
        self.entries: Sequence[Entry] = self.data.get("package", ())
        self._manifest = self.data.get("manifest", {})
        items = [*self._manifest.get("overrides", ()), *self._manifest.get("excludes", ())]
        # An override that is scoped to one package lists its requirements under `dependencies`.
        items += [each for item in items if isinstance(item, dict) for each in item.get("dependencies", ())]
        self.overridden = frozenset(item if isinstance(item, str) else item.get("name", "") for item in items)

        self.local_packages: dict[str, str | None] = {}
        self.local_folders: dict[str, Path] = {}
        """Unlike `local_packages`, this has the folders of those that are not installed too."""
        self._by_name: dict[str, list[Entry]] = {}
        self._by_path: dict[Path, Entry] = {}
        for entry in self.entries:
            name, source = entry["name"], entry["source"]
            self._by_name.setdefault(name, []).append(entry)
            self._by_path.update({self._place(source[key]): entry for key in _LOCAL if key in source})
            if path := source.get("editable") or source.get("directory") or source.get("virtual"):
                folder = self.local_folders[name] = self._place(path)
                self.local_packages[name] = None if "virtual" in source else os.path.relpath(folder, self.folder)
        self._exports: dict[tuple[str, ...], list[_Line]] = {}

    def venv(self, name: str, config: VenvConfig, target: Target) -> Resolution:
        try:
            packages, requires = self.select(config.uv_flags, target)
        except uv.UvFailed as error:
            chosen = ((config.extras, self.pyproject.extras), (config.groups or (), self.pyproject.groups))
            close = "".join(did_you_mean(each, known) for names, known in chosen for each in names if each not in known)
            step = close or "Fix that venv's `extras` and `groups` in the config, or run `uv lock`."
            raise BadInput(f"uv cannot make the venv {name}: {self._redact(str(error))}", step) from None
        found = Resolution(packages, requires, self._direct(config, requires) & {each.name for each in packages})
        if "torch" not in self.overridden:
            return found
        others = [entry for entry in self.entries if entry["name"] not in self.local_packages]
        recorded = _recorded_needs_of_torch(others, target)
        cached = _cached_needs_of_torch(found, self._by_name.keys(), self.folder, target)
        return replace(found, torch_requirements=dict([*recorded, *cached]))

    def group(self, name: str, target: Target) -> tuple[Package, ...]:
        return self.select((f"--only-group={name}",), target)[0]

    def _direct(self, config: VenvConfig, requires: Graph) -> frozenset[str]:
        members = {self.pyproject.name, *self._manifest.get("members", ())}
        direct = members.union(*(requires.get(member, ()) for member in members))
        # `uv export` does not say which packages a dependency group asked for, so the lock is read for those.
        chosen = self.pyproject.groups_of(config, with_defaults=True)
        owners = pyproject.names([self.pyproject.name, config.package or ""])
        tables = [entry.get("dev-dependencies", {}) for entry in self.entries if entry["name"] in owners]
        tables.append(self._manifest.get("dependency-groups", {}))
        return frozenset(direct | {each["name"] for x in tables for group in chosen for each in x.get(group, ())})

    def select(self, selection: tuple[str, ...], target: Target) -> tuple[tuple[Package, ...], Graph]:
        """Return the packages that uv's flags select, and the dependencies of each. Raises UvFailed."""
        if selection not in self._exports:
            # The pylock format is avoided, since uv downloads files to hash them.
            command = ("export", "--frozen", "--offline", "--no-cache", "--no-header", *selection)
            members = [store.file_digest(folder / pyproject.NAME) for folder in self.local_folders.values()]
            exported = uv.remembered(self.folder, *command, inputs=[self.sha256, self.pyproject.text, members])
            self._exports[selection] = list(_lines(exported))
        # uv writes a variable's value into the lock.
        secrets = placeholders.of(
            [self.pyproject.text, *{entry["source"].get("registry", "") for entry in self.entries}]
        )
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


def _recorded_needs_of_torch(
    entries: Iterable[Mapping[str, Any]], target: Target
) -> Iterator[tuple[tuple[str, str], str]]:
    """Yield the version range that each package, by name and version, requires of torch."""
    for entry in entries:
        for requirement in entry.get("metadata", {}).get("requires-dist", ()):
            marker = requirement.get("marker", "")
            if requirement["name"] == "torch" and "extra" not in marker and target.matches(marker):
                yield (entry["name"], entry.get("version", "")), requirement.get("specifier", "")


def _cached_needs_of_torch(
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
