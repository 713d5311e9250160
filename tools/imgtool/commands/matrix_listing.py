"""Lists and checks the matrix's cells, for people, a CI system or bake."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from imgprobe import findings
from imgtool import resources
from imgtool.access import indexes
from imgtool.build import lock_check, planning
from imgtool.build.build_record import Build, reports
from imgtool.ci import github
from imgtool.commands import pipelines
from imgtool.config import config_file, references
from imgtool.config.matrix import varied
from imgtool.console import note
from imgtool.console.conclusion import conclude_each
from imgtool.context import context
from imgtool.engine import bakefile
from imgtool.engine.caches import Caches
from imgtool.project import cells, project_options
from imgtool.project.cells import Cell
from imgtool.project.project_options import ProjectOptions
from imgtool.store import history


@dataclass(frozen=True)
class ListingOptions:
    format: str | None
    only: Sequence[str]
    output: Path | None
    gitlab_include: str | None
    network: str | None
    caches: Caches


def matrix(project: ProjectOptions, listing: ListingOptions) -> int:
    chosen = cells.of_matrix(project, listing.only)
    builds = lock_check.checked_builds(chosen)
    found = reports(builds)
    rows = [_row(cell, [build for build in builds if build.cell is cell]) for cell in chosen]
    if listing.format is None:
        print(_table(rows) + "\n")
        return conclude_each(found, as_json=False)

    everything = [finding for some in found.values() for finding in some]
    for name, some in found.items():
        github.publish(name, some)
        for each in (finding for finding in some if finding.status == "fail"):
            note(f"FAIL {name}: {each.message} {each.remedy}")
    if listing.format == "json":
        print(json.dumps({**json.loads(findings.to_json(everything)), "cells": rows}, indent=2))
    elif listing.format == "github":
        print(json.dumps(pipelines.github(rows)))
    elif listing.format == "gitlab":
        print(pipelines.gitlab(rows, _repeated(project), listing.gitlab_include), end="")
    else:
        print(_bake(builds, listing, listing.output or resources.cache_folder("contexts", history.key(project.folder))))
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
    flags = []
    if project.folder != Path():
        flags.append(f"--directory={project.folder}")
    for key, value in project.settings.items():
        if value is not None and key not in left_out:
            flags.append(f"{config_file.flag_of(key)}={value}")
    return flags


def _bake(builds: Sequence[Build], listing: ListingOptions, folder: Path) -> str:
    """A Dockerfile is for one platform, so a cell with several is a group of targets."""
    targets, groups = [], dict[str, list[str]]()
    for build in builds:
        cell, cross = build.cell, project_options.is_foreign(build.platform)
        build.plan, files, _ = planning.context_of(cell.project, cell.arch, build.resolved, cross)
        context.write(files, folder / build.name)
        tag = cell.tag
        if len(cell.platforms) > 1:
            tag = references.suffixed(tag, build.platform.name)
            groups.setdefault(cell.name, []).append(build.name)
        options = replace(planning.bake_options(build, listing.network, listing.caches), tags=[tag])
        if options.netrc:
            note(f"{build.name} takes its index credentials from {indexes.netrc_path()}.")
            options = replace(options, netrc="", secrets={**options.secrets, "netrc": indexes.netrc_path()})
        targets.append(bakefile.BakeTarget(build.name, (folder / build.name).absolute(), options))
    note(f"The contexts are in {folder}. bake alone verifies nothing; `imgtool build --all` does.")
    return bakefile.text(targets, groups)
