"""torch, Triton, Transformer Engine and Megatron-Core load together, for the user who is running them."""

from __future__ import annotations

import getpass
import importlib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from imgprobe.cuda_libraries import family_of
from imgprobe.declarations import Declarations
from imgprobe.harness.steps import Outcome, Step, StepFailed
from imgprobe.system.venvs import LIBRARIES, Venv

# The module that loads a library's compiled parts, and a name that only the real one has.
_PROOF = {
    "torch": ("torch", "Tensor"),
    "triton": ("triton", "jit"),
    "transformer_engine": ("transformer_engine.pytorch", "Linear"),
    "megatron.core": ("megatron.core", "parallel_state"),
}


def torch_steps(venv: Venv, declared: Declarations) -> Iterator[Step]:
    if venv.has("torch"):
        yield _step(venv, "torch", declared)


def other_steps(venv: Venv, declared: Declarations) -> Iterator[Step]:
    present = [library for library in LIBRARIES if venv.has(library)]
    if not present:
        yield Step.settled("imports.installed", None, Outcome(f"None of {', '.join(LIBRARIES)} is installed.", "skip"))
        return
    yield from (_step(venv, library, declared) for library in present if library != "torch")
    if venv.has("torch"):
        remedy = "Take the other copy off LD_LIBRARY_PATH and out of ld.so.conf, or remove it."
        yield Step("imports.libraries", None, "ran", "Listing what is loaded", remedy, _one_copy_of_each)
    yield Step("imports.user", None, "read", "Looking up the user", "Set HOME and USER.", _user)


def _step(venv: Venv, library: str, declared: Declarations) -> Step:
    id = f"imports.{library.replace('_', '-').replace('.', '-')}"
    if declared.skips(library):
        return Step.settled(id, None, Outcome(f"{library} is listed in [imports] skip.", "skip"))
    remedy = (
        f"Reinstall {LIBRARIES[library][0]} with its dependencies, built for this torch. "
        "If the venv links into uv's cache, that cache must be present and readable."
    )
    return Step(id, None, "ran", f"Importing {_PROOF[library][0]}", remedy, partial(_load, venv, library))


def _load(venv: Venv, library: str) -> Outcome:
    name, attribute = _PROOF[library]
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError) as error:
        if "libcuda.so.1: cannot open" in str(error):
            return Outcome(f"{name} needs the NVIDIA driver merely to load, and none is present.", "skip")
        raise
    if getattr(module, "__file__", None) is None or not hasattr(module, attribute):
        raise StepFailed(f"it is an empty package, with no `{attribute}`; its files are missing or unreadable")
    version = venv.version(library) or str(getattr(module, "__version__", "of unknown version"))
    evidence = {"version": version, "file": module.__file__}
    if library == "torch":
        evidence["cuda"] = module.version.cuda
        if not module.version.cuda:
            return Outcome(
                f"torch {version} was built without CUDA.", "fail", evidence, "Install a CUDA build of torch."
            )
    return Outcome(f"{name} {version} loads.", evidence=evidence)


def _one_copy_of_each() -> Outcome:
    """cuDNN, cuBLAS and NCCL are each several files, which fail in obscure ways unless they are of one release."""
    folders: dict[str, set[str]] = {}
    for folder, name in re.findall(r" (/.*)/(lib[^/ \n]+)$", Path("/proc/self/maps").read_text(), re.MULTILINE):
        if library := family_of(name):
            folders.setdefault(f"{library.name} {library.major}", set()).add(folder)
    evidence = {family: sorted(found) for family, found in sorted(folders.items())}
    mixed = [f"{family} is loaded from both {' and '.join(found)}." for family, found in evidence.items() if found[1:]]
    if mixed or not folders:
        return Outcome(" ".join(mixed) or "No cuDNN, cuBLAS or NCCL is loaded.", "fail" if mixed else "skip", evidence)
    return Outcome(f"Each of {', '.join(evidence)} is loaded from one folder.", evidence=evidence)


def _user() -> Outcome:
    """Triton keeps its cache under the home folder, and torch names its own after the user."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    lacks = [] if os.access(home, os.W_OK | os.X_OK) else [f"cannot write to the home folder {home}"]
    try:
        getpass.getuser()
    except (KeyError, OSError):
        lacks.append("has no name")
    evidence = {"uid": os.getuid(), "home": home}
    if lacks:
        message = f"User {os.getuid()} {' and '.join(lacks)}, which Triton's and torch's caches need by default."
        return Outcome(message, "warn", evidence, "Set HOME to a writable folder, and USER to any name.")
    return Outcome(f"User {os.getuid()} has a name and a writable home folder.", evidence=evidence)
