"""Goes through a hand-written Dockerfile for `imgtool init`, and gives each instruction a config key or lists it."""

import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from imgprobe import masking
from imgtool.migration import dockerfile, environment_lines, shell_script
from imgtool.migration.dockerfile import Copy, Line, Stage
from imgtool.migration.draft import REQUIREMENTS_FILE, Draft
from imgtool.migration.run_lines import RunLines

_WITHOUT_APT = re.compile(r"alpine|ubi\d|rocky|centos|alma|fedora|amazonlinux|manylinux|distroless|^scratch$")
_PYTHON = re.compile(r"(?:\bpython:?|python install |\bpython==?|--python[ =]|PYTHON(?:_VERSION)?=)(3\.1\d)\b")
_DECLARES_PACKAGES = re.compile(r"pyproject\.toml|uv\.lock|setup\.(py|cfg)|README.*|.*requirements.*|\.python-version")
_AT_RUN_TIME = ("VOLUME", "STOPSIGNAL", "HEALTHCHECK", "ONBUILD")


def default_target(stages: list[Stage]) -> Stage:
    """Return the last stage that has the project's packages. Later ones often only export a cache."""
    images = [each for each in stages if each.base != "scratch"]
    return next((each for each in reversed(images) if _installs(each) or _builder(each, stages)), stages[-1])


def _installs(stage: Stage) -> bool:
    lines = (line for line in stage.lines if line.instruction.name == "RUN")
    return any(shell_script.installs_packages(command) for line in lines for command in shell_script.commands(line))


def _builder(stage: Stage, stages: list[Stage]) -> Stage | None:
    """Return the stage that installs the packages, if this one only copies them."""
    names = [name for line in stage.lines for name in line.flag("from")]
    found = [each for name in dict.fromkeys(names) if (each := dockerfile.named(stages, name)) and _installs(each)]
    return min(found, key=lambda each: len(each.lines)) if found and not _installs(stage) else None


class Placement:
    def __init__(self, folder: Path, path: Path, stages: list[Stage], default_groups: list[str]) -> None:
        self._folder, self._path, self._stages = folder.resolve(), path.resolve(), stages
        self._draft = Draft()
        self._cmd_stage = 0
        self._runs = RunLines(self._draft, self._folder, default_groups, has_user=False)

    def draft(self, stage: Stage) -> Draft:
        builder = _builder(stage, self._stages)
        own = {id(line) for line in stage.lines}
        building = [line for line in builder.lines if id(line) not in own] if builder else []
        lines = [*building, *stage.lines]
        self._place_base(stage, "base")
        if builder and builder.base != stage.base:
            self._place_base(builder, "build-base")
        self._place_python(stage, builder or stage, lines)
        self._place_source(stage, building)
        self._place_user(stage)
        for line in building:
            self._place(line, True, builder)
        self._runs.has_installed = False
        for line in stage.lines:
            self._place(line, False, builder)
        self._place_copies(stage.lines)
        self._place_venvs(stage, builder or stage)
        keys = self._draft.keys
        if apt := [each for each in keys.pop("build-apt", ()) if each not in keys.get("apt", ())]:
            keys["build-apt"] = apt
        self._draft.leftovers.sort(key=lambda each: each.number)
        return self._draft

    def _place_base(self, stage: Stage, key: str) -> None:
        if stage.base is None:
            self._draft.leave(stage.start, f"Set `{key}`, or give `init` the ARG's value with --build-arg.")
        elif _WITHOUT_APT.search(stage.base):
            self._draft.leave(stage.start, f"Set `{key}` to the Debian or Ubuntu form of this image, which has apt.")
        else:
            self._draft.put(stage.start, (key,), stage.base)

    def _place_python(self, stage: Stage, installing: Stage, lines: Sequence[Line]) -> None:
        variables = {**installing.variables, **stage.variables}
        texts = [f"{name}={value}" for name, value in variables.items() if re.fullmatch(r"(UV_)?PYTHON.*", name)]
        texts += [stage.base or "", *(line.instruction.original for line in lines)]
        if found := _PYTHON.search("\n".join(texts)):
            self._draft.put(stage.start, ("python",), found[1])

    def _copies(self, line: Line) -> list[Copy] | None:
        if line.instruction.name not in ("COPY", "ADD"):
            return None
        for name in line.flag("from"):
            # An empty stage that is given the project by ADD or --build-context stands for the project.
            other = dockerfile.named(self._stages, name)
            if not other or other.base != "scratch":
                return None
        return dockerfile.copies_of_line(line, self._folder, self._path)

    def _place_source(self, stage: Stage, building: Sequence[Line]) -> None:
        """The project is where most of its files keep their relative paths, unless only a builder has that folder."""
        roots: Counter[str] = Counter()
        taken = [f"{word}/" for line in stage.lines if line.flag("from") for word in line.instruction.args[:-1]]
        for line in (*building, *stage.lines):
            for copy in self._copies(line) or ():
                root = copy.place.removesuffix(f"/{copy.source}")
                is_kept = line not in building or any(root in word or f"{root}/".startswith(word) for word in taken)
                if is_kept and copy.source == ".":
                    roots[root] += 100
                elif is_kept and root != copy.place and "requirements" not in copy.source:
                    roots[root] += 1
        root = roots.most_common(1)[0][0] if roots else stage.workdir
        if root not in ("", "/"):
            self._draft.put(stage.start, ("source",), root)
        moves = [line for line in stage.lines if line.instruction.name == "WORKDIR"]
        if moves and stage.workdir != root:
            self._draft.leave(moves[-1], "Containers start in `source`. Change folder in `entrypoint` if you must.")

    def _place_user(self, stage: Stage) -> None:
        for line in [each for each in stage.lines if each.instruction.name == "USER"][-1:]:
            user = line.expand(" ".join(line.instruction.args))
            if user not in ("root", "0", "root:root", "0:0"):
                self._draft.put(line, ("user",), user or "")
                self._runs.has_user = "user" in self._draft.keys

    def _place(self, line: Line, only_compiles: bool, builder: Stage | None) -> None:
        kind, draft = line.instruction.name, self._draft
        if kind == "RUN":
            self._runs.copied += dockerfile.copies_of_mounts(line, self._folder, self._path)
            self._runs.place(line, only_compiles)
        elif kind == "ENV":
            for name, value in line.pairs():
                environment_lines.place(draft, line, name, value, "build-env" if only_compiles else "env")
                if not only_compiles and not self._runs.has_installed and environment_lines.is_for_compiles(name):
                    environment_lines.place(draft, line, name, value, "build-env")
        elif kind == "ARG":
            for name, _, default in (word.partition("=") for word in line.instruction.args):
                if masking.is_secret_name(name):
                    entry = f'{name.lower()} = {{ env = "{name}" }}'
                    draft.leave(line, f"If a step needs it, add `{entry}` to `[secrets]`.", f"ARG {name}")
                elif name.endswith(("_VERSION", "_SHA", "_REF")):
                    continue
                elif default and (environment_lines.is_for_compiles(name) or name == "TORCH_CUDA_ARCH_LIST"):
                    environment_lines.place(draft, line, name, line.expand(default), "build-env")
        elif kind in ("COPY", "ADD"):
            self._note_copy(line, builder)
        elif only_compiles or kind in ("USER", "WORKDIR", "SHELL"):
            return
        elif kind in ("LABEL", "MAINTAINER"):
            pairs = line.pairs() if kind == "LABEL" else [("maintainer", " ".join(line.instruction.args))]
            for name, value in pairs:
                if not value or "<unknown>" in value or masking.is_secret(name, value):
                    draft.leave(
                        line, "Give it a value in `[labels]`. imgtool labels the git revision.", f"LABEL {name}"
                    )
                else:
                    draft.put(line, ("labels", name), value)
        elif kind in ("ENTRYPOINT", "CMD"):
            self._place_command(line, kind.lower())
        elif kind == "EXPOSE":
            for word in line.instruction.args:
                if port := re.fullmatch(r"(\d+)(?:/tcp)?|\d+/udp", line.expand(word) or ""):
                    draft.add(line, ("run", "ports"), int(port[1]) if port[1] else port[0])
                else:
                    draft.leave(line, "List each port in `[run] ports`.")
        elif kind in _AT_RUN_TIME:
            draft.leave(line, "No key sets this. Give it when the container starts, or add it with `templates`.")
        else:
            draft.leave(line, "This is not an instruction of Docker's, so no key takes it.")

    def _place_command(self, line: Line, key: str) -> None:
        """An ENTRYPOINT drops the CMD of an earlier stage, and keeps one of its own."""
        if key == "cmd":
            self._cmd_stage = line.stage_number
        elif self._cmd_stage != line.stage_number:
            self._draft.keys.pop("cmd", None)
        self._draft.keys.pop(key, None)
        if words := line.instruction.args if line.instruction.json else [*line.shell, *line.instruction.args]:
            self._draft.put(line, (key,), words)

    def _note_copy(self, line: Line, builder: Stage | None) -> None:
        origin, text = "".join(line.flag("from")), line.instruction.original
        if found := self._copies(line):
            self._runs.copied += found
        elif re.search(r"astral(-sh|\.sh)/uv", text):
            return
        elif origin:
            homes = [self._draft.keys.get("source") or "\0", "venv", "conda", "site-packages", "/wheels"]
            is_installed = builder and dockerfile.named(self._stages, origin) is builder
            if is_installed and any(home in word for word in line.instruction.args[:1] for home in homes):
                self._runs.has_installed = True
            else:
                advice = "Make these files in `[steps] build`, and name them in its `keep`, or in `[steps] system`."
                self._leave_copy(line, advice)
        else:
            self._leave_copy(line, "This is not in the project's folder. Fetch or write it in `[steps] system`.")

    def _leave_copy(self, line: Line, advice: str) -> None:
        self._draft.leave(line, advice)
        for word in line.instruction.args[-1:]:
            place = posixpath.normpath(posixpath.join(line.workdir, line.expand(word) or word))
            if place not in ("/", self._draft.keys.get("source")):
                self._runs.missing.append(place)

    def _place_copies(self, lines: Sequence[Line]) -> None:
        """A file that goes outside the project's folder, and that no RUN uses, is copied there by a step."""
        runs = [line.instruction for line in lines if line.instruction.name == "RUN"]
        scripts = " ".join(part for run in runs for part in [run.original, *(each.content for each in run.heredocs)])
        started = str([self._draft.keys.get(key) for key in ("entrypoint", "cmd")])
        final = str(self._draft.keys.get("steps", {}).get("final"))
        root = self._draft.keys.get("source", "/opt/project")
        steps = []
        for copy in (each for each in self._runs.copied if each.line in lines):
            name = posixpath.basename(copy.place)
            in_place = copy.place == posixpath.normpath(posixpath.join(root, copy.source))
            is_used = not copy.is_folder and name in scripts and name not in started and copy.place not in final
            if in_place or is_used or copy.line.instruction.name == "RUN" or _DECLARES_PACKAGES.fullmatch(name):
                continue
            if copy.source == "." or (copy.line.instruction.name == "ADD" and re.search(r"\.t(ar|gz)", copy.source)):
                self._draft.leave(copy.line, "The project's files go to `source`. Move them in `[steps] final`.")
                continue
            source, place = shlex.quote(f"./{copy.source}"), shlex.quote(copy.place)
            command = f"mkdir -p {place} && cp -aT" if copy.is_folder else "install -D"
            steps.append((copy.line, f"{command} {source} {place}"))
        later = self._draft.keys.get("steps", {}).pop("final", [])
        for line, step in [*steps, *((lines[-1], each) for each in later)]:
            self._draft.add(line, ("steps", "final"), step)

    def _place_venvs(self, stage: Stage, installing: Stage) -> None:
        runs = self._runs
        tables: dict[str, dict[str, Any]] = {}
        for _, table in reversed(runs.syncs):
            extras, others = set(table.get("extras", ())), list(tables.values())
            # An earlier `uv sync` of the same extras only fills a layer.
            if not any(extras <= set(other.get("extras", ())) or other.get("all-extras") for other in others):
                tables["-".join(sorted(extras)) if tables else "default"] = table
        if not (self._folder / "uv.lock").is_file() and (not tables or runs.requirements or self._draft.requirements):
            if tables and "." not in runs.requirements:
                runs.requirements.insert(0, ".")
            # A script may install the requirements files that were copied.
            copied = [each.source for each in runs.copied if re.search(r"requirements[^/]*\.txt$", each.source)]
            if self._draft.requirements:
                runs.requirements.append(REQUIREMENTS_FILE)
            if files := runs.requirements or list(dict.fromkeys(copied)):
                tables["default"] = {"requirements": files, **tables.get("default", {})}
        if runs.extras:
            tables.setdefault("default", {}).setdefault("extras", []).extend(dict.fromkeys(runs.extras))
        path = installing.variables.get("UV_PROJECT_ENVIRONMENT") or stage.variables.get("VIRTUAL_ENV")
        if path and path != "/opt/venv" and not path.startswith("/usr"):
            tables["default"] = {"path": path, **tables.get("default", {})}
        for name, table in tables.items():
            self._draft.put(runs.syncs[-1][0] if runs.syncs else stage.start, ("venvs", name), table)
