"""From a Plan to the generated files of a build context. The same Plan always gives the same bytes."""

import io
import json
import re
import shlex
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import pyproject_hooks

from imgprobe import declarations, manifest, waivers
from imgprobe.errors import BadInput
from imgprobe.suggestions import did_you_mean
from imgtool import __version__, locks, resources, store
from imgtool.locks import File
from imgtool.plan import LAUNCHERS, NEWLINE, Pairs, Plan, PlannedVenv
from imgtool.plan.make import PatchPlan

_LIBRARY = "/opt/imgtool/lib"
_IN_IMAGE = {name: f"{_LIBRARY}/{name}" for name in ("imgtool_home.py", "imgtool_reads.py")}
_IN_IMAGE["imgprobe"] = "/usr/local/bin/imgprobe"
# Each venv's Python runs this as it starts.
STARTUP = f"""{_LIBRARY}
import imgtool_home
import os; "IMGPROBE_READS" in os.environ and __import__("imgtool_reads")
"""

# The base image's own would start workers with the system's Python, which does not see the venv.
_TORCHRUN = b'#!/bin/sh\nexec "$(dirname "$0")/python" -m torch.distributed.run "$@"\n'
# A venv has none, and Megatron-LM's Makefile asks it how this Python's extensions are named.
_PYTHON_CONFIG = b'#!/bin/sh\nexec "$(readlink -f "$(dirname "$0")/python")-config" "$@"\n'

BUILD_FRONTEND = "build_wheel.py"
_WIDTH = 80


class ContextFile(NamedTuple):
    content: bytes
    executable: bool = False


def render(plan: Plan, overrides: Mapping[str, str] | None = None) -> dict[str, ContextFile]:
    """Return the files by their paths. `overrides` are the project's own templates, by name."""
    dockerfile = _text("Dockerfile.j2", overrides or {}, plan=plan)
    if overrides:
        _require_new_keys(plan, dockerfile.decode())
    files = {"Dockerfile": ContextFile(dockerfile)}
    for path in filter(lambda each: each.is_file(), resources.RUNTIME.iterdir()):
        name = f"root{_IN_IMAGE[path.name]}" if path.name in _IN_IMAGE else f"tools/{path.name}"
        files[name] = ContextFile(path.read_bytes(), executable=not path.suffix)
    files[f"tools/{BUILD_FRONTEND}"] = ContextFile(zipped_build_frontend())
    for stage, part in plan.locks:
        for suffix, text in locks.install_lists(part.packages).items():
            files[f"locks/{stage}/{part.lock_name}{suffix}"] = ContextFile(text.encode())

    in_image = {f"{_LIBRARY}/{path}": source for path, source in resources.probe_sources().items()}
    for venv in plan.venvs:
        in_image[f"{venv.site_packages}/imgtool.pth"] = STARTUP.encode()
    in_image["/etc/profile.d/imgtool.sh"] = _login_script(plan).encode()
    if plan.commands:
        files[f"declarations{manifest.COMMANDS_PATH}"] = ContextFile(plan.commands.encode())
    if LAUNCHERS in plan.path:
        files[f"declarations{LAUNCHERS}/uv"] = files["tools/uv-launcher"]
    files.update({f"root{path}": ContextFile(content) for path, content in in_image.items()})
    files[f"declarations{declarations.PATH}"] = ContextFile(declarations.to_json(plan.declarations).encode())
    if plan.waivers:
        files[f"declarations{waivers.PATH}"] = ContextFile(waivers.to_json(each.rule for each in plan.waivers).encode())
    for name, text in plan.records.items():
        files[f"declarations/etc/imgtool/{name}"] = ContextFile(text.encode())
    for venv in plan.venvs:
        if venv.system_site_packages and "torch" not in venv.versions:
            files[f"root{venv.path}/bin/torchrun"] = ContextFile(_TORCHRUN, executable=True)
        if "megatron-core" in venv.versions:
            files[f"root{venv.path}/bin/python3-config"] = ContextFile(_PYTHON_CONFIG, executable=True)
    return dict(sorted(files.items()))


def _login_script(plan: Plan) -> str:
    first = shell_word(plan.path[0])
    folders = shell_word(":".join(filter(None, [dict(plan.env_prepend).get("PATH"), *plan.path])))
    return (
        "# Debian's /etc/profile resets PATH, and enroot starts a login shell.\n"
        f'case ":$PATH:" in *:{first}:*) ;; *) PATH={folders}:$PATH:/usr/local/nvidia/bin ;; esac\n'
    )


def _require_new_keys(plan: Plan, dockerfile: str) -> None:
    """A project's copy of an older template would leave these settings out without a word."""
    marks = {step.key: f"steps/{step.name}" for step in (*plan.system_steps, *plan.final_steps)}
    for build in plan.builds:
        if (build.files or build.patches) and not build.prebuilt:
            marks[f"packages.{build.package.name}"] = f"package-files/{build.name}"
        if build.prebuilt:
            marks["--wheels"] = f"prebuilt/{build.name}"
        if plan.build_base:
            marks["build-base"] = plan.build_base
    marks.update({"commands": " declarations/ /"} if plan.commands else {})
    marks.update({"steps.build": "steps/build-0"} if plan.kept else {})
    marks.update({"env-prepend": prepended(plan.env_prepend)} if plan.env_prepend else {})
    marks.update({"entrypoint": exec_form(plan.entrypoint)} if plan.entrypoint else {})
    marks.update({"cmd": exec_form(plan.cmd)} if plan.cmd not in ((), ("bash",)) else {})
    for key, mark in marks.items():
        if mark not in dockerfile:
            raise BadInput(
                f"The project's templates leave out `{key}`.",
                'Copy the built-in templates again, or include them as "imgtool/NAME".',
            )


def render_patch(patch: PatchPlan) -> dict[str, ContextFile]:
    files = {path: ContextFile(source) for path, source in resources.probe_sources().items()}
    return {"Dockerfile": ContextFile(_text("patch.j2", {}, patch=patch)), **files}


def _text(template: str, overrides: Mapping[str, str], **values: object) -> bytes:
    built_in = jinja2.FileSystemLoader(resources.TEMPLATES)
    names = built_in.list_templates()
    for name in overrides:
        if name not in names and not name.startswith("_"):
            raise BadInput(
                f"The template {name} replaces nothing: imgtool has no template of that name.",
                f"{did_you_mean(name, names)}If it is a new template for others to include, begin its name with _.",
            )
    compiled = store.cache_folder("templates", __version__)
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.DictLoader(overrides), jinja2.PrefixLoader({"imgtool": built_in}), built_in]
        ),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        bytecode_cache=None if overrides else jinja2.FileSystemBytecodeCache(str(compiled)),
    )
    environment.filters.update(
        sh=shell_word,
        words=shell_words,
        exec_form=exec_form,
        literal=literal,
        instruction=instruction,
        prepended=prepended,
        search_path=search_path,
        create_venv=_create_venv,
        create_venvs=_create_venvs,
        download=_download,
        own_mounts=_own_mounts,
    )
    # apt downloads as a user of its own, who must be able to read the bundle.
    environment.globals["secrets"] = "--mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc"
    environment.globals["tool"] = lambda name: f"--mount=type=bind,source=tools/{name},target=/tools/{name}"
    try:
        return environment.get_template(template).render(values).encode()
    except (jinja2.TemplateError, RecursionError) as error:
        if not overrides:
            raise
        where = f"{error.name}, line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else None
        raise BadInput(
            f"The templates cannot be rendered ({where or ', '.join(overrides)}): {type(error).__name__}: {error}.",
            'Fix the template. To add to a built-in one, include it as "imgtool/NAME".',
        ) from error


def _create_venv(venv: PlannedVenv) -> str:
    options = ["--system-site-packages"] if venv.system_site_packages else []
    words = shell_words([*options, venv.path])
    # If the base or a step has put something at this path, uv refuses, and the build's remedy names the key.
    return f'uv venv --no-clear --quiet --no-cache --no-config --python "$(readlink /opt/imgtool/python)" {words}'


def _create_venvs(venvs: Sequence[PlannedVenv]) -> str:
    """They are made where no wheel is yet, and are then copied above the wheels."""
    copy = f"cp -a --parents {shell_words([venv.path for venv in venvs])} /imgtool-layer/"
    return " \\\n    && ".join([*map(_create_venv, venvs), "mkdir /imgtool-layer", copy])


def _download(file: File) -> str:
    return shell_words(filter(None, (file.url, file.checksum)))


def _own_mounts(plan: Plan) -> str:
    mounts = [f"--mount=type=secret,id={name}" for name in plan.secrets]
    if plan.ssh:
        mounts.append("--mount=type=ssh")
    return "".join(f" \\\n    {mount}" for mount in mounts)


def zipped_build_frontend() -> bytes:
    """Return the archive. Its bytes are in the cache key of every compile, so it has no file times."""
    library = Path(pyproject_hooks.__file__).parent
    members = {"__main__.py": resources.RUNTIME / BUILD_FRONTEND}
    for path in sorted(library.rglob("*.py")):
        members[path.relative_to(library.parent).as_posix()] = path
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, path in members.items():
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    return content.getvalue()


def shell_word(text: str) -> str:
    return shlex.quote(_one_line(text))


def shell_words(texts: Iterable[str]) -> str:
    lines: list[str] = []
    for word in map(shell_word, texts):
        if lines and len(lines[-1]) + len(word) < _WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return " \\\n        ".join(lines)


def exec_form(texts: Iterable[str]) -> str:
    return json.dumps(list(texts))


def literal(text: str) -> str:
    return f'"{_escaped(_one_line(text))}"'


def instruction(pairs: Pairs, name: str) -> str:
    """Return an ENV or a LABEL with one value on each line, or nothing if there are no values."""
    if not pairs:
        return ""
    line_break = f"${{{NEWLINE}:?pass a line break in the build argument {NEWLINE}}}"
    values = []
    for key, value in pairs:
        lines = [_escaped(_one_line(line)) for line in value.split("\n")]
        values.append(f'{key}="{line_break.join(lines)}"')
    declaration = f"ARG {NEWLINE}\n" if any("\n" in value for _, value in pairs) else ""
    return f"{declaration}{name} " + (" \\\n" + " " * (len(name) + 1)).join(values)


def search_path(folders: Iterable[str]) -> str:
    return f'ENV PATH="{_escaped(_one_line(":".join(folders)))}:$PATH"'


def prepended(pairs: Pairs) -> str:
    """Return an ENV that puts each value before the old one. An empty entry would mean the working folder."""
    values = [f'{name}="{_escaped(_one_line(value))}${{{name}:+:${name}}}"' for name, value in pairs]
    return "ENV " + " \\\n    ".join(values)


def _escaped(text: str) -> str:
    return re.sub(r'([\\"$])', r"\\\1", text)


def _one_line(text: str) -> str:
    if re.search(r"[\0\n\r]", text):
        raise BadInput(f"A Dockerfile cannot contain the line break in {text!r}.", "Put the value on one line.")
    return text
