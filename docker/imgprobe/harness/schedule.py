"""Decides what runs in which venv and on which GPUs, and what must be skipped for want of one."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from imgprobe import declarations, probe_list, recipes
from imgprobe.declarations import Declarations
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgprobe.harness import compilers
from imgprobe.harness.nodes import NodePlace
from imgprobe.harness.runner import Task
from imgprobe.probe_list import Probe
from imgprobe.recipes import Setting
from imgprobe.stored_commands import StoredCommand
from imgprobe.system.devices import Device, Devices
from imgprobe.system.venvs import Venv


@dataclass
class Schedule:
    gpus: tuple[Gpu, ...]
    devices: Devices
    ranks: int | None
    on_cpu: list[Task] = field(default_factory=list)
    """These run side by side."""
    alone: list[Task] = field(default_factory=list)
    """These run one at a time: a GPU in exclusive mode takes a single process, and ranks are timed."""
    across_nodes: list[Task] = field(default_factory=list)
    """Every node of the job runs these, in this order."""
    skipped: list[Finding] = field(default_factory=list)

    def having(self, gpu: Gpu) -> list[Device]:
        return [device for device in self.devices.present if device.arch == gpu.arch]

    @property
    def present(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if self.having(gpu)]

    @property
    def absent(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if not self.having(gpu)]

    def add_probe(self, probe: Probe, venv: Venv, declared: Declarations) -> None:
        options = (
            compilers.options(compilers.of_venv(venv, declared), declared) if probe is probe_list.TOOLCHAIN else {}
        )
        self.on_cpu.append(_task(probe, "steps", venv, self.gpus, **options))
        if not probe.gpu_id or (probe.gpu_library and not venv.has(probe.gpu_library)):
            return
        for gpu in self.present:
            self.alone.append(_task(probe, "gpu_steps", venv, (gpu,), self.having(gpu)[:1], **options))
        for gpu in self.absent:
            self._skip(probe.gpu_id, venv.root, gpu)

    def add_imports(
        self, venv: Venv, declared: Declarations, overrides_known: bool, folder: str, commands: Sequence[StoredCommand]
    ) -> None:
        options = {"declarations": declarations.to_json(declared), "overrides_known": overrides_known, "folder": folder}
        words = [word for command in commands for word in (*command.run, *command.env)]
        self.on_cpu.append(_task(probe_list.IMPORTS, "steps", venv, self.gpus, (), "", **options, entry_words=words))

    def add_node(self, venv: Venv) -> None:
        for gpu in self.present:
            selectors = [device.selector for device in self.having(gpu)]
            self.alone.append(
                _task(probe_list.NODE, "touch_steps", venv, (gpu,), self.having(gpu), selectors=selectors)
            )
        self._add_group(probe_list.NODE, "node.all-reduce", venv)

    def add_recipes(self, names: Sequence[str], venv: Venv) -> None:
        probe = probe_list.MEGATRON
        if self.absent:
            self.on_cpu.append(_task(probe, "config_steps", venv, tuple(self.absent), part="configs", recipes=names))
        for name in names:
            for gpu in self.present:
                first = self.having(gpu)[:1]
                system = recipes.system_of(gpu, first[0].name)
                self.alone.append(_task(probe, "steps", venv, (gpu,), first, name, recipe=name, system=system))
            for run in [] if self.present else recipes.runs(name, Setting()):
                part = run.id.partition(".")[2]
                self.on_cpu.append(_task(probe, "steps", venv, (), (), part, recipe=name, system="", only=run.id))
            for gpu in self.absent:
                setting = Setting.of(gpu, recipes.systems(gpu)[0], venv.has("transformer_engine"), venv.packages)
                for run in recipes.runs(name, setting):
                    self._skip(run.id, venv.root, gpu)
            if group := recipes.group_run(name, Setting(), 2):
                self._add_group(probe, group.id, venv, name)

    def add_command(self, command: StoredCommand, folder: str, venv: Venv | None) -> None:
        where, options = place_command(command, folder, venv)
        if not command.gpu:
            self.on_cpu.append(_task(probe_list.COMMANDS, "steps", where, (), (), command.name, **options))
            return
        for gpu in self.present:
            self.alone.append(
                _task(probe_list.COMMANDS, "steps", where, (gpu,), self.having(gpu), command.name, **options)
            )
        for gpu in self.absent:
            self._skip(f"commands.{command.name}", where.root, gpu)

    def add_across_nodes(self, place: NodePlace, probes: Sequence[Probe], venvs: Sequence[Venv]) -> None:
        gpus = tuple(self.present[:1])
        devices = [device for gpu in gpus for device in self.having(gpu)][: self.ranks]
        with_torch = [venv for venv in venvs if venv.has("torch")]
        if not with_torch and not place.index:
            message = "No venv has torch, so nothing ran across the nodes."
            self.skipped.append(
                Finding("node.all-reduce", "skip", None, "read", "/", message, None, {"lacks": message})
            )
        for venv, probe in itertools.product(with_torch, (probe_list.NODE, probe_list.MEGATRON)):
            if probe in probes and (not probe.library or venv.has(probe.library)):
                # A port that has just been closed cannot always be opened again at once.
                own = asdict(replace(place, port=place.port + len(self.across_nodes)))
                options = {"ranks": len(devices) or self.ranks or 1, "recipe": "dense", "nodes": own}
                self.across_nodes.append(_task(probe, "group_steps", venv, gpus, devices, "nodes", **options))

    def _add_group(self, probe: Probe, id: str, venv: Venv, recipe: str = "") -> None:
        part = "ranks" if recipe in ("", "dense") else f"{recipe} ranks"
        if not self.present and (self.ranks or 1) > 1:
            self.alone.append(_task(probe, "group_steps", venv, (), (), part, ranks=self.ranks, recipe=recipe))
        for gpu in self.present:
            whole = [device for device in self.having(gpu) if not device.mig][: self.ranks]
            if len(whole) > 1:
                options = {"ranks": len(whole), "recipe": recipe, "system": recipes.system_of(gpu, whole[0].name)}
                self.alone.append(_task(probe, "group_steps", venv, (gpu,), whole, part, **options))
            else:
                message = f"It needs two or more whole GPUs, and has {len(whole)}."
                self.skipped.append(Finding(id, "skip", gpu.arch, "read", venv.root, message, None, {"lacks": message}))

    def _skip(self, id: str, subject: str, gpu: Gpu) -> None:
        names = sorted({device.name for device in self.devices.present})
        reason = self.devices.why_none or f"this machine has {', '.join(names)}"
        message = f"Running on {gpu.sm} needs such a GPU ({', '.join(gpu.names)}), and {reason}."
        self.skipped.append(Finding(id, "skip", gpu.arch, "read", subject, message, None, {"needs_gpu": True}))


def place_command(command: StoredCommand, folder: str, venv: Venv | None) -> tuple[Venv, dict[str, Any]]:
    """Returns where a command runs, and the options of its task. With no venv, it has the environment as it is."""
    env = command.env
    if venv:
        path = os.pathsep.join([os.path.dirname(venv.python), *os.get_exec_path()])
        env = {"PATH": path, "VIRTUAL_ENV": venv.root, **env}
    where = venv or Venv(folder, sys.executable, {}, {})
    of_simulation = {"steps": command.steps, "world_size": command.world_size}
    return where, {"name": command.name, "run": command.run, "folder": folder, "env": env, **of_simulation}


def _task(
    probe: Probe,
    function: str,
    venv: Venv,
    gpus: tuple[Gpu, ...],
    devices: Sequence[Device] = (),
    part: str = "",
    **options: Any,
) -> Task:
    # What needs no GPU sees none, so that it takes the same path on every machine.
    env = {"CUDA_VISIBLE_DEVICES": ",".join(device.selector for device in devices), "TRITON_INTERPRET": "0"}
    return Task(probe.name, probe.module, function, venv, gpus, env, options, part)
