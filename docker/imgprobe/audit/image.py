"""Faults of an image as a whole: the driver's way in, what is on its search paths, and what launchers need."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence

from imgprobe import versions
from imgprobe.audit.loader import Loader
from imgprobe.audit.survey import Survey
from imgprobe.audit.tree import Tree
from imgprobe.findings import Finding, Status
from imgprobe.versions import Version, show

_SETS_UP = re.compile(r"/activate\b|\b(conda|mamba) (run|activate)\b|\buv run\b|\b(LD_LIBRARY_|PYTHON)?PATH=")


def _finding(name: str, status: Status, subject: str, message: str, remedy: str) -> Finding:
    return Finding(f"audit.{name}", status, None, "read", subject, message, remedy)


def driver_libraries(tree: Tree, loader: Loader, driver: Version | None) -> Iterator[Finding]:
    for folder in loader.search_path:
        for path in (f"{folder}/libcuda.so.1", f"{folder}/libcuda.so"):
            if not (found := tree.stat(path)):
                continue
            real = tree.resolve(path)
            if not found.st_size or "/stubs/" in real:
                kind = "a stub" if found.st_size else "empty"
                message = f"It is {kind}, and is on the library search path, where it can be taken for the driver."
                remedy = (
                    "Remove it, or take its folder off LD_LIBRARY_PATH and ld.so.conf. LIBRARY_PATH serves linking."
                )
                yield _finding("driver-stub", "fail", path, message, remedy)
                return
            if "/compat" in real:
                version = versions.parse(real.rpartition(".so.")[2])
                if not driver or version < driver:
                    message = f"cuda-compat's driver {show(version)} is on the search path, and hides any newer one"
                    message += f", such as this {show(driver)}." if driver else "."
                    remedy = "Take it off LD_LIBRARY_PATH and ld.so.conf. The container runtime adds it where it helps."
                    yield _finding("cuda-compat", "fail" if driver else "warn", path, message, remedy)
                return


def nccl_plugins(survey: Survey, loader: Loader, env: Mapping[str, str]) -> Iterator[Finding]:
    present = [each.path for each in survey.libraries if posixpath.basename(each.path).startswith("libnccl-net")]
    reachable = any(name.startswith("libnccl-net") for x in loader.search_path for name in survey.tree.names(x))
    if present and not reachable and not env.get("NCCL_NET_PLUGIN", "").startswith(("/", "none")):
        message = "This NCCL network plugin is off the library search path, so NCCL will silently do without it."
        yield _finding("nccl-plugin", "warn", present[0], message, "Add its folder to ld.so.conf or LD_LIBRARY_PATH.")


def _which(tree: Tree, env: Mapping[str, str], *names: str) -> str | None:
    paths = (
        f"{folder}/{name}" for folder in env.get("PATH", "").split(":") if folder.startswith("/") for name in names
    )
    return next((path for path in paths if tree.identity(path)), None)


def _environment_of(tree: Tree, python: str) -> str:
    """A venv is known by its folder, since its Python is a link to the system's."""
    prefix = posixpath.dirname(posixpath.dirname(python))
    return tree.resolve(prefix if tree.stat(f"{prefix}/pyvenv.cfg") else python)


def torchrun(tree: Tree, env: Mapping[str, str]) -> Iterator[Finding]:
    script, python = _which(tree, env, "torchrun"), _which(tree, env, "python", "python3")
    named = re.search(r"""(?:#! *|'''exec' ["']?)(/[^\s"']*/python[0-9.]*)""", tree.text(script or "", 1024))
    if not (script and python and named):
        return
    if not tree.stat(named[1]) or _environment_of(tree, named[1]) != _environment_of(tree, python):
        message = f"It starts workers with {named[1]}, which does not see the packages of {python}."
        yield _finding(
            "torchrun",
            "fail",
            script,
            message,
            "Use `python -m torch.distributed.run`, or wrap that in the venv's bin/torchrun.",
        )


def launchers(tree: Tree, subject: str, env: Mapping[str, str], entrypoint: Sequence[str]) -> Iterator[Finding]:
    capabilities = env.get("NVIDIA_DRIVER_CAPABILITIES", "").split(",")
    if env.get("NVIDIA_VISIBLE_DEVICES", "void") in ("", "void", "none") or not {"all", "compute"} & set(capabilities):
        message = "Its environment does not ask for a GPU and the compute driver, so enroot and pyxis will inject none."
        remedy = "Set NVIDIA_VISIBLE_DEVICES=all and NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        yield _finding("enroot", "warn", subject, message, remedy)
    paths = (word if word.startswith("/") else _which(tree, env, word) for word in entrypoint)
    scripts = (tree.text(path, 2**16) for path in paths if path)
    if found := _SETS_UP.search(" ".join([*entrypoint, *(text for text in scripts if "\0" not in text)])):
        message = f"Its entrypoint sets up the environment ({found[0].strip('/')}), and pyxis skips entrypoints."
        yield _finding("entrypoint", "warn", subject, message, "Set PATH and the rest with ENV instead.")
