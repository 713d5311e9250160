"""Finds the command that trains, so that `init` can propose it as the job that every build simulates."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from imgprobe import masking
from imgtool.config import pyproject
from imgtool.migration import draft

_TRAINS = re.compile(r"(^|[/._-])((pre|post)?train(ing|er)?|fine_?tune|sft)($|[/._-])", re.IGNORECASE)
_ONLY_PREPARES = re.compile(r"tok(en)?|data|prepare|download|convert|eval|test|util", re.IGNORECASE)
_LAUNCHER = re.compile(r"(torchrun|python[\d.]* -m torch\.distributed\.\w+) ")
_OTHER_LAUNCHER = re.compile(r"(accelerate launch|deepspeed) ")
_PYTHON = re.compile(r"python[\d.]* ")
# The launcher's own options name other nodes, for which one container would wait for ever.
_TORCHRUN = ("torchrun", "--nproc-per-node", "gpu", "--master-addr", "127.0.0.1")
_NEEDS_RANKS = re.compile(r"init_process_group|init_device_mesh|destroy_process_group|LOCAL_RANK")
_WITH_COMMANDS = ("README.md", "Makefile", "*.sh", "*.sbatch", "*.slurm", "scripts/*.sh")
_SCRIPTS = ("*.py", "scripts/*.py", "src/*.py", "*/train.py", "src/*/train.py")
_LARGEST = 2**20

_ABOUT = """
# The training job, which is run on a simulated GPU for this many optimizer steps, with no network. It is a guess from
# {origin}. Give it a small model, and data that the image has. Then delete its waivers, so that it can fail a build.
"""
_REASON = "`imgtool init` guessed this command, and nobody has confirmed it yet."


def proposal(folder: Path, keys: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the command, and the end of a config that runs it. A guess must not fail a build, so it is waived."""
    for origin, words in _candidates(folder, keys):
        if not masking.has_secret(shlex.join(words)) and all(map(str.isprintable, words)):
            table = {"run": words, "gpu": True, "steps": 3, "env": {"WANDB_MODE": "disabled"}}
            text = f"{_ABOUT.format(origin=ascii(origin)[1:-1])}[commands.train]\n{draft.toml_pairs(table)}"
            for id in ("simulate.commands.train", "commands.train"):
                text += f"\n[[waive]]\n{draft.toml_pairs({'id': id, 'reason': _REASON})}"
            return shlex.join(words), text
    return None


def _candidates(folder: Path, keys: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """The likeliest comes first."""
    declared = pyproject.read(folder).table("project", "scripts")
    programs = sorted((name for name in declared if _is_for_training(name)), key=len)
    entrypoint, cmd = keys.get("entrypoint", []), keys.get("cmd", [])
    for words in ([*entrypoint, *cmd], cmd):
        line = words[2] if len(words) > 2 and words[0].endswith("sh") and words[1] == "-c" else shlex.join(words)
        line = line.replace(f"{keys.get('source', '/opt/project')}/", "")
        if found := _job(line, folder, programs) or _shell_script(line, folder):
            yield "the Dockerfile", found
    for path in _files(folder, _WITH_COMMANDS):
        for line in _text(path).replace("\\\n", " ").splitlines():
            if found := _job(line, folder, programs):
                yield path.relative_to(folder).as_posix(), found
    yield from (("the project's scripts", [name]) for name in programs)
    for path in _files(folder, _SCRIPTS):
        name = path.relative_to(folder).as_posix()
        # A module that only defines things would end at once, and pass.
        if _is_for_training(name) and ("__main__" in _text(path) or re.search(r"\.backward\(", _text(path))):
            in_package = path.with_name("__init__.py").is_file() and path.parent not in (folder, folder / "src")
            target = ["-m", name.removeprefix("src/")[:-3].replace("/", ".")] if in_package else [name]
            yield name, [*(_TORCHRUN if _NEEDS_RANKS.search(_text(path)) else ["python"]), *target]


def _job(line: str, folder: Path, programs: Sequence[str]) -> list[str] | None:
    """Return the words of a line that starts the project's own training code, and needs nothing from a shell."""
    line = re.sub(r"^\s*(\$ |@)?(exec |srun )?(\w+=\S* +)*(uv run (--\S+ )*)?", "", line)
    launcher = _LAUNCHER.match(line) or _OTHER_LAUNCHER.match(line)
    try:
        words = shlex.split(line.removeprefix(launcher[0] if launcher else ""), comments=True)
    except ValueError:
        return None
    if launcher or _PYTHON.match(line):
        start = next((at for at, word in enumerate(words) if word == "-m" or word.endswith(".py")), len(words))
        words = [word for word in words[start:] if word != "$@"]
        if not _is_own_training_code(words, folder):
            return None
        is_other = launcher and launcher.re is _OTHER_LAUNCHER
        words = [*(launcher[1].split() if launcher and is_other else _TORCHRUN if launcher else ["python"]), *words]
    elif not words or words[0] not in programs:
        return None
    # A README often shows a command with a made-up file's name.
    settings = (word.rpartition("=")[2] for word in words if word.endswith((".yaml", ".toml", ".json")))
    if not all(os.path.exists(folder / name) for name in settings):
        return None
    return None if re.search(r"[$`<>|;&]|\.\.\.|--help", " ".join(words)) else words


def _is_own_training_code(words: Sequence[str], folder: Path) -> bool:
    if len(words) > 1 and words[0] == "-m":
        stem = words[1].replace(".", "/")
        names = [f"{top}{stem}{end}" for top in ("", "src/") for end in (".py", "/__main__.py")]
    else:
        names = list(words[:1])
    return any(
        _is_for_training(name) and not name.startswith(("/", "..")) and (folder / name).is_file() for name in names
    )


def _shell_script(line: str, folder: Path) -> list[str] | None:
    named = re.fullmatch(r"(?:(?:/bin/)?(?:ba)?sh )?([\w./-]+\.sh)((?: [\w./=-]+)*)", line)
    return ["bash", named[1], *named[2].split()] if named and _is_own_training_code([named[1]], folder) else None


def _is_for_training(name: str) -> bool:
    return bool(_TRAINS.search(name.removesuffix("/__main__.py").rpartition("/")[2])) and not _ONLY_PREPARES.search(
        name
    )


def _files(folder: Path, patterns: Sequence[str]) -> Iterator[Path]:
    for pattern in patterns:
        paths = (path for path in folder.glob(pattern) if path.is_file() and path.stat().st_size < _LARGEST)
        yield from sorted(paths, key=lambda path: (len(path.name), path))


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace")
