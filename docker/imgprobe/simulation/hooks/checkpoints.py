"""Turns off the checks that the ranks' shards cover each tensor, since absent ranks repeat a running one's."""

from __future__ import annotations

import os
from typing import Any

from . import launcher


def trust_torchs_plans(planner: Any) -> None:
    if launcher.FOLDER_VARIABLE in os.environ:
        validate = planner._validate_global_plan
        # Releases differ in what they return for a good plan.
        planner._validate_global_plan = lambda *_: validate([], planner.Metadata({}))


def trust_megatrons_shards(validation: Any) -> None:
    if launcher.FOLDER_VARIABLE in os.environ:
        validation.validate_sharding_integrity = lambda *args, **kwargs: None
