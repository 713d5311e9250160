"""A matrix's cells as CI systems take them."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

_STAGES = ("build", "verify", "promote")


def github(cells: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Expressions can do little with a list, so each is one text, as the flags take it."""
    rows = [{key: ",".join(x) if isinstance(x, list) else x or "" for key, x in cell.items()} for cell in cells]
    return {"include": [{key: value for key, value in row.items() if key != "ok"} for row in rows]}


def gitlab(cells: Sequence[Mapping[str, Any]], flags: Sequence[str], include: str | None) -> str:
    """Write a job that builds each cell or, with `include`, a job for each stage that extends that file's `.STAGE`."""
    pipeline: dict[str, Any] = {"stages": list(_STAGES if include else _STAGES[:1])}
    if include:
        pipeline["include"] = [{"local": include}]
    for cell in cells:
        name = cell["name"]
        variables = {"CELL": name, "CELL_TAG": cell["tag"], "CELL_ARCH": ",".join(cell["arch"])}
        variables["CELL_PLATFORMS"] = ",".join(cell["platforms"])
        for number, stage in enumerate(pipeline["stages"]):
            work = {"script": [shlex.join(["imgtool", "build", f"--only={name}", *flags])]}
            pipeline[f"{stage}:{name}"] = {
                "stage": stage,
                "needs": [f"{earlier}:{name}" for earlier in _STAGES[:number]],
                "variables": dict(variables),
                **({"extends": f".{stage}"} if include else work),
            }
    return yaml.safe_dump(pipeline, sort_keys=False, width=1000)
