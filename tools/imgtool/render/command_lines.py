"""The command lines of a Dockerfile's steps.

Templates see a Plan through the subclasses here, which add the command lines to its parts. Projects have templates of
their own, so the names of these properties must not change.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from imgprobe import waivers
from imgtool.config.schema import Waiver
from imgtool.plan.layers import size
from imgtool.plan.model import CompileStage, Layer, Plan, SourceBuild
from imgtool.plan.packages import Package

# A line of a Dockerfile may have 64 kB.
_MOST_NAMED = 300


class TemplateLayer(Layer):
    @property
    def targets(self) -> tuple[str, ...]:
        """These arguments tell install_wheels.py which lock file to install into which venv."""
        return tuple(f"{part.venv.path}=/locks/{part.lock_name}" for part in self.parts)


class TemplateCompileStage(CompileStage):
    @property
    def link_arguments(self) -> tuple[str, ...]:
        """These are the arguments of link_cuda.py. There are none if the stage has no wheels."""
        if not self.layers and not self.needs.packages:
            return ()
        options = [f"--toolkit={self.toolkit}"] if self.toolkit else []
        return (*options, self.needs.venv.site_packages)


class TemplateSourceBuild(SourceBuild):
    @property
    def command(self) -> tuple[str, ...]:
        words = [f"{self.builder.prefix}/bin/python", "/tools/build_wheel.py", self.folder]
        if self.package.editable:
            words.append("--editable")
        words += [f"--requires={each}" for each in self.requires]
        if self.config_settings:
            words.append(f"--settings={json.dumps(self.config_settings)}")
        if self.nvcc_threads > 1:
            words.append(f"--threads={self.nvcc_threads}")
        return tuple(words)

    @property
    def install_arguments(self) -> tuple[str, ...]:
        return (f"--origin={json.dumps(self.origin)}", *(venv.path for venv in self.venvs))


class TemplatePlan(Plan):
    @cached_property
    def turns(self) -> dict[str, str]:
        """These mounts make layers queue. Their ids and locking are no part of BuildKit's cache key."""
        mount = "--mount=type=cache,id=imgtool-turn-{},target=/run/imgtool-turn,sharing={}"
        if not self.jobs:
            return {layer.name: mount.format(0, "shared") for layer in self.layers}
        sizes = {x.name: sum(size(each) for part in x.parts for each in part.packages) + 1 for x in self.layers}
        loads, found = [0] * min(self.jobs, len(sizes)), {}
        for name in sorted(sizes, key=lambda each: -sizes[each]):
            queue = loads.index(min(loads))
            loads[queue] += sizes[name]
            found[name] = mount.format(queue + 1, "locked")
        return found

    @cached_property
    def layer_folders(self) -> dict[str, str]:
        """Each leads to a stage's /imgtool-layer/ by way of its packages' names, which `docker history` then shows."""
        contents = {x.name: [each for part in x.parts for each in part.packages] for x in self.layers}
        contents |= {f"built-{build.name}": [build.package] for build in self.builds}
        contents |= {name: [x for stage in stages for x in contents[stage]] for name, stages in self.bundles.items()}
        return {stage: f"/{_named(packages)}/../imgtool-layer/" for stage, packages in contents.items()}

    @property
    def cross_arguments(self) -> tuple[str, ...]:
        return (f"--machine={self.platform.machine}",) if self.cross else ()

    @property
    def link_arguments(self) -> tuple[str, ...]:
        options = []
        if self.toolkit:
            options.append(f"--toolkit={self.toolkit}")
        if self.needs_base_toolkit:
            options.append("--need-toolkit")
        return (*options, *(venv.site_packages for venv in self.venvs))

    @property
    def uv_arguments(self) -> tuple[str, ...]:
        """These arguments tell `uv pip install` which uv the project asks for."""
        options = [f"--default-index={self.index}"] if self.index else []
        return (*options, f"uv{self.uv_pin}")

    @property
    def owner_arguments(self) -> tuple[str, ...]:
        """These arguments tell give-to-user what the image's user may write to."""
        return (*(f"--venv={venv.path}" for venv in self.venvs), *self.project_folders)

    @property
    def patch_arguments(self) -> tuple[str, ...]:
        words = [f"--arch={self.arch}", f"--ptxas-mode={self.ptxas_mode}", "--all"]
        words += [f"--venv={venv.path}" for venv in self.venvs]
        if self.spare:
            words.append("--spare=/spare/ptxas")
        return (*words, *waiver_arguments(self.waivers), "--record")


def for_templates(plan: Plan) -> TemplatePlan:
    """Return the same plan, with the command lines on each of its parts."""
    builds = tuple(_build(each) for each in plan.builds)
    return TemplatePlan(**vars(replace(plan, layers=_layers(plan.layers), builds=builds)))


def waiver_arguments(configured: Iterable[Waiver]) -> list[str]:
    """Return the arguments that waive failures of `imgprobe patch`. The reasons stay out of the image's history."""
    own = [replace(each.rule, reason="see the config.") for each in configured if each.id.startswith("patch.")]
    return [f"--waive={waivers.to_json(own)}"] if own else []


def _named(packages: Iterable[Package]) -> str:
    largest_first = sorted(packages, key=lambda each: (-size(each), each.name))
    names = list(dict.fromkeys(f"{each.name}=={each.version}".rstrip("=") for each in largest_first))
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"and-{len(names) - _MOST_NAMED}-more"]
    return re.sub(r"[^\w.,=+-]", "_", ",".join(names))


def _layers(layers: Iterable[Layer]) -> tuple[TemplateLayer, ...]:
    return tuple(TemplateLayer(**vars(layer)) for layer in layers)


def _build(build: SourceBuild) -> TemplateSourceBuild:
    builder = TemplateCompileStage(**vars(replace(build.builder, layers=_layers(build.builder.layers))))
    return TemplateSourceBuild(**vars(replace(build, builder=builder)))
