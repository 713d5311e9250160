"""The lock of a project that has no uv.lock. Each venv comes from a pylock.toml, or uv resolves it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.pylock import PylockSelectError
from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput, MachineLacks
from imgprobe.report.grouping import abridged
from imgtool import uv
from imgtool.access import indexes
from imgtool.access.indexes import Access
from imgtool.config import config_file, pyproject
from imgtool.config.pyproject import Pyproject
from imgtool.config.schema import VenvConfig
from imgtool.locks import Package, Resolution, Target, hashes, name_in, pip_inputs, pylock_file, resolution
from imgtool.locks.pip_inputs import PROJECT, PipInputs

_ABOUT_PYTHON = re.compile(r"matching Python|(ABI|implementation|version) tag|Python ?[<>=]")
_ABOUT_NETWORK = re.compile(r"Failed to fetch|error sending request|Request failed")


class WrongPython(BadInput):
    """The packages cannot be had for this Python, though they may be for another."""


class UnlockedProject:
    def __init__(
        self,
        project: Pyproject,
        sources: Sequence[str],
        venvs: Mapping[str, VenvConfig],
        included: Sequence[Path],
        access: Access,
        from_base: Callable[[VenvConfig], tuple[str, ...]],
    ) -> None:
        """`sources` are the files of a venv that names none, and `included` every requirements file that is read."""
        self.pyproject, self.folder = project, project.folder.resolve()
        self._sources, self._access, self._from_base = tuple(sources), access, from_base
        self._resolutions: dict[tuple[str, Target], Resolution] = {}
        self._relocked: dict[str, Sequence[str]] = {}
        self._pins: dict[str, str] = {}
        self._first = next(iter(venvs), "default")

        found = [self._files_of(name, config) for name, config in (venvs or {self._first: VenvConfig()}).items()]
        self.named_files = tuple(dict.fromkeys(path for paths in found for path in paths))
        self.is_locked = all(pylock_file.is_named(path.name) for path in self.named_files)
        self.files: tuple[Path, ...] = (*(self.named_files or [self.folder]), *included)
        named = abridged([str(path) for path in self.named_files], 3)
        self.description = f"locked in {self.files[0]}" if self.is_locked else f"uv resolves {named} now"
        self.sha256: str | None = None
        self.requires_python: str = project.project.get("requires-python", "")
        self.supported_markers: Sequence[str] = ()
        self.conflicts: Sequence[Sequence[Mapping[str, str]]] = project.uv.get("conflicts", ())
        self.overridden = frozenset[str]()
        self.local_packages: dict[str, str | None] = {project.name: None}

    def group(self, name: str, target: Target) -> tuple[Package, ...]:
        """The group gets the versions of the venvs."""
        if (key := (f"the group {name}", target)) not in self._resolutions:
            inputs = pip_inputs.of_venv(self.pyproject, VenvConfig(groups=[name]), (), self._from_base(VenvConfig()))
            self._resolutions[key] = self._resolve(inputs, target, key[0], list(self._pins.values()))
        return self._resolutions[key].packages

    def venv(self, name: str, config: VenvConfig, target: Target) -> Resolution:
        if (name, target) not in self._resolutions:
            if name not in self._relocked and (path := self.pylock_of(name, config)):
                found = self._from_pylock(path, config, target)
            else:
                found = self._resolved_now(config, target, self._relocked.get(name, ()))
            kept = tuple(each for each in found.packages if each.name not in pyproject.names(config.exclude_packages))
            root, requires = self.pyproject.name, {**found.requires}
            requires[root] = requires.get(root, frozenset()) | (found.direct or frozenset()) - {root}
            required = self._inputs(config).required_of(found.from_base, target) if found.from_base else ()
            self._resolutions[name, target] = replace(
                found, packages=kept, requires=requires, base_requirements=required
            )
            self.local_packages.update({each.name: each.folder for each in kept if each.folder})
            self._pins.update({each.name: f"{each.name}=={each.version}" for each in kept if not each.folder})
        return self._resolutions[name, target]

    def relock(self, name: str, preferred: Sequence[str]) -> None:
        """Have the venv resolved again even if it has a lock, with these pins where they still fit."""
        self._relocked[name] = preferred

    def _resolved_now(self, config: VenvConfig, target: Target, preferred: Sequence[str]) -> Resolution:
        if any(map(pylock_file.is_named, self._sources_of(config))):
            raise BadInput("A venv has only a lock, and no requirements.", "Name its files in `requirements`.")
        origin = abridged([self._file_name(each) for each in self._sources_of(config)], 3) or "pyproject.toml"
        return replace(self._resolve(self._inputs(config), target, origin, preferred), origin=origin)

    def own_pylock(self, name: str) -> Path:
        """Return where `imgtool lock` writes this venv's lock."""
        return self.folder / (pylock_file.NAME if name == self._first else f"pylock.{canonicalize_name(name)}.toml")

    def pylock_of(self, name: str, config: VenvConfig) -> Path | None:
        sources = self._sources_of(config)
        if any(map(pylock_file.is_named, sources)):
            if len(sources) > 1:
                raise BadInput(
                    f"The venv {name} has a pylock.toml among other `requirements`.", "Name the lock by itself."
                )
            if not (self.folder / sources[0]).is_file():
                raise BadInput(f"{self.folder / sources[0]} does not exist.", "Fix `requirements` in the config.")
            return self.folder / sources[0]
        for path in (self.own_pylock(name), self.folder / pylock_file.NAME):
            if path.is_file():
                is_ours = config_file.read_toml(path).get("created-by") == pylock_file.CREATOR
                # A lock that imgtool wrote is for one venv, and another tool's does not outrank `requirements`.
                if path == self.own_pylock(name) if is_ours else config.requirements is None:
                    return path
        return None

    def _sources_of(self, config: VenvConfig) -> tuple[str, ...]:
        return self._sources if config.requirements is None else tuple(config.requirements)

    def _file_name(self, source: str) -> str:
        if source != PROJECT:
            return source
        return pyproject.NAME if self.pyproject.project else next(iter(self.pyproject.setup_files), pyproject.NAME)

    def _files_of(self, name: str, config: VenvConfig) -> list[Path]:
        if path := self.pylock_of(name, config):
            return [path]
        return [self.folder / self._file_name(each) for each in self._sources_of(config)]

    def _inputs(self, config: VenvConfig) -> PipInputs:
        sources = [each for each in self._sources_of(config) if not pylock_file.is_named(each)]
        return pip_inputs.of_venv(self.pyproject, config, sources, self._from_base(config))

    def _resolve(self, inputs: PipInputs, target: Target, origin: str, preferred: Sequence[str]) -> Resolution:
        try:
            return resolution.resolve(self.pyproject, inputs, target, self._access, preferred)
        except uv.UvFailed as error:
            said = self._access.redact(str(error))
        cause = f"uv cannot resolve {origin} for Python {target.python} on {target.platform.docker}: {said}"
        if _ABOUT_NETWORK.search(said):
            raise MachineLacks(cause, "A project with no lock needs its package indexes. Check the network and logins.")
        if "unsafe-best-match" in said:
            raise BadInput(
                cause,
                "uv takes a package only from the first index that has it, so that a public package cannot replace a "
                'private one. If you trust every index, set `index-strategy = "unsafe-best-match"` in uv.toml.',
            )
        if _ABOUT_PYTHON.search(said):
            raise WrongPython(cause, "Set `python` in the config to a version that these packages support.")
        if "Failed to build" in said:
            step = "uv builds a package here to learn its requirements. State them in [[tool.uv.dependency-metadata]]."
            raise BadInput(cause, step)
        raise BadInput(cause, "Fix that requirement, and run the command again.")

    def _from_pylock(self, path: Path, config: VenvConfig, target: Target) -> Resolution:
        lock = config_file.read_toml(path)
        try:
            valid, notes = pylock_file.validated(lock), lock.get("tool", {}).get(pylock_file.CREATOR, {})
            sources = self._sources_of(config)
            inputs = self._inputs(config) if notes and sources and not pylock_file.is_named(sources[0]) else None
            if inputs and notes.get("inputs-sha256") != inputs.digest:
                raise _stale(path, "the requirements or the venv's config have changed")
            extras, groups = (set(), set()) if notes else _chosen(lock, path, config)
            entries = pylock_file.entries_for(lock, valid, target, extras, groups)
            packages = [pylock_file.package(each, target, path.parent, self.folder) for each in entries]
            graph = pylock_file.graph(entries, packages)
            direct = frozenset(notes["direct"]) if "direct" in notes else None
        except PylockSelectError as error:
            limits = f" It is for {' or '.join(lock['environments'])}." if lock.get("environments") else ""
            raise WrongPython(
                f"{path} is not for Python {target.python} on {target.platform.docker}: {error}.{limits}",
                "Set `python` or --platform to match it, or write it again with `imgtool lock` or its own tool.",
            ) from None
        except pylock_file.MALFORMED as error:
            raise pylock_file.malformed(path, error) from None
        packages = [each.with_addresses(self._access.placeholders.conceal) for each in packages]
        if inputs and notes.get("indirect-inputs-sha256") != inputs.indirect_digest:
            self._require_same_result(path, packages, inputs, config, target, "indirect-inputs-sha256" in notes)
        if not notes and config.requirements is None:
            self._require_met(path, packages, config, target)
        packages = sorted((hashes.completed(each, self._access) for each in packages), key=lambda each: each.name)
        return Resolution(tuple(packages), graph, direct, path.name, from_base=tuple(notes.get("from-base", ())))

    def _require_met(self, path: Path, locked: list[Package], config: VenvConfig, target: Target) -> None:
        """Another tool's lock does not record its inputs, but it must give the project what that asks for."""
        named = [each for each in self._sources if each != PROJECT and not pylock_file.is_named(each)]
        in_files = pip_inputs.read_requirements(self.folder / each for each in named)
        declared, versions = self.pyproject.dependencies, {each.name: each.version for each in locked}
        # A constraint asks for no package.
        needed = {*declared, *(() if in_files.has_option("(-c|--constraints?)") else in_files.lines)}
        changed = self.pyproject.uv_requirements("override-dependencies", "exclude-dependencies")
        excused = set(map(name_in, [*changed, *self._from_base(config), *config.exclude_packages, self.pyproject.name]))
        for line in (*declared, *in_files.lines):
            if (wanted := pip_inputs.parse_requirement(line)) and target.matches(str(wanted.marker or "")):
                version = versions.get(name := canonicalize_name(wanted.name))
                is_unmet = version and not wanted.specifier.contains(version, prereleases=True)
                if (is_unmet or (version is None and line in needed)) and name not in excused:
                    raise BadInput(
                        f"{path} is out of date: it does not have {name}{wanted.specifier}, which the project needs.",
                        f'Write it again with its own tool. To install it as it is, set requirements = ["{path.name}"] '
                        "in the venv.",
                    )

    def _require_same_result(
        self, path: Path, locked: list[Package], inputs: PipInputs, config: VenvConfig, target: Target, changed: bool
    ) -> None:
        """Ask uv whether it still resolves to the lock. A lock of imgtool 0.1.0 does not say if anything `changed`."""
        if not changed and not inputs.packages and inputs.settings == self.pyproject.uv:
            return
        pins = [f"{each.name}=={each.version}" for each in locked if each.index is not None]
        try:
            resolved = self._resolve(inputs, target, "the requirements", pins).packages
        except (BadInput, MachineLacks) as error:
            if isinstance(error, MachineLacks) and not changed:
                raise MachineLacks(
                    f"{path} does not record all of its inputs, so uv must check it. {error.cause}",
                    "Run `imgtool lock` once where the package indexes can be reached. It keeps the locked versions.",
                ) from None
            raise _stale(path, f"a local package or uv's settings have changed, and {error.cause}") from None
        # A mirror on this machine is no change to the project.
        same_indexes = changed and not indexes.configured()
        left_out = pyproject.names(config.exclude_packages)
        old, new = ({_identity(x, same_indexes) for x in each if x.name not in left_out} for each in (locked, resolved))
        if names := sorted({each[0] for each in old ^ new}):
            raise _stale(path, f"a local package or uv's settings now ask for other packages ({abridged(names, 5)})")


def _stale(path: Path, cause: str) -> BadInput:
    return BadInput(f"{path} is out of date: {cause}.", "Run `imgtool lock`, which keeps the versions that still fit.")


def _identity(package: Package, with_index: bool) -> tuple[str, ...]:
    """A branch that has moved, or a local package's own version, does not make a lock stale."""
    if package.git:
        return package.name, package.git.url, package.git.revision or "", package.subdirectory or ""
    if package.folder:
        return package.name, package.folder
    host = urlsplit(package.index or "").hostname if with_index else None
    return package.name, package.version, host or ""


def _chosen(lock: Mapping[str, Any], path: Path, config: VenvConfig) -> tuple[set[str], set[str]]:
    """Return the extras and the groups that the venv takes from another tool's lock."""
    extras, groups = lock.get("extras", []), [*lock.get("dependency-groups", ()), *lock.get("default-groups", ())]
    offered = set(map(canonicalize_name, [*extras, *groups]))
    lacking = [each for each in [*config.extras, *(config.groups or ())] if canonicalize_name(each) not in offered]
    if lacking or config.package or config.all_packages:
        raise BadInput(
            f"{path} offers no choice of {lacking[0] if lacking else 'workspace members'}.",
            "Remove that from the venv, or export a lock that has it and name that file in `requirements`.",
        )
    chosen_groups = lock.get("default-groups", ()) if config.groups is None else config.groups
    return (
        set(extras if config.all_extras else config.extras) - set(config.exclude_extras),
        set(groups if config.all_groups else chosen_groups) - set(config.exclude_groups),
    )
