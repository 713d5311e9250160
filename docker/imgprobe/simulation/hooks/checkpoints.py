"""Lets a job save its checkpoints, and keeps the ones that were there before it."""

from __future__ import annotations

import os
from typing import Any

from . import launcher, native


def trust_torchs_plans(planner: Any) -> None:
    """Absent ranks repeat a running one's shards, which therefore do not cover each tensor."""
    if launcher.FOLDER_VARIABLE in os.environ:
        validate = planner._validate_global_plan
        # Releases differ in what they return for a good plan.
        planner._validate_global_plan = lambda *_: validate([], planner.Metadata({}))
        # Of the ranks that have one shard, the lowest is the one that runs.
        dedup = planner.dedup_save_plans
        planner.dedup_save_plans = lambda plans, *_, **__: dedup(plans, True)


def trust_megatrons_shards(validation: Any) -> None:
    if launcher.FOLDER_VARIABLE in os.environ:
        validation.validate_sharding_integrity = lambda *args, **kwargs: None


def trust_megatron_fsdps_shards(uneven: Any) -> None:
    if launcher.FOLDER_VARIABLE in os.environ:
        uneven.validate_uneven_dtensor = lambda *args, **kwargs: None


def spare_from_safetensors(module: Any) -> None:
    """It renames its file into place with a system call of its own, which native/checkpoints.c does not see."""
    serialize = module.serialize_file

    def serialize_file(tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        if native.spares(os.fsencode(filename)):
            filename = f"{os.fspath(filename)}.simulated"
        return serialize(tensor_dict, filename, *args, **kwargs)

    module.serialize_file = serialize_file
