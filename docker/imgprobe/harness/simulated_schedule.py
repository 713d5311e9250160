"""Decides what runs on the simulator for each absent target, once the steps that need no GPU have ended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from imgprobe import probe_list, recipes
from imgprobe.declarations import Compiler, Declarations
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgprobe.harness import compilers, reuse
from imgprobe.harness.runner import Task
from imgprobe.recipes import Setting
from imgprobe.simulation import world
from imgprobe.simulation.hardware import MAX_DEVICES, model_of
from imgprobe.system.venvs import Venv

# A GPU step cannot work after one of these has failed, and would only report the same fault again.
_NEEDS = {
    "triton": ("imports.torch", "imports.triton", "toolchain.cc", "triton."),
    "te": ("imports.torch", "imports.triton", "toolchain.cc", "triton.", "imports.transformer-engine", "te."),
}
_NEEDS["megatron"] = (*_NEEDS["te"], "imports.megatron-core", "toolchain.torch-compile", "megatron.")


@dataclass(frozen=True)
class GpuPackage:
    name: str
    modules: list[str]
    direct: bool
    needs_torch: bool
    folder: str | None
    """A folder to search for its modules too."""
    id: str = "imports.package"
    editable: bool = False

    @property
    def is_the_projects(self) -> bool:
        return self.editable or self.folder is not None or self.id != "imports.package"


@dataclass
class SimulatedSchedule:
    gpus: Sequence[Gpu]
    venvs: Sequence[Venv]
    recipes: Sequence[str]
    """The recipes that were asked for. With none, only the dense recipe's BF16 run is simulated."""
    ranks: int | None
    folder: str
    declared: Declarations
    commands: list[tuple[Venv, dict[str, Any]]] = field(default_factory=list)
    """Where each of the project's GPU commands runs, and the options that the `commands` probe takes for it."""

    def tasks(self, earlier: Sequence[Finding]) -> tuple[list[Task], list[Finding]]:
        """Returns the tasks, with the slowest first, and a skip for each part that is left out."""
        slow: list[Task] = []
        quick: list[Task] = []
        skipped = []
        for gpu in self.gpus:
            slow += (self._command(gpu, venv, options) for venv, options in self.commands)
            for venv in self.venvs:
                usable = []
                for probe in (probe_list.TRITON, probe_list.TE, probe_list.MEGATRON):
                    if not (venv.has("torch") and probe.library and venv.has(probe.library)):
                        continue
                    if failed := _failed_needs(probe.name, venv, gpu, earlier):
                        message = f"It was not simulated, because {failed} failed."
                        skipped.append(
                            Finding(f"simulate.{probe.gpu_id}", "skip", gpu.arch, "read", venv.root, message)
                        )
                    else:
                        usable.append(probe)
                if probe_list.MEGATRON in usable:
                    slow += self._training(gpu, venv)
                parts = [(probe.module, "gpu_steps") for probe in usable if probe is not probe_list.MEGATRON]
                found = list(self._gpu_packages(venv, earlier))
                packages = list(map(asdict, found))
                if reuse.is_on():
                    # With tasks of their own, a change to one of these leaves the other tasks' results standing.
                    own = [each for each in found if each.is_the_projects]
                    small = [each for each in found if not each.needs_torch and each not in own]
                    for name, some in (("project", own), ("packages", small)):
                        if some:
                            quick.append(_simulated_task(gpu, venv, name, 1, (), packages=list(map(asdict, some))))
                    packages = [asdict(each) for each in found if each not in own + small]
                builds = compilers.options(self._compilers(venv, gpu, earlier), self.declared)
                if parts or packages or builds["compilers"]:
                    quick.append(_simulated_task(gpu, venv, "", 1, parts, packages=packages, **builds))
        return slow + quick, skipped

    def _command(self, gpu: Gpu, venv: Venv, options: dict[str, Any]) -> Task:
        if size := options["world_size"]:
            count = world.gpus_of_a_node(gpu, options["run"], size)
        else:
            count = min(max(world.processes_named(options["run"]) or 1, self.ranks or 1), MAX_DEVICES)
        return _simulated_task(gpu, venv, options["name"], count, [(probe_list.COMMANDS.module, "steps")], **options)

    def _training(self, gpu: Gpu, venv: Venv) -> Iterator[Task]:
        parts = [(probe_list.MEGATRON.module, "simulated_steps")]
        system = recipes.systems(gpu)[0]
        for name in self.recipes or ["dense"]:
            only = None if self.recipes else probe_list.MEGATRON.gpu_id
            yield _simulated_task(gpu, venv, name, 1, parts, recipe=name, system=system, only=only)
            if self.recipes and recipes.group_run(name, Setting(gpu, system), 2):
                yield _simulated_task(gpu, venv, f"{name} ranks", 2, parts, recipe=name, system=system, ranks=2)

    def _compilers(self, venv: Venv, gpu: Gpu, earlier: Sequence[Finding]) -> list[Compiler]:
        """Leaves out those that would only report an earlier fault again."""
        faults = [f for f in earlier if f.status in ("warn", "fail") and f.arch in (None, gpu.arch)]
        failed = {f.id for f in faults if f.subject == venv.root}
        broken = {f.subject for f in faults if f.id == "imports.package" and f.details.venv == venv.root}
        if failed & {"toolchain.cc", "toolchain.nvcc"}:
            broken.add(compilers.TORCH_EXTENSION.package)
        chosen = [] if "imports.torch" in failed else compilers.of_venv(venv, self.declared)
        return [each for each in chosen if each.package not in broken]

    def _gpu_packages(self, venv: Venv, earlier: Sequence[Finding]) -> Iterator[GpuPackage]:
        for finding in earlier:
            seen = finding.details
            if finding.id == "imports.statement" and seen.venv == venv.root and finding.status != "pass":
                # A package may leave a name undefined where it sees no GPU.
                yield GpuPackage(finding.subject, seen.modules, seen.direct, seen.needs_torch, None, finding.id)
            if finding.id not in ("imports.package", "imports.module") or seen.venv != venv.root:
                continue
            is_named = finding.id == "imports.module"
            direct = seen.direct or is_named
            if seen.needs_driver or (finding.status == "pass" and (direct or seen.needs_torch)):
                folder = self.folder if is_named else None
                yield GpuPackage(
                    finding.subject, seen.modules, direct, seen.needs_torch, folder, editable=seen.editable
                )


def as_named(gpu: Gpu, systems: Sequence[str]) -> Gpu:
    """Of the architecture's GPUs that were named, a job must fit the one with the least memory."""
    named = [replace(gpu, names=(name,)) for name in gpu.names if name in systems]
    return min(named, key=lambda each: model_of(each).memory, default=gpu)


def _failed_needs(probe: str, venv: Venv, gpu: Gpu, earlier: Sequence[Finding]) -> str:
    about = [f for f in earlier if f.subject == venv.root and f.arch in (None, gpu.arch)]
    return ", ".join(dict.fromkeys(f.id for f in about if f.status == "fail" and f.id.startswith(_NEEDS[probe])))


def _simulated_task(
    gpu: Gpu, venv: Venv, part: str, count: int, parts: Sequence[tuple[str, str]], **options: Any
) -> Task:
    probe = probe_list.SIMULATE
    options.update(parts=parts, simulated_gpus=count)
    return Task(probe.name, probe.module, "steps", venv, (gpu,), {"TRITON_INTERPRET": "0"}, options, part, count)
