"""Puts a plan together: that of a whole image, or of the one layer that `patch` adds to someone else's."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from imgprobe.arch import ArchSet
from imgprobe.assembler import releases
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.system.toolkit import DEFAULT_HOME
from imgtool.config.schema import Config
from imgtool.plan import (
    LAUNCHERS,
    Layer,
    Pairs,
    Plan,
    PlannedStep,
    PlannedVenv,
    labels,
    project_home,
    sources,
    toolkits,
)
from imgtool.plan.inputs import Inputs

# This cuts the venvs into layers, for a base image.
Cutter = Callable[[Sequence[PlannedVenv], str], tuple[Layer, ...]]


def make_plan(config: Config, arch: ArchSet, inputs: Inputs, cut_layers: Cutter, cross: bool = False) -> Plan:
    resolved = inputs.resolved
    source = project_home.choose(config, resolved.venvs, inputs.folder)
    workdir = source if _has_source(config) else None
    venvs = tuple(_installable(venv, bool(workdir)) for venv in resolved.venvs)
    cut = cut_layers(venvs, config.base)
    home = toolkits.provider(venvs, config.toolkit)
    spare = any(toolkits.may_need_spare(venv, arch.gpus, home, config.ptxas) for venv in venvs)
    needs_base_toolkit = config.toolkit == "base"

    env = dict(
        [*sources.arch_variables(arch), *toolkits.for_triton(venvs, arch.gpus, home, config.ptxas), *sources.DRIVER]
    )
    if home or needs_base_toolkit:
        env["CUDA_HOME"] = DEFAULT_HOME
    env["VIRTUAL_ENV"] = venvs[0].path
    if workdir and not config.stack:
        env.update(_for_uv(config, venvs[0], has_uv_lock=not resolved.records))
    path = [f"{venvs[0].path}/bin", f"{DEFAULT_HOME}/bin"]
    if "UV_FROZEN" in env and "UV_FROZEN" not in config.env:
        path.append(LAUNCHERS)
    folders = [".", *project_home.outside_folders(venvs)] if workdir else []

    return Plan(
        name=resolved.name,
        arch=arch,
        platform=resolved.target.platform,
        base=config.base,
        python=resolved.target.python,
        python_request=resolved.python_request,
        apt=tuple(sorted({*config.apt, *_for_megatron(venvs)})),
        installers=inputs.installers,
        cross=cross,
        spare=inputs.spare if spare else None,
        venvs=venvs,
        layers=cut,
        builds=sources.Planner(config, inputs, arch, cut, source).builds(venvs),
        toolkit=toolkits.folder(home) if home else None,
        needs_base_toolkit=needs_base_toolkit,
        path=tuple(path),
        env=tuple({**env, **config.env}.items()),
        setup=tuple(config.setup),
        secrets=tuple(config.secrets),
        ssh=config.ssh,
        ptxas_mode=config.ptxas,
        waivers=tuple(config.waive),
        home=source,
        workdir=workdir,
        user=config.user,
        commands=commands_json(config) if config.commands else None,
        records=resolved.records,
        labels=_labels(config, arch, inputs),
        build_base=config.build_base,
        build_apt=tuple(sorted(set(config.build_apt))),
        system_steps=tuple(PlannedStep("system", *each) for each in enumerate(config.steps.system)),
        build_steps=tuple(PlannedStep("build", *each) for each in enumerate(config.steps.build)),
        final_steps=tuple(PlannedStep("final", *each) for each in enumerate(config.steps.final)),
        kept=tuple(path for step in config.steps.build for path in step.keep),
        env_prepend=tuple((name, ":".join(folders)) for name, folders in config.env_prepend.items() if folders),
        entrypoint=tuple(config.entrypoint or ()),
        cmd=_cmd(config),
        project_folders=tuple(project_home.in_image(source, each) for each in folders),
        uv_pin=inputs.uv_pin if workdir else None,
        index=inputs.index,
        rdma=_has_nccl(venvs) if config.rdma is None else config.rdma,
        python_mirror=inputs.python_mirror,
        gzip=config.compression == "gzip",
    )


def _for_megatron(venvs: Sequence[PlannedVenv]) -> list[str]:
    """Megatron-LM's training scripts run make as they start."""
    return ["make"] if any("megatron-core" in venv.versions for venv in venvs) else []


def _has_nccl(venvs: Sequence[PlannedVenv]) -> bool:
    return any(name.startswith("nvidia-nccl") for venv in venvs for name in venv.versions)


def _has_source(config: Config) -> bool:
    """Return whether the project's files go into the image."""
    return not config.stack if config.source is None else bool(config.source)


def _cmd(config: Config) -> tuple[str, ...]:
    if config.cmd is not None:
        return tuple(config.cmd)
    return () if config.entrypoint else ("bash",)


def _labels(config: Config, arch: ArchSet, inputs: Inputs) -> Pairs:
    own = {
        labels.TITLE: inputs.resolved.name,
        labels.DESCRIPTION: f"GPU training image for {', '.join(gpu.sm for gpu in arch.gpus)}",
        labels.BASE: config.base,
        labels.SCHEMA: labels.SCHEMA_VERSION,
        labels.ARCH: str(arch),
        labels.LOCK: inputs.resolved.lock_sha256,
    }
    if inputs.revision:
        own[labels.REVISION] = inputs.revision.commit
        own[labels.DIRTY] = "true" if inputs.revision.dirty else "false"
    return tuple({**own, **config.labels}.items())


def commands_json(config: Config) -> str:
    commands = {name: command.model_dump() for name, command in config.commands.items()}
    return json.dumps({"schema": 1, "commands": commands}, indent=2) + "\n"


def _installable(venv: PlannedVenv, with_source: bool) -> PlannedVenv:
    for package in venv.packages:
        if not package.installable:
            raise BadInput(
                f"{package.name} {package.version} has neither a wheel for this platform nor a source archive.",
                "Lock a release that has a wheel for this platform. `imgtool check` lists every such package.",
            )
    # An editable package points at the project's files, and is nothing without them.
    return venv if with_source else replace(venv, packages=tuple(each for each in venv.packages if not each.editable))


def _for_uv(config: Config, first: PlannedVenv, has_uv_lock: bool) -> Pairs:
    """Return the environment variables with which `uv run` and `uv sync` need no network and no home folder."""
    own_groups = any(venv.groups is not None for venv in list(config.venvs.values())[:1])
    env: Pairs = (
        ("UV_PROJECT_ENVIRONMENT", first.path),
        ("UV_PYTHON", first.python),
        ("UV_FROZEN" if has_uv_lock else "UV_NO_SYNC", "1"),
        ("UV_NO_CACHE", "1"),
    )
    if own_groups:
        env += (("UV_NO_DEFAULT_GROUPS", "1"),)
    return env


@dataclass(frozen=True)
class PatchPlan:
    image: str
    arch: ArchSet
    user: str
    env: Pairs
    command: tuple[str, ...]
    labels: Pairs


def make_patch(
    image: str, user: str, env: Mapping[str, str], arch: ArchSet, trial: Sequence[Finding], command: Sequence[str]
) -> PatchPlan:
    """`trial` is what the same patch did in a container of the image, and `env` is the image's environment."""
    pins = []
    for name, variable in releases.VARIABLES.items():
        decisions = [finding for finding in trial if finding.details.entry.endswith(f"/{name}")]
        chosen = {finding.details.ptxas for finding in decisions}
        # A Triton or a fork that uses this entry for no target made no decision, and a pin could downgrade it.
        undecided = {f.subject for f in trial if f.id == "patch.assembler"} - {f.subject for f in decisions}
        if len(chosen) == 1 and not undecided:
            pins.append((variable, chosen.pop()))
        elif variable in env and chosen:
            pins.append((variable, releases.PER_VENV))
    return PatchPlan(
        image=image,
        arch=arch,
        user=user,
        env=(*sources.arch_variables(arch), *pins, *(pair for pair in sources.DRIVER if not env.get(pair[0]))),
        command=tuple(command),
        labels=((labels.SCHEMA, labels.SCHEMA_VERSION), (labels.ARCH, str(arch))),
    )
