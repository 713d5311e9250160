"""Applies the assembler rule to venvs, and reports each decision."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from imgprobe import files
from imgprobe.assembler import ask_triton, installations, ptxas, releases, selection, verdict
from imgprobe.assembler.entry import PtxasFile
from imgprobe.assembler.installations import Installation
from imgprobe.assembler.selection import Assembler, Mode, Slot
from imgprobe.cuda_libraries import cuda_major
from imgprobe.errors import BadInput
from imgprobe.findings import Finding, Status
from imgprobe.gpus import Gpu
from imgprobe.system import child, venvs
from imgprobe.system.toolkit import SPARE_PATH
from imgprobe.system.venvs import Venv
from imgprobe.versions import Version, show


def patch(
    folders: Sequence[str],
    gpus: Sequence[Gpu],
    mode: Mode,
    ptxas_file: str | None = None,
    everywhere: bool = False,
    spare_file: str | None = None,
) -> list[Finding]:
    """`spare_file` is copied into place, and used, only if a Triton has nothing else that knows its targets."""
    given, spare = _named(ptxas_file), _named(spare_file)
    for folder in folders:
        if os.path.isfile(folder):
            raise BadInput(f"{folder} is a file.", "Give --venv a venv's folder, or a folder of venvs.")
    findings = [
        _about(
            folder, "skip", "The folder contains no venv." if os.path.exists(folder) else "The folder does not exist."
        )
        for folder in folders
        if not venvs.find([folder])
    ]

    def on_broken(root: str, why: str) -> None:
        remedy = "Recreate the venv, for example with `uv sync`, then patch it again."
        findings.append(_about(root, "fail", f"Its Python or Triton does not run: {why}", remedy))

    for venv in venvs.inspect_all(venvs.find(folders), venvs.search(True) if everywhere else {}, on_broken):
        try:
            findings += _patch_venv(venv, gpus, mode, given, spare)
        except child.ChildFailed as error:
            on_broken(venv.root, str(error))
        except OSError as error:
            findings.append(_about(venv.root, "fail", f"It cannot be changed: {error}", "Patch it as its owner."))
    return findings or [_about("/", "skip", "No venv has Triton.")]


def _named(file: str | None) -> Assembler | None:
    assembler = None if file is None else ptxas.measure(file)
    if file is not None and not assembler:
        raise BadInput(f"{file} is not a ptxas that runs here.", "Give --ptxas a CUDA toolkit's bin/ptxas.")
    return assembler


def _installed(spare: Assembler) -> Assembler:
    if not os.path.exists(SPARE_PATH):
        os.makedirs(os.path.dirname(SPARE_PATH), exist_ok=True)
        with files.replacing(Path(SPARE_PATH)) as unfinished:
            shutil.copyfile(spare.path, unfinished)
            unfinished.chmod(0o755)
    return replace(spare, path=SPARE_PATH)


def _about(subject: str, status: Status, message: str, remedy: str | None = None) -> Finding:
    return Finding("patch.venv", status, None, "read", subject, message, remedy)


def _patch_venv(
    venv: Venv, gpus: Sequence[Gpu], mode: Mode, given: Assembler | None, spare: Assembler | None
) -> Iterator[Finding]:
    if not venv.has("triton") and not installations.forks(venv):
        yield _about(venv.root, "skip", "Triton is not installed.")
        return
    if venv.has("triton") and "triton" not in venv.folders:
        raise child.ChildFailed("its metadata is installed, but its files are not")
    toolkits = [given] if given else ptxas.discover(venv)
    if mode == "toolkit" and not toolkits:
        yield _about(venv.root, "fail", "No CUDA toolkit's ptxas was found.", "Name one with --ptxas.")
        return

    if venv.has("triton"):
        yield from _patch_triton(venv, installations.default(venv), gpus, mode, toolkits, spare)
    for fork in installations.forks(venv):
        try:
            yield from _patch_triton(venv, fork, gpus, mode, toolkits, spare)
        except child.ChildFailed as error:
            message = f"{fork.title} is a fork of Triton that does not run, so its ptxas was left as it was: {error}"
            remedy = f"If you use {fork.module}, fix that error and patch again."
            evidence = {"package": fork.distribution}
            yield Finding("patch.assembler", "warn", None, "read", fork.subject(venv), message, remedy, evidence)


def _patch_triton(
    venv: Venv,
    triton: Installation,
    gpus: Sequence[Gpu],
    mode: Mode,
    toolkits: Sequence[Assembler],
    spare: Assembler | None,
) -> Iterator[Finding]:
    subject = triton.subject(venv)
    entries = {name: PtxasFile(venv, name, triton) for name in releases.VARIABLES}
    slots = {name: entry.measure(()) for name, entry in entries.items()}
    offered = [each.version for each in (*toolkits, spare, *(slot.linked for slot in slots.values())) if each]
    names, accepted = ask_triton.ask(venv.python, triton.module, gpus, offered)
    for name in dict.fromkeys([*entries, *names]):
        entry = entries.get(name) or PtxasFile(venv, name, triton)
        targets = tuple(gpu for gpu, used in zip(gpus, names, strict=True) if used == name)
        if not targets and (mode == "auto" or not os.path.lexists(entry.path)):
            continue
        slot = replace(slots.get(name) or entry.measure(()), targets=targets)
        choice = selection.choose(mode, slot, toolkits, accepted.__contains__, cuda_major(venv.packages), spare)
        if spare and choice is spare:
            choice = _installed(spare)
        if choice and choice != (slot.linked or slot.bundled) and entry.is_shared:
            variable = releases.VARIABLES.get(name, "its environment variable")
            yield _about(
                venv.root,
                "fail",
                f"{entry.path.parent} leads outside the venv, so changing it would change other installations.",
                f"Install Triton into this venv, or set {variable}={choice.path}.",
            )
            continue
        changed = bool(choice and entry.point_at(choice))
        for gpu in targets or (None,):
            yield _decision(venv, triton, entry, slot, gpu, mode, choice, changed, toolkits, accepted)
        if choice and targets and (problem := verdict.overridden(name, choice)):
            message = f"{name} should be {show(choice.version)}, but {problem.message}"
            yield Finding("patch.variable", problem.status, None, "read", subject, message, problem.remedy)


def _decision(
    venv: Venv,
    triton: Installation,
    entry: PtxasFile,
    slot: Slot,
    gpu: Gpu | None,
    mode: Mode,
    choice: Assembler | None,
    changed: bool,
    toolkits: Sequence[Assembler],
    accepted: set[Version],
) -> Finding:
    came_with = show(slot.came_with) or "an unknown version"
    if choice is None:
        action = "is left as it was"
    elif choice == slot.bundled:
        action = f"{'goes back to' if changed else 'keeps'} it"
    else:
        action = f"{'now uses' if changed else 'already uses'} {show(choice.version)} from {choice.path}"
    message = f"{triton.title} came with {entry.name} {came_with} and {action}."
    if mode != "bundled" and (choice is None or choice == slot.bundled):
        message += "".join(
            f" The toolkit's {show(a.version)} {_why_not(a, slot, a.version in accepted)}." for a in toolkits[:1]
        )

    if choice:
        problem = verdict.judge(venv, gpu, choice, slot.came_with, triton)
    else:
        problem = verdict.nothing_to_give(mode, slot, verdict.reinstall(triton))
    if choice and gpu and triton.is_upstream and (not problem or problem.status != "fail"):
        problem = verdict.known_abort(triton.version, gpu) or problem
    return Finding(
        "patch.assembler",
        problem.status if problem else "pass",
        gpu.arch if gpu else None,
        "read",
        triton.subject(venv),
        f"{message} {problem.message}" if problem else message,
        problem.remedy if problem else None,
        {
            "package": triton.distribution,
            "triton_version": triton.version or "of unknown version",
            "entry": str(entry.path),
            "mode": mode,
            "changed": changed,
            "bundled_version": show(slot.came_with) or None,
            "toolkit_versions": [show(each.version) for each in toolkits],
            "ptxas": choice and (str(entry.path) if choice == slot.bundled else choice.path),
            "ptxas_version": choice and show(choice.version),
        },
    )


def _why_not(toolkit: Assembler, slot: Slot, accepted: bool) -> str:
    if not accepted:
        return "is one that this Triton refuses"
    if unknown := [gpu.sm for gpu in slot.targets if gpu not in toolkit.knows]:
        return f"does not know {', '.join(unknown)}"
    if toolkit.version <= slot.came_with:
        return "is older" if toolkit.version < slot.came_with else "is the same"
    return "could raise the driver that this CUDA 12 venv needs"
