"""Places a Dockerfile's RUN instructions."""

import posixpath
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from imgprobe.masking import has_secret, is_secret_name
from imgtool.config import config_file, pyproject
from imgtool.locks.pip_inputs import parse_requirement
from imgtool.migration import dockerfile, environment_lines, shell_script
from imgtool.migration.dockerfile import INHERITED, WITHHELD, Copy, Line
from imgtool.migration.draft import Draft
from imgtool.migration.shell_script import Arguments, ShellCommand

# A longer step reads better as a script, which only the user should add to the project.
_LONGEST_STEP = 240
_NEEDS_PYTHON = re.compile(r"\b(pip[\d.]*|pip_install|uv|conda|mamba|micromamba|poetry|pixi)\s")
_ABOUT_USERS = re.compile(r"(useradd|adduser|groupadd|addgroup|userdel|groupdel)\b")
_MOVES = (("cd",), ("pushd",), ("popd",))
_UNKNOWN = "/unknown-folder"
# An index that one command names need not have every package, so each becomes an extra one.
_IN_REQUIREMENTS = {
    "--extra-index-url": ("-i", "--index-url", "--extra-index-url", "--index", "--default-index"),
    "--find-links": ("-f", "--find-links"),
}


@dataclass
class RunLines:
    draft: Draft
    folder: Path
    default_groups: list[str]
    has_user: bool
    copied: list[Copy] = field(default_factory=list)
    syncs: list[tuple[Line, dict[str, Any]]] = field(default_factory=list)
    """Each `uv sync` gives one table. The last is the one that the image ends with."""
    requirements: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    has_installed: bool = False
    missing: list[str] = field(default_factory=list)
    """A COPY that the config does not express would have made these paths."""

    def place(self, line: Line, only_compiles: bool) -> None:
        commands = shell_script.commands(line)
        installing = any(map(shell_script.installs_packages, commands))
        rest, here = [], line
        for command in commands:
            if not self._placed(here, command, only_compiles, installing):
                rest.append(command)
            if any(each.words[:1] in _MOVES for each in [command, *command.inner]):
                folder = command.words[1] if len(command.words) == 2 else None
                here = replace(here, workdir=posixpath.join(here.workdir, folder or _UNKNOWN))
        if all(map(self._has_no_effect, rest)):
            rest = []

        key = "final" if self.has_installed or installing else "system"
        if rest:
            self._place_rest(line, rest, "build" if only_compiles else key, installing)
        for mount in map(dockerfile.mount_options, line.flag("mount")):
            if mount.get("type") == "ssh":
                self.draft.leave(line, "Set `ssh = true` if a source or a step needs the agent.", "--mount=type=ssh")
            elif mount.get("type") == "secret":
                self.draft.leave(line, "Say in `[secrets]` where it comes from.", f"secret {mount.get('id', '')}")
        self.has_installed = self.has_installed or (
            installing and bool(self.syncs or self.requirements or self.draft.requirements)
        )

    def _has_no_effect(self, command: ShellCommand) -> bool:
        """Return whether the command only prepares for others, or creates the user that `user` creates."""
        if command.words[:1] in _MOVES or (command.assigned and not command.words):
            return True
        return self.has_user and bool(_ABOUT_USERS.match(command.text))

    def _placed(self, line: Line, command: ShellCommand, only_compiles: bool, installing: bool) -> bool:
        if installing and command.assigned and (not command.words or shell_script.installs_packages(command)):
            if not command.words and not command.text.startswith("export"):
                return False
            for name, value in command.assigned.items():
                environment_lines.place(self.draft, line, name, value, "build-env")
            if not command.words:
                return True
        if shell_script.is_not_needed(command):
            return True
        if (apt := shell_script.apt(command)) and apt.complete and not any("/" in name for name in apt.names):
            for name in apt.names:
                self.draft.add(line, ("build-apt" if only_compiles else "apt",), name)
            return True
        for inner in command.inner:
            if sync := shell_script.uv_sync(inner):
                self.syncs.insert(0, (line, shell_script.venv_of(sync, self.default_groups)))
        if (run := shell_script.uv_run(command)) and not self.syncs:
            self.syncs.append((line, shell_script.venv_of(run, self.default_groups)))
        if sync := shell_script.uv_sync(command):
            return self._place_sync(line, sync)
        if pip := shell_script.pip(command):
            self._place_pip(line, command, pip)
            return True
        if removal := shell_script.pip_uninstall(command):
            self._place_removal(line, command, removal)
            return True
        if index := shell_script.configured_index(command):
            if not self._require([f"--extra-index-url {index}"]):
                self.draft.leave(line, "Name the index in pyproject.toml or in the requirements file.", command.text)
            return True
        return False

    def _place_sync(self, line: Line, sync: Arguments) -> bool:
        if groups := sync.of("--only-group"):
            self.draft.put(line, ("build-group",), groups[0])
            return len(groups) == 1
        self.syncs.append((line, shell_script.venv_of(sync, self.default_groups)))
        if not sync.complete or sync.of("--project", "--directory") or len(sync.of("--package")) > 1:
            self.draft.leave(line, "Some of its flags could not be read, so compare them with `[venvs]`.", "uv sync")
        return True

    def _place_pip(self, line: Line, command: ShellCommand, pip: Arguments) -> None:
        is_locked = (self.folder / "uv.lock").is_file()
        unplaced = not pip.complete or bool({"--no-deps", "--torch-backend", "--target", "-t"} & pip.options.keys())
        files = [*pip.of("-r", "--requirement", "--requirements"), *(pip.names if "sync" in command.words else ())]
        lines = []
        for word in [*files, *pip.of("-e", "--editable"), *(name for name in pip.names if name not in files)]:
            path, _, extras = word.removesuffix("]").partition("[")
            if word not in files and not path.startswith((".", "/")):
                lines += [word] if re.split(r"[^\w.-]", word)[0] not in shell_script.INSTALLERS else []
            elif word not in files and dockerfile.is_projects_folder(path, line, self.copied, self.folder):
                self.requirements += [] if "." in self.requirements else ["."]
                self.extras += filter(None, extras.replace(" ", "").split(","))
            elif not (source := dockerfile.source_of(path, line, self.copied, self.folder)) or is_locked:
                unplaced = True
            elif word in files:
                self.requirements += [] if source in self.requirements else [source]
            else:
                lines.append("-e " * (word in pip.of("-e", "--editable")) + f"./{source}{word.removeprefix(path)}")
        for word in pip.of("-c", "--constraint"):
            source = dockerfile.source_of(word, line, self.copied, self.folder)
            lines += [f"-c {source}"] if source else []
            unplaced = unplaced or not source
        lines += [f"{option} {each}" for option, forms in _IN_REQUIREMENTS.items() for each in pip.of(*forms)]
        lines += ["--pre"] * ("--pre" in pip.options)
        if unplaced or not self._require(lines):
            where = "to the project with `uv add`" if is_locked else "to a file in the venv's `requirements`"
            advice = f"Add it {where}. `[packages.NAME]` has `env`, `files` and `patches` for its build."
            self.draft.leave(line, advice, command.text)

    def _require(self, lines: list[str]) -> bool:
        """Add all of these to the new requirements file, or none. As with pip, a later version replaces an earlier."""
        if lines and (self.folder / "uv.lock").is_file():
            return False
        if any(has_secret(each) or WITHHELD in each or not each.isprintable() for each in lines):
            return False
        if any(re.match(r"--\S+ (?!https?://)", each) for each in lines):
            return False
        for each in lines:
            wanted = parse_requirement(each)
            name = canonicalize_name(wanted.name) if wanted else each
            if name not in self.draft.requirements or (wanted and (wanted.specifier or wanted.url)):
                self.draft.requirements[name] = each
        return True

    def _place_removal(self, line: Line, command: ShellCommand, removal: Arguments) -> None:
        """A Dockerfile removes the project once it has its dependencies. In this image it is editable."""
        names = pyproject.names(removal.names) - {pyproject.read(self.folder).name}
        if [name for name in names if not self.draft.requirements.pop(name, None)] or not removal.complete:
            advice = "If another package brings it in, name it in the venv's `exclude-packages`."
            self.draft.leave(line, advice, command.text)

    def _place_rest(self, line: Line, rest: list[ShellCommand], key: str, installing: bool) -> None:
        mounts = [dockerfile.mount_options(each) for each in line.flag("mount")]
        is_plain = not installing and all(each.get("type") != "secret" and "from" not in each for each in mounts)
        step = self._script_step(line, rest) or self._command_step(line, rest, key) if is_plain else None
        if step and key != "build":
            self.draft.add(line, ("steps", key), step)
            return
        advice = f"Put what is left of this RUN into a script for `[steps] {key}`"
        if key == "build":
            advice += ", with `keep` for what the image needs"
        if used := self._files_used(" ".join(each.text for each in rest)):
            advice += f". Its `files` are {', '.join(used[:3])}"
        shown = next((each for each in rest if each.words or each.inner), rest[0]).text
        self.draft.leave(line, f"{advice}.", shown + (" ..." if len(rest) > 1 else ""))

    def _files_used(self, text: str) -> list[str]:
        named = (each for each in self.copied if each.source != "." and not each.is_folder)
        return list(dict.fromkeys(each.source for each in named if each.place.rpartition("/")[2] in text))

    def _may_read_folder(self, text: str, line: Line) -> bool:
        """Return whether the command may need a copied folder, or the WORKDIR."""
        return line.workdir != "/" or any(each.is_folder and each.place.strip("/") in text for each in self.copied)

    def _script_step(self, line: Line, rest: list[ShellCommand]) -> object:
        """Return the step for a line that only runs one of the project's scripts."""
        running = [each for each in rest if each.words[:1] not in (("rm",), ("chmod",))]
        if len(running) != 1 or not running[0].words or None in running[0].words or running[0].assigned:
            return None
        words = list(map(str, running[0].words))
        shell = words.pop(0) if words[0] in ("bash", "sh") and len(words) > 1 else None
        source = dockerfile.source_of(words[0], line, self.copied, self.folder)
        if not source or not source.endswith(".sh") or has_secret(shlex.join(words)):
            return None
        text = config_file.read_text(self.folder / source)
        # Such a script installs what belongs in the requirements, or needs other files.
        if _NEEDS_PYTHON.search(text) or set(self._files_used(text)) - {source}:
            return None
        env = _variables_used(text, line)
        if env is None:
            return None
        if not words[1:] and not env:
            return source
        step = {"run": shlex.join([shell or "bash", source, *words[1:]]), "files": [source]}
        return {**step, "env": env} if env else step

    def _command_step(self, line: Line, rest: list[ShellCommand], key: str) -> object:
        text = " && ".join(re.sub(r"[ \t]{2,}(?=[^'\"]*$)", " ", each.text) for each in rest)
        env = _variables_used(text, line)
        if len(text) > _LONGEST_STEP or "\n" in text or env is None or has_secret(text) or _NEEDS_PYTHON.search(text):
            return None
        # An image has no .git.
        if any(path in text for path in self.missing) or re.search(
            r"\bgit (config (?!--(global|system))|remote)", text
        ):
            return None
        # Docker's platform arguments do not reach a step, and `||` would bind differently between the commands.
        if re.search(r"\$\{?(TARGET|BUILD)(ARCH|PLATFORM)", text) or (len(rest) > 1 and "||" in text):
            return None
        # A step that names the user would run before imgtool creates it.
        if key == "system" and self.has_user and re.search(r"\b(chown|usermod)\b", text) and "useradd" not in text:
            return None
        is_in_place = key == "final" and line.workdir == self.draft.keys.get("source")
        if not is_in_place and (
            self._files_used(text) or self._may_read_folder(text, line) or re.search(r"\bpython", text)
        ):
            return None
        return {"run": text, "env": env} if env else text


def _variables_used(text: str, line: Line) -> dict[str, str] | None:
    """Return the Dockerfile's variables that a script reads, or None if one of them may be a secret."""
    names = dict.fromkeys(re.findall(r"\$\{?(\w+)", text))
    used = {name: line.variables[name] for name in names if line.variables.get(name)}
    if any(map(is_secret_name, names)) or any(WITHHELD in value for value in used.values()):
        return None
    return {name: value for name, value in used.items() if INHERITED not in value}
