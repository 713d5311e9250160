"""Finds a project's Dockerfile, and reads its stages, with the variables and the files that each instruction sees."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from e2b_dockerfile_utils import DockerfileInstruction, ShellLex, parse_dockerfile_ast

from imgprobe import masking
from imgprobe.errors import BadInput
from imgprobe.suggestions import did_you_mean
from imgtool.config import config_file

# This stands for the value that a search path has in the base image.
INHERITED = "\x01"
# This stands for a value that must not be written, so that whatever is made from it is known too.
WITHHELD = "\x02"
_VERSION_OR_SWITCH = re.compile(r"(v|cu|py|sm_?)?\d{1,4}([.;, _-]\d{1,4}[af]?)*(\+PTX)?|(?i:true|false|on|off|yes|no)|")
_NAME = re.compile(r"(Dockerfile|Containerfile)([._-][\w.-]+)?|[\w.-]+\.[Dd]ockerfile")
_NOT_THE_IMAGE = re.compile(
    r"lint|docs?\b|example|test|rocm|amd\b|cpu|tpu|xpu|npu|third|3rd|dockerignore|devcontainer|\.(jinja2?|j2|in)$"
)
_NOT_THE_PROJECT = re.compile(r"\.(?!ci$|docker).*|node_modules|vendor|extern(al)?s?|site-packages")
_DEFAULT_SHELL = ("/bin/sh", "-c")
_LEVELS = 4
_LARGEST = 2**20


@dataclass(frozen=True)
class Line:
    instruction: DockerfileInstruction
    variables: Mapping[str, str]
    """These are the ARG and ENV values that are set before it."""
    workdir: str
    escape: str
    stage_number: int = 0
    shell: tuple[str, ...] = _DEFAULT_SHELL

    def expand(self, word: str) -> str | None:
        """Return the word as Docker reads it, or None if it needs a variable that only the base image knows."""
        try:
            kept, emptied = (
                ShellLex(self.escape, env=self.variables, skip_unset_env=keep).process_word(word)
                for keep in (True, False)
            )
        except ValueError:
            return None
        return kept if kept == emptied else None

    def pairs(self) -> Iterator[tuple[str, str | None]]:
        """Yield the names and values of an ENV or a LABEL."""
        words = self.instruction.args
        for name, value in zip(words[::3], words[1::3], strict=True):
            name = self.expand(name) or name
            own = Line(self.instruction, {name: INHERITED, **self.variables}, self.workdir, self.escape)
            yield name, own.expand(value)

    def flag(self, name: str) -> list[str]:
        values = [each.partition("=")[2] for each in self.instruction.flags if each.startswith(f"--{name}=")]
        return [self.expand(value) or value for value in values]


@dataclass(eq=False)
class Stage:
    name: str
    start: Line
    base: str | None
    """This is the image that the stage, or its first ancestor, starts from. It is None if an ARG has no value."""
    lines: list[Line] = field(default_factory=list)
    """These begin with the lines of its ancestors."""
    variables: dict[str, str] = field(default_factory=dict)
    workdir: str = "/"
    shell: tuple[str, ...] = _DEFAULT_SHELL


def find(folder: Path) -> list[Path]:
    """Return the project's Dockerfiles, with the likeliest one for a training image first."""
    found = []
    for parent, folders, files in os.walk(folder):
        depth = len(Path(parent).relative_to(folder).parts)
        # A submodule or a venv has another project's files.
        is_foreign = depth and (".git" in files or ".git" in folders or "pyvenv.cfg" in files)
        folders[:] = [
            x for x in folders if depth < _LEVELS - 1 and not is_foreign and not _NOT_THE_PROJECT.fullmatch(x)
        ]
        if is_foreign:
            continue
        found += [Path(parent, name) for name in files if _NAME.fullmatch(name) and Path(parent, name).is_file()]
    names = {path: path.relative_to(folder).as_posix().lower() for path in found}
    suited = [path for path in found if not _NOT_THE_IMAGE.search(names[path])]

    def rank(path: Path) -> tuple[bool, int, int, str]:
        """A longer name is usually that of a variant, such as Dockerfile-cloud."""
        for_gpu = re.search(r"cuda|gpu|train", names[path])
        return not for_gpu, len(path.parts), len(path.name), names[path]

    return sorted(suited, key=rank)


def stages(path: Path, build_args: Mapping[str, str], public: str = "") -> list[Stage]:
    """`public` is text that the project shares. A build argument whose value is a word of it is no secret."""
    if path.is_file() and path.stat().st_size > _LARGEST:
        raise BadInput(f"{path} is larger than 1 MiB.", "Give --dockerfile a Dockerfile.")
    try:
        text = config_file.read_text(path)
        parsed = parse_dockerfile_ast(text)
    except ValueError as error:
        raise BadInput(f"{path} cannot be parsed: {error}.", "Fix that line, or pass --no-dockerfile.") from None
    build_args = {name: _of_argument(name, value, text, public) for name, value in build_args.items()}
    found: list[Stage] = []
    outer = {"TARGETOS": "linux"}
    for instruction in parsed.instructions:
        stage = found[-1] if found and instruction.name != "FROM" else None
        variables = stage.variables if stage else outer
        workdir, shell = (stage.workdir, stage.shell) if stage else ("/", _DEFAULT_SHELL)
        line = Line(instruction, dict(variables), workdir, parsed.escape_token, len(found), shell)
        if instruction.name == "FROM" and instruction.args:
            found.append(_new_stage(line, found))
        elif instruction.name == "ARG":
            for name, has_default, default in (word.partition("=") for word in instruction.args):
                value = line.expand(default) if has_default else variables.get(name, outer.get(name, ""))
                # Docker gives the TARGET and BUILD arguments their values.
                if name in build_args or (value is not None and not re.match(r"(TARGET|BUILD)(ARCH|PLATFORM)", name)):
                    variables[name] = build_args.get(name, _unless_secret(name, value or ""))
        elif stage and instruction.name == "ENV":
            variables.update({name: _unless_secret(name, value) for name, value in line.pairs() if value is not None})
        elif stage and instruction.name == "WORKDIR" and instruction.args:
            stage.workdir = posixpath.normpath(posixpath.join(stage.workdir, line.expand(instruction.args[0]) or "."))
        elif stage and instruction.name == "SHELL" and instruction.json and instruction.args:
            stage.shell = tuple(instruction.args)
        if stage:
            stage.lines.append(line)
    if not found:
        raise BadInput(f"{path} has no FROM line.", "Give --dockerfile a Dockerfile, or pass --no-dockerfile.")
    return found


def _of_argument(name: str, value: str, text: str, public: str) -> str:
    """Any argument may be a secret, whatever its name, unless it is a version, names an image, or is public anyway."""
    names_image = re.search(rf"(?im)^\s*FROM\s.*\$\{{?{re.escape(name)}\b", text)
    is_public = set(value.split(",")) <= set(re.findall(r"[\w.-]+", f"{text} {public}"))
    if names_image or is_public or _VERSION_OR_SWITCH.fullmatch(value):
        return _unless_secret(name, value)
    return _withheld(value)


def _unless_secret(name: str, value: str) -> str:
    return _withheld(value) if masking.is_secret(name, value) else value


def _withheld(value: str) -> str:
    # The same secret may be spelt out elsewhere. A plain word, such as postgres, would be found in too much else.
    if not re.fullmatch(r"[a-z]{,10}", value):
        masking.register(value)
    return WITHHELD


def _new_stage(line: Line, earlier: list[Stage]) -> Stage:
    words = line.instruction.args
    name, base = words[2].lower() if len(words) > 2 else str(len(earlier)), line.expand(words[0]) or None
    if parent := named(earlier, base or ""):
        return replace(parent, name=name, lines=[*parent.lines], variables=dict(parent.variables))
    return Stage(name, line, base)


def named(found: list[Stage], name: str) -> Stage | None:
    return next((stage for number, stage in enumerate(found) if name.lower() in (stage.name, str(number))), None)


def target(found: list[Stage], name: str) -> Stage:
    if stage := named(found, name):
        return stage
    names = [each.name for each in found]
    raise BadInput(f"The Dockerfile has no stage {name}.", f"{did_you_mean(name, names)}It has {', '.join(names)}.")


@dataclass(frozen=True)
class Copy:
    line: Line
    source: str
    """This is a path from the project's folder."""
    place: str
    """This is its path in the image."""
    is_folder: bool


def copies_of_line(line: Line, folder: Path, dockerfile: Path) -> list[Copy] | None:
    """Return what a COPY or an ADD takes from the project, or None if it takes something that is not there."""
    words = [line.expand(word) for word in line.instruction.args]
    if len(words) < 2 or None in words or line.instruction.heredocs:
        return None
    *sources, destination = map(str, words)
    place, found = posixpath.join(line.workdir, destination), []
    for source in sources:
        paths = _matches(source, folder, dockerfile)
        if not paths:
            return None
        for path in paths:
            into = destination.endswith(("/", ".")) or len(sources) > 1 or len(paths) > 1
            inside = posixpath.join(place, path.name) if into and not path.is_dir() else place
            found.append(Copy(line, path.relative_to(folder).as_posix(), posixpath.normpath(inside), path.is_dir()))
    return found


def copies_of_mounts(line: Line, folder: Path, dockerfile: Path) -> Iterator[Copy]:
    for mount in map(mount_options, line.flag("mount")):
        place = mount.get("target") or mount.get("dst") or mount.get("destination")
        if mount.get("type", "bind") == "bind" and "from" not in mount and place:
            for path in _matches(mount.get("source") or mount.get("src") or ".", folder, dockerfile):
                inside = posixpath.normpath(posixpath.join(line.workdir, place))
                yield Copy(line, path.relative_to(folder).as_posix(), inside, path.is_dir())


def is_projects_folder(word: str, line: Line, copies: Sequence[Copy], folder: Path) -> bool:
    """A Dockerfile may copy only the files that declare the packages, so that its layer stays cached."""
    declaring = (source_of(f"{word}/{name}", line, copies, folder) == name for name in ("pyproject.toml", "setup.py"))
    return source_of(word, line, copies, folder) == "." or any(declaring)


def mount_options(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (each.partition("=") for each in text.split(","))}


def source_of(word: str, line: Line, copies: Sequence[Copy], folder: Path) -> str | None:
    """Return the project's own path for a path that a command names."""
    path = posixpath.normpath(posixpath.join(line.workdir, word))
    for copy in reversed(copies):
        if path == copy.place:
            return copy.source
        if copy.is_folder and path.startswith(f"{copy.place.rstrip('/')}/"):
            source = posixpath.normpath(posixpath.join(copy.source, posixpath.relpath(path, copy.place)))
            if (folder / source).exists():
                return source
    return None


def _matches(source: str, folder: Path, dockerfile: Path) -> list[Path]:
    """A Dockerfile does not say what its context is, so the project is tried, and then the folders above the file."""
    pattern = posixpath.normpath(source.lstrip("/") or ".")
    if pattern.startswith("..") or "://" in source:
        return []
    if pattern == ".":
        return [folder]
    contexts = [parent for parent in dockerfile.parents if parent.is_relative_to(folder)]
    for context in [folder, *contexts]:
        if paths := sorted(context.glob(pattern.replace("**", "*"))):
            return paths
    return []
