"""Finds out which source builds run nvcc. Build scripts are read, and never run."""

import ast
import os
import re
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgprobe.suggestions import did_you_mean
from imgtool import uv
from imgtool.locks import Package, Target, hashes
from imgtool.plan import PlannedVenv
from imgtool.plan.inputs import NvccNeed, NvccUse
from imgtool.plan.sources import CUDA_BUILDS, own_config
from imgtool.project import Project

_SCRIPTS = ("setup.py", "pyproject.toml", "CMakeLists.txt", "meson.build")
_CUDA_LANGUAGE = re.compile(
    r"(?im)^([ \t]*)(?:project|enable_language|add_languages)\s*\((?:[^)]*[\s,])?['\"]?cuda[\s'\",)]"
)
_USUALLY_TRUE = re.compile(r"__name__ == '__main__'|not \w*SKIP_CUDA\w*")
_NVCC_WHEEL = re.compile(r"nvidia[-_]cuda[-_]nvcc|cuda[-_]toolkit")


def find(project: Project, venvs: Sequence[PlannedVenv], target: Target) -> dict[str, NvccUse]:
    built = {package.name: package for venv in venvs for package in venv.packages if not package.wheels}
    shared = _shared_group(project, target)
    return {name: NvccUse(_need(project, x), _own_group(project, name, target), shared) for name, x in built.items()}


def _own_group(project: Project, name: str, target: Target) -> tuple[Package, ...] | None:
    """Return the wheels of the dependency group build-NAME, if the project has one for the package."""
    if f"build-{name}" not in project.pyproject.groups:
        return None
    return tuple(each for each in project.lock.group(f"build-{name}", target) if each.wheels)


def _shared_group(project: Project, target: Target) -> tuple[Package, ...]:
    """Return the packages of the config's build-group."""
    group, known = project.config.build_group, project.pyproject.groups
    if group is None:
        return ()
    if canonicalize_name(group) not in known:
        raise BadInput(
            f"`build-group` names {group}, which is not a dependency group of the project.",
            f"{did_you_mean(group, known)}Add it to [dependency-groups] in pyproject.toml, and run `uv lock`.",
        )
    return project.lock.group(group, target)


def _need(project: Project, package: Package) -> NvccNeed:
    config = own_config(project.config, package.name)
    if config.compiles is False:
        return "none"
    scripts = scripts_of(project, package)
    need = CUDA_BUILDS.get(package.name) or _need_of_scripts(scripts)

    variables = {**(project.pyproject.uv_setting("extra-build-variables", package.name) or {}), **config.env}
    if need == "required" and any(
        re.search(r"(SKIP|NO)_CUDA", name) for name in {*variables, *project.config.build_env}
    ):
        return "optional"
    if need == "optional" and {**project.config.build_env, **variables}.get("FORCE_CUDA") == "1":
        need = "required"
    if need == "unknown" and (config.arch_variables or any("CUDA_ARCH" in name for name in variables)):
        need = "optional"

    # A build may bring an nvcc of its own, as a build requirement.
    requirements = [config.requires, project.pyproject.uv_setting("extra-build-dependencies", package.name)]
    if build_system := re.search(r"(?ms)^\[build-system\].*?(?=^\[|\Z)", scripts.get("pyproject.toml", "")):
        requirements.append(build_system[0])
    if need != "none" and _NVCC_WHEEL.search(str(requirements)):
        return "unknown"
    return need


def _need_of_scripts(scripts: Mapping[str, str]) -> NvccNeed:
    if not scripts:
        return "unknown"
    setup = scripts.get("setup.py", "")
    backend = (setup + scripts.get("pyproject.toml", "")).lower()
    native = ""
    if re.search(r"cmake|scikit.build|skbuild", backend):
        native += scripts.get("CMakeLists.txt", "")
    if "mesonpy" in backend:
        native += scripts.get("meson.build", "")

    # Each entry says whether one use of nvcc is unconditional. In CMake and Meson, a conditional one is indented.
    uses = [not match[1] for match in _CUDA_LANGUAGE.finditer(native)]
    with suppress(SyntaxError, ValueError):
        uses += _nvcc_calls(ast.parse(setup), unconditional=True)
    if uses:
        return "required" if any(uses) else "optional"
    # The script may leave the compiling to another file.
    return "unknown" if re.search(r"(?i)nvcc|cuda|subprocess", setup + native) else "none"


def _nvcc_calls(node: ast.AST, unconditional: bool) -> Iterator[bool]:
    """Yields, for each use of nvcc in a setup.py, whether no condition guards it."""
    if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node).endswith("CUDAExtension"):
        yield unconditional
        return
    if isinstance(node, ast.List) and node.elts and re.fullmatch(r"'(.*/)?nvcc'", ast.unparse(node.elts[0])):
        # Looking for nvcc, or asking it for its version, compiles nothing.
        if not re.search(r"'(-V|--version|nvcc\.exe)'", ast.unparse(node)):
            yield unconditional
        return
    if isinstance(node, ast.If) and _USUALLY_TRUE.fullmatch(ast.unparse(node.test)):
        for statement in node.body:
            yield from _nvcc_calls(statement, unconditional)
        return
    if isinstance(node, ast.If | ast.IfExp | ast.Try | ast.BoolOp):
        unconditional = False
    # A function that has an early return may leave before it reaches nvcc.
    if isinstance(node, ast.FunctionDef):
        returns = [each for each in ast.walk(node) if isinstance(each, ast.Return) and each is not node.body[-1]]
        unconditional = unconditional and not returns
    for child in ast.iter_child_nodes(node):
        yield from _nvcc_calls(child, unconditional)


def scripts_of(project: Project, package: Package, download: bool = False) -> dict[str, str]:
    """Return the package's build scripts by name. Without `download`, there are none unless its source is here."""
    below = package.subdirectory or ""
    # An unreadable source is reported by the build, which needs all of it.
    with suppress(OSError, EOFError, tarfile.TarError, uv.UvFailed):
        if package.sdist and package.sdist.local:
            return _in_archive(hashes.blocks(package.sdist, project.access), below)
        if folder := _unpacked(project, package):
            paths = [folder / below / name for name in _SCRIPTS]
            return {path.name: path.read_text("utf-8-sig", "replace") for path in paths if path.is_file()}
        if download and package.sdist:
            return _in_archive(hashes.blocks(package.sdist, project.access), below)
    return {}


def _in_archive(blocks: Iterable[bytes], below: str) -> dict[str, str]:
    wanted = {os.path.join(below, name): name for name in _SCRIPTS}
    scripts = {}
    with tempfile.TemporaryFile() as copy:
        copy.writelines(blocks)
        copy.seek(0)
        with tarfile.open(fileobj=copy) as archive:
            for member in archive:
                name = wanted.get(member.name.partition("/")[2])
                if name and member.isfile() and (file := archive.extractfile(member)):
                    scripts[name] = file.read().decode("utf-8-sig", "replace")
    return scripts


def _unpacked(project: Project, package: Package) -> Path | None:
    """Return a local package's folder, or the copy that uv unpacked into its cache to read the metadata."""
    if package.folder:
        return project.pyproject.folder / package.folder
    cache = project.pyproject.folder / uv.run(project.pyproject.folder, "cache", "dir").strip()
    if package.git:
        checkouts = cache.glob(f"git-v*/checkouts/*/{package.git.commit[:7]}*")
        return next((each for each in checkouts if package.git.commit.startswith(each.name)), None)
    if package.sdist and package.index:
        patterns = (f"sdists-v*/{index}/{package.name}/{package.version}/*/src" for index in ("pypi", "index/*"))
        return next((each for pattern in patterns for each in cache.glob(pattern)), None)
    return None
