"""Installs each hook as soon as the module that it changes has been imported."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import checkpoints, compiles, doubts, exceptions, kernels, launcher, native, places, static_runtimes


def _watch_torch(torch: ModuleType) -> None:
    from . import attention, memory, overdraft, steps, values

    values.install()
    steps.install()
    attention.watch_torch()
    if torch.version.cuda:
        memory.install()
        overdraft.install()
    if launcher.FOLDER_VARIABLE in os.environ:
        from . import world

        world.install()


def _watch_transformer_engine(_: ModuleType) -> None:
    from . import attention

    attention.watch_transformer_engine()


def _redirect_cupy(runtime: ModuleType) -> None:
    from . import cupy_runtime

    cupy_runtime.redirect(runtime)


def _hide_from_dynamo(dynamo: ModuleType) -> None:
    from . import values

    values.hide_from_dynamo()
    dynamo.trace_rules.add(__package__)


_HOOKS: dict[str, Callable[[ModuleType], None]] = {
    "cuda.bindings.cyruntime": static_runtimes.redirect_cuda_bindings,
    "cupy_backends.cuda.api.runtime": _redirect_cupy,
    "cutlass.cute.runtime": static_runtimes.redirect_cute_dsl,
    "jax_plugins.xla_cuda12": static_runtimes.note_jax,
    "jax_plugins.xla_cuda13": static_runtimes.note_jax,
    "megatron.core.dist_checkpointing.validation": checkpoints.trust_megatrons_shards,
    "megatron.core.distributed.fsdp.src.megatron_fsdp.uneven_dtensor": checkpoints.trust_megatron_fsdps_shards,
    "megatron_fsdp.uneven_dtensor": checkpoints.trust_megatron_fsdps_shards,
    "safetensors": checkpoints.spare_from_safetensors,
    "torch": _watch_torch,
    "torch._dynamo": _hide_from_dynamo,
    "torch.distributed.checkpoint.default_planner": checkpoints.trust_torchs_plans,
    "torch.distributed.launcher.api": launcher.replace_agent,
    "torch.utils.cpp_extension": compiles.watch_extensions,
    "transformer_engine.pytorch": _watch_transformer_engine,
    "torch._inductor.runtime.triton_heuristics": kernels.watch_inductor,
    "transformer_engine.pytorch.router": kernels.watch_routers,
    "triton.compiler": kernels.watch_triton,
    "triton.compiler.compiler": compiles.watch_triton,
    "triton.runtime.autotuner": compiles.limit_autotuning,
    "triton.runtime.errors": exceptions.watch_triton_limits,
}


class _Finder:
    """Finds what the other finders would, and adds the hook to its loader."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _HOOKS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            _add_hook(spec.loader, name)
        return spec


def _add_hook(loader: Any, name: str) -> None:
    execute = loader.exec_module

    def execute_and_hook(module: ModuleType) -> None:
        execute(module)
        if module.__name__ != name:
            return
        try:
            _HOOKS[name](module)
        except Exception as error:
            # A release that the hook does not fit is the simulator's shortcoming, and must not end the program.
            native.record("not-simulated", f"this release of {name} ({error!r})", "")

    loader.exec_module = execute_and_hook


def install() -> None:
    places.install()
    doubts.install()
    exceptions.install()
    sys.meta_path.insert(0, _Finder())
