"""Plans the stages that build a package which has no wheel.

BuildKit's cache key for a compile is its stage: the source, the builder's Python, torch and toolkit, and the
environment variables, which include the target architectures. uv's own cache ignores environment variables, so no built
wheel is ever taken from it.
"""

import hashlib
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from packaging.utils import canonicalize_name

from imgprobe import versions
from imgprobe.arch import ArchSet
from imgtool.config.schema import ArchVariable, Config, PackageConfig
from imgtool.locks import File, Package, name_in
from imgtool.plan import CompileStage, Layer, Pairs, PlannedVenv, SourceBuild, WheelSet, stage_name, toolkits
from imgtool.plan.inputs import REBUILD_VARIABLE, BuildHints, Inputs, NvccNeed, NvccUse
from imgtool.plan.project_home import in_image as in_image

PRETEND_VERSION = "SETUPTOOLS_SCM_PRETEND_VERSION"
# What a compile sees: locked packages, whether the base image's too, and whether it is likely to need build tools.
_Needs = tuple[tuple[Package, ...], bool, bool]
# NVIDIA's container runtime and enroot inject no driver without these.
DRIVER: Pairs = (("NVIDIA_VISIBLE_DEVICES", "all"), ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility"))


@dataclass(frozen=True)
class Recipe:
    env: Mapping[str, str] = field(default_factory=dict)
    threads: int = 1
    """The package always gives each nvcc this many threads."""
    host_only: bool = False
    """It contains no device code, so it is given no architecture and one build serves every set."""
    prepare: str | None = None
    """This script in docker/runtime edits the source of a release."""
    prepares_only: str | None = None
    """The script is for this version alone."""


# Each FORCE_BUILD stops the download of a ready-made wheel, which no hash covers and which ignores the targets.
RECIPES = {
    "causal-conv1d": Recipe({"CAUSAL_CONV1D_FORCE_BUILD": "TRUE"}, threads=4, prepare="only-targets"),
    "flash-attn": Recipe({"FLASH_ATTENTION_FORCE_BUILD": "TRUE"}),
    "mamba-ssm": Recipe({"MAMBA_FORCE_BUILD": "TRUE"}, threads=4, prepare="only-targets"),
    "transformer-engine": Recipe({"NVTE_FRAMEWORK": "pytorch"}),
    "transformer-engine-torch": Recipe(
        {
            "NVTE_PYTORCH_FORCE_BUILD": "TRUE",
            "NVTE_BUILD_USE_NVIDIA_WHEELS": "1",
            "NVTE_NO_LOCAL_VERSION": "1",
            "NVTE_FRAMEWORK": "pytorch",
        },
        host_only=True,
        prepare="te-single-file",
        prepares_only="2.21.0",
    ),
}

# Whether a source build runs nvcc, for packages whose source may not be at hand when `check` runs.
CUDA_BUILDS: dict[str, NvccNeed] = {
    "causal-conv1d": "required",
    # DeepSpeed compiles its kernels at run time.
    "deepspeed": "none",
    "flash-attn": "required",
    "mamba-ssm": "required",
    "transformer-engine": "required",
}


def own_config(config: Config, name: str) -> PackageConfig:
    named = (own for written, own in config.packages.items() if canonicalize_name(written) == name)
    return next(named, PackageConfig())


@dataclass(frozen=True)
class Planner:
    config: Config
    inputs: Inputs
    arch: ArchSet
    layers: Sequence[Layer]
    home: str

    def builds(self, venvs: Sequence[PlannedVenv]) -> tuple[SourceBuild, ...]:
        """Return one build for each package and each distinct thing that it must be compiled against."""
        users: dict[tuple[Package, _Needs], list[PlannedVenv]] = {}
        for venv in venvs:
            for package in (each for each in venv.packages if not each.wheels):
                needs = (self._needs(package, venv), venv.system_site_packages, self._uses_tools(package))
                users.setdefault((package, needs), []).append(venv)
        builders: dict[_Needs, CompileStage] = {}
        builds: dict[str, SourceBuild] = {}
        for (package, needs), sharing in sorted(users.items(), key=lambda item: item[0][0].name):
            if needs not in builders:
                builders[needs] = self._builder(needs[0], sharing[0], needs[2])
            name = stage_name(package.name)
            name = f"{name}-{sharing[0].name}" if name in builds else name
            builds[name] = self._build(name, package, builders[needs], sharing)
        return tuple(builds.values())

    def _hints(self, package: Package) -> BuildHints:
        return self.inputs.hints.get(package.name, BuildHints())

    def _own(self, package: Package) -> PackageConfig:
        return own_config(self.config, package.name)

    def _shared_group(self, package: Package) -> tuple[Package, ...]:
        """Return the packages of the config's build-group, if they serve this build."""
        if not self._compiles(package) or self._hints(package).pinned is not None:
            return ()
        group = self.inputs.resolved.nvcc_uses.get(package.name, NvccUse()).shared_group
        return tuple(each for each in group if each.name != package.name)

    def _compiles(self, package: Package) -> bool:
        stated = self._own(package).compiles
        return self._hints(package).compiles if stated is None else stated

    def _needs(self, package: Package, venv: PlannedVenv) -> tuple[Package, ...]:
        hints = self._hints(package)
        if hints.pinned is not None:
            return hints.pinned
        shared = self._shared_group(package)
        roots = [*map(name_in, hints.match_runtime), *(each.name for each in shared)]
        if self._compiles(package):
            roots += ["torch", "ninja", *(toolkits.PARTS if toolkits.folder(venv) else ())]
            if hints.sees_dependencies or package.name in RECIPES:
                roots += venv.requires.get(package.name, ())
        # Where the venv and the group both have a package, the build is for the venv's.
        needs = [*venv.with_requirements(roots), *(each for each in shared if each.name not in venv.versions)]
        return tuple(each for each in needs if each.wheels)

    def _uses_tools(self, package: Package) -> bool:
        hints = self._hints(package)
        return self._compiles(package) or bool(hints.git_version or hints.pinned or self._own(package).patches)

    def _builder(self, needs: tuple[Package, ...], venv: PlannedVenv, uses_tools: bool) -> CompileStage:
        in_layers = {
            layer: part.packages[0]
            for layer in self.layers
            for part in layer.parts
            if layer.large and part.venv is venv and part.packages[0] in needs
        }
        toolkit = toolkits.folder(replace(venv, packages=needs)) if self.config.toolkit != "base" else None
        key = repr(([(each.name, each.version) for each in needs], venv.system_site_packages, uses_tools))
        rest = WheelSet(venv, tuple(each for each in needs if each not in in_layers.values()))
        stage = CompileStage(f"builder-{hashlib.sha256(key.encode()).hexdigest()[:8]}", tuple(in_layers), rest, toolkit)
        config = self.config
        # A project's own template may add to the stage `compilers`, which every build must then see.
        if config.templates is not None:
            return stage
        if in_layers and not (config.build_base or config.build_apt or config.steps.build):
            return replace(stage, build_tools="above")
        return stage if in_layers or uses_tools else replace(stage, build_tools="on demand")

    def _build(self, name: str, package: Package, builder: CompileStage, venvs: Sequence[PlannedVenv]) -> SourceBuild:
        hints, own, recipe = self._hints(package), self._own(package), RECIPES.get(package.name, Recipe())
        folder = in_image(self.home, package.folder) if package.folder else in_image("/src", package.subdirectory or "")
        requires = [*hints.requires, *own.requires]
        # A pin keeps the package's own build requirements from replacing what the lock chose.
        matched = set(map(name_in, hints.match_runtime))
        pinned = [each for each in venvs[0].packages if each.name in matched]
        pinned += [each for each in self._shared_group(package) if not each.wheels]
        requires += [f"{each.name}=={each.version}" for each in pinned if each.index]
        # What the stage has from the project's own lock stays.
        given = {each.name for each in (*self._needs(package, venvs[0]), *pinned)}
        requires += [each for each in hints.locked_requirements if name_in(each) not in given]
        if self._compiles(package) and hints.pinned is None:
            # torch's extension builds run one file at a time, and without ccache, unless they find ninja.
            requires.insert(0, "ninja")
        git, archive = package.git, package.sdist
        if git and git.url.startswith("file:"):
            archive = File(git.url, None)
            git = None
        return SourceBuild(
            name=name,
            package=package,
            builder=builder,
            git=git,
            archive=archive,
            env=self._env(package, recipe, own),
            prepare=recipe.prepare if package.index and recipe.prepares_only in (None, package.version) else None,
            folder=folder,
            requires=tuple(requires),
            config_settings=hints.settings,
            nvcc_threads=own.threads or recipe.threads,
            origin=self._origin(package),
            venvs=tuple(venvs),
            files=tuple(own.files),
            patches=tuple(own.patches),
            compiles=self._compiles(package),
        )

    def _env(self, package: Package, recipe: Recipe, own: PackageConfig) -> Pairs:
        env = {"UV_DEFAULT_INDEX": self.inputs.index} if self.inputs.index else {}
        if self._compiles(package) and not recipe.host_only:
            env.update(arch_variables(self.arch))
            if package.name == "transformer-engine" and () < versions.parse(package.version) < (2, 9):
                env["NVTE_CUDA_ARCHS"] = _for_older_te(self.arch)
        # An archive of a commit, or a folder without .git, cannot work its version out.
        from_git = self._hints(package).git_version
        if package.git and package.git.url.startswith("file:"):
            from_git = package.version
        if (version := package.version or from_git) and not package.index:
            env[f"{PRETEND_VERSION}_FOR_{package.name.upper().replace('-', '_')}"] = version
        if from_git:
            # hatch-vcs does not tell setuptools-scm the package's name.
            env[PRETEND_VERSION] = from_git
        env.update({**recipe.env, **self.config.build_env, **self._hints(package).env, **own.env})
        env.update({name: _spell(variable, self.arch) for name, variable in own.arch_variables.items()})
        return tuple(env.items())

    def _origin(self, package: Package) -> dict[str, Any]:
        """Return the files that uv would have written had it built the package itself (PEP 610)."""
        below = {"subdirectory": package.subdirectory} if package.subdirectory else {}
        if package.folder:
            url = "file://" + quote(in_image(self.home, package.folder))
            key = {"timestamp": None, "commit": None, "tags": None, "env": {REBUILD_VARIABLE: None}, "directories": {}}
            return {"direct_url.json": {"url": url, "dir_info": {"editable": package.editable}}, "uv_cache.json": key}
        if package.git:
            revision = {"requested_revision": package.git.revision} if package.git.revision else {}
            info = {"vcs": "git", "commit_id": package.git.commit, **revision}
            return {"direct_url.json": {"url": package.git.url, "vcs_info": info, **below}}
        if package.sdist and not package.index:
            local = package.sdist.local
            path = local and in_image(self.home, posixpath.relpath(local, self.inputs.folder))
            url = "file://" + quote(path) if path else package.sdist.url
            return {"direct_url.json": {"url": url, "archive_info": {}, **below}}
        return {}


def arch_variables(arch: ArchSet) -> Pairs:
    # Transformer Engine 2.9 and later makes sm_103a code for the entry 100, and flash-attn ignores 103.
    generations = dict.fromkeys(str(gpu.generation) for gpu in arch.gpus)
    return (
        ("TORCH_CUDA_ARCH_LIST", " ".join(map(str, arch.entries))),
        ("NVTE_CUDA_ARCHS", _spell(ArchVariable(each="{family}"), arch)),
        ("FLASH_ATTN_CUDA_ARCHS", ";".join(generations)),
        ("FLASHINFER_CUDA_ARCH_LIST", " ".join(gpu.specific_arch for gpu in arch.gpus)),
        ("CUDAARCHS", _for_cmake(arch)),
    )


def _for_cmake(arch: ArchSet) -> str:
    words = []
    for entry in arch.entries:
        word = str(entry.gpu.capability)
        if entry.specific:
            word += "a"
        if not entry.ptx:
            word += "-real"
        words.append(word)
    return ";".join(words)


def _for_older_te(arch: ArchSet) -> str:
    """Before 2.9, each Blackwell GPU's own code must be asked for."""
    specific = [f"{gpu.capability}a" for gpu in arch.gpus if gpu.family >= 100]
    return ";".join([_spell(ArchVariable(each="{family}"), arch), *specific])


def _spell(variable: ArchVariable, arch: ArchSet) -> str:
    texts = (
        variable.each.replace("{arch}", gpu.arch)
        .replace("{number}", str(gpu.capability))
        .replace("{family}", str(gpu.family))
        for gpu in arch.gpus
    )
    return variable.join.join(dict.fromkeys(texts))
