"""Readies a fresh process for one training run. Some of that must come before Megatron is imported."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import sys
from dataclasses import asdict
from typing import Any

from imgprobe import recipes, versions
from imgprobe.harness.rank import RankContext
from imgprobe.harness.steps import Unsupported, cause_of
from imgprobe.probes.common import process_group
from imgprobe.recipes import Run
from imgprobe.system.venvs import LIBRARIES


def train(place: RankContext, fields: dict[str, Any]) -> dict[str, Any]:
    run = Run(**fields)
    place.mark("importing")
    if not run.arch:
        # TE's layers need a GPU. This makes importing it an ImportError, on which Megatron falls back to its own.
        sys.modules["transformer_engine"] = None  # type: ignore[assignment]
        # Nothing is gained by compiling fused functions for a CPU, and it takes longer than the training.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    device = process_group.join(place, run.arch)
    if not run.arch:
        load("cpu_shims").for_megatron()
    try:
        return asdict(load("training_loop").train(run, device, place))
    except (NameError, AttributeError, TypeError) as error:
        # No release means its experts to run without TE or a GPU, and some trip over the absence.
        if run.arch or "num_moe_experts" not in run.options or is_familiar("megatron.core"):
            raise
        said = f"Megatron-Core {release('megatron.core')} cannot run this model on a CPU ({cause_of(error)})."
        raise Unsupported(said) from error


def release(library: str) -> str:
    try:
        return importlib.metadata.version(LIBRARIES[library][0])
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def is_familiar(library: str) -> bool:
    return versions.parse(release(library))[:2] == recipes.WRITTEN_FOR[library]


def load(name: str) -> Any:
    """One of the modules that import from Megatron, whose names move between releases."""
    importlib.import_module("torch")
    importlib.import_module("megatron.core")
    try:
        return importlib.import_module(f"imgprobe.probes.megatron.{name}")
    except ImportError as error:
        if is_familiar("megatron.core") or not (error.name or "").startswith("megatron"):
            raise
        said = error.msg.partition(" (")[0]
        raise Unsupported(f"Megatron-Core {release('megatron.core')} is laid out otherwise: {said}.") from error
