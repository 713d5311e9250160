"""`imgtool matrix`: lists and checks the matrix's cells, for people, a CI system or bake."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from imgprobe import findings
from imgtool import ci, store
from imgtool.access import indexes
from imgtool.build import Build, planning, reports
from imgtool.commands import flags
from imgtool.config import config_file, references
from imgtool.config.matrix import varied
from imgtool.console import conclude_each, note
from imgtool.context import write as write_context
from imgtool.engine import bakefile
from imgtool.engine.bakefile import Caches
from imgtool.project import cells
from imgtool.project.cells import Cell, ProjectOptions
from imgtool.store import history

_STAGES = ("build", "verify", "promote")


class Format(StrEnum):
    JSON = "json"
    GITHUB = "github"
    GITLAB = "gitlab"
    BAKE = "bake"


def matrix(
    context: typer.Context,
    folder: flags.Folder = Path(),
    format: Annotated[Format | None, typer.Option(help="Default: a table for people.")] = None,
    only: flags.Only = None,
    stack: flags.Stack = None,
    arch: flags.Arch = None,
    tag: flags.Tag = None,
    platform: flags.Platform = None,
    base: flags.Base = None,
    ptxas_mode: flags.Mode = None,
    ca_bundle: flags.CaBundle = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="For bake: where to write the contexts.")
    ] = None,
    network: flags.Network = None,
    cache_from: flags.CacheFrom = None,
    cache_to: flags.CacheTo = None,
    branch: flags.Branch = None,
    gitlab_include: Annotated[
        str | None, typer.Option(metavar="FILE", help="For gitlab: a file that defines .build, .verify and .promote.")
    ] = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> int:
    if as_json and format is None:
        format = Format.JSON
    caches = flags.caches(folder, cache_from, cache_to, branch)
    project = flags.project_options(context, folder, ca_bundle)
    chosen = cells.of_matrix(project, only or ())
    builds = planning.checked_builds(chosen)
    found = reports(builds)
    rows = [_row(cell, [build for build in builds if build.cell is cell]) for cell in chosen]
    if format is None:
        print(_table(rows) + "\n")
        return conclude_each(found, as_json=False)

    everything = [finding for some in found.values() for finding in some]
    for name, some in found.items():
        ci.publish(name, some)
        for each in (finding for finding in some if finding.status == "fail"):
            note(f"FAIL {name}: {each.message} {each.remedy}")
    if format == "json":
        print(json.dumps({**json.loads(findings.to_json(everything)), "cells": rows}, indent=2))
    elif format == "github":
        print(json.dumps(for_github(rows)))
    elif format == "gitlab":
        print(for_gitlab(rows, _repeated(project), gitlab_include), end="")
    else:
        print(_bake(builds, network, caches, output or store.cache_folder("contexts", history.key(project.folder))))
    return 0 if findings.ok(everything) else 1


def _row(cell: Cell, builds: Sequence[Build]) -> dict[str, Any]:
    return {
        "name": cell.name,
        "tag": cell.tag,
        "arch": str(cell.arch).split(","),
        "platforms": [each.docker for each in cell.platforms],
        "stack": cell.project.config.stack,
        "base": cell.project.config.base,
        "python": builds[0].resolved.target.python,
        "ok": all(build.ok for build in builds),
    }


def _table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [["cell", "targets", "platforms", "tag"]]
    lines += [[row["name"], ",".join(row["arch"]), ",".join(row["platforms"]), row["tag"]] for row in rows]
    widths = [max(map(len, column)) + 3 for column in zip(*lines, strict=True)]
    return "\n".join("".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _repeated(project: ProjectOptions) -> list[str]:
    """Return the flags with which a later `build` finds the same cells."""
    config, _ = config_file.find(project.folder)
    # IMGTOOL_BASE is each runner's own, and the matrix overrides the environment variables for what it varies.
    left_out = project.from_environment & {"base", *(varied(config.matrix) if config.matrix else ())}
    words = []
    if project.folder != Path():
        words.append(f"--directory={project.folder}")
    for key, value in project.settings.items():
        if value is not None and key not in left_out:
            words.append(f"{config_file.flag_of(key)}={value}")
    return words


def _bake(builds: Sequence[Build], network: str | None, caches: Caches, folder: Path) -> str:
    """A Dockerfile is for one platform, so a cell with several is a group of targets."""
    targets, groups = [], dict[str, list[str]]()
    for build in builds:
        cell, cross = build.cell, cells.is_foreign(build.platform)
        plan, files, _ = planning.context_of(cell.project, cell.arch, build.resolved, cross)
        write_context(files, folder / build.name)
        tag = cell.tag
        if len(cell.platforms) > 1:
            tag = references.suffixed(tag, build.platform.name)
            groups.setdefault(cell.name, []).append(build.name)
        options = replace(planning.bake_options(build, plan, network, caches), tags=[tag])
        if options.netrc:
            note(f"{build.name} takes its index credentials from {indexes.netrc_path()}.")
            options = replace(options, netrc="", secrets={**options.secrets, "netrc": indexes.netrc_path()})
        targets.append(bakefile.BakeTarget(build.name, (folder / build.name).absolute(), options))
    note(f"The contexts are in {folder}. bake alone verifies nothing; `imgtool build --all` does.")
    return bakefile.text(targets, groups)


def for_github(cells: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Expressions can do little with a list, so each is one text, as the flags take it."""
    rows = [{key: ",".join(x) if isinstance(x, list) else x or "" for key, x in cell.items()} for cell in cells]
    return {"include": [{key: value for key, value in row.items() if key != "ok"} for row in rows]}


def for_gitlab(cells: Sequence[Mapping[str, Any]], options: Sequence[str], include: str | None) -> str:
    """Write a job that builds each cell or, with `include`, a job for each stage that extends that file's `.STAGE`."""
    pipeline: dict[str, Any] = {"stages": list(_STAGES if include else _STAGES[:1])}
    if include:
        pipeline["include"] = [{"local": include}]
    for cell in cells:
        name = cell["name"]
        variables = {"CELL": name, "CELL_TAG": cell["tag"], "CELL_ARCH": ",".join(cell["arch"])}
        variables["CELL_PLATFORMS"] = ",".join(cell["platforms"])
        for number, stage in enumerate(pipeline["stages"]):
            work = {"script": [shlex.join(["imgtool", "build", f"--only={name}", *options])]}
            pipeline[f"{stage}:{name}"] = {
                "stage": stage,
                "needs": [f"{earlier}:{name}" for earlier in _STAGES[:number]],
                "variables": dict(variables),
                **({"extends": f".{stage}"} if include else work),
            }
    return yaml.safe_dump(pipeline, sort_keys=False, width=1000)
