"""The `matrix` command."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from imgprobe import findings
from imgtool import resources
from imgtool.ci import github, pipelines
from imgtool.cli import cells, planning
from imgtool.cli.cells import Cell, Job
from imgtool.config import config_file
from imgtool.console import note
from imgtool.console.conclusion import conclude_each
from imgtool.engine import bakefile
from imgtool.image import references
from imgtool.locks import indexes
from imgtool.plan.caches import Caches
from imgtool.project import context, history


@dataclass(frozen=True)
class Flags:
    format: str | None
    only: Sequence[str]
    output: Path | None
    gitlab_include: str | None
    network: str | None
    caches: Caches


def matrix(project_flags: planning.Flags, flags: Flags) -> int:
    chosen = cells.of_matrix(project_flags, flags.only)
    jobs = cells.jobs(chosen)
    found = cells.reports(jobs, {job.name: job.checked for job in jobs})
    rows = [_row(cell, [job for job in jobs if job.cell is cell]) for cell in chosen]
    if flags.format is None:
        print(_table(rows) + "\n")
        return conclude_each(found, as_json=False)

    everything = [finding for some in found.values() for finding in some]
    for name, some in found.items():
        github.publish(name, some)
        for each in (finding for finding in some if finding.status == "fail"):
            note(f"FAIL {name}: {each.message} {each.remedy}")
    if flags.format == "json":
        print(json.dumps({**json.loads(findings.to_json(everything)), "cells": rows}, indent=2))
    elif flags.format == "github":
        print(json.dumps(pipelines.github(rows)))
    elif flags.format == "gitlab":
        print(pipelines.gitlab(rows, _repeated(project_flags), flags.gitlab_include), end="")
    else:
        print(_bake(jobs, flags, flags.output or resources.cache_folder("contexts", history.key(project_flags.folder))))
    return 0 if findings.ok(everything) else 1


def _row(cell: Cell, jobs: Sequence[Job]) -> dict[str, Any]:
    return {
        "name": cell.name,
        "tag": cell.tag,
        "arch": str(cell.arch).split(","),
        "platforms": [each.docker for each in cell.platforms],
        "stack": cell.project.config.stack,
        "base": cell.project.config.base,
        "python": jobs[0].resolved.target.python,
        "ok": all(findings.ok(job.checked) for job in jobs),
    }


def _table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [["cell", "targets", "platforms", "tag"]]
    lines += [[row["name"], ",".join(row["arch"]), ",".join(row["platforms"]), row["tag"]] for row in rows]
    widths = [max(map(len, column)) + 3 for column in zip(*lines, strict=True)]
    return "\n".join("".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _repeated(flags: planning.Flags) -> list[str]:
    """The flags with which a later `build` finds the same cells. Variables are each runner's own."""
    given = [key for key, value in flags.settings.items() if value is not None]
    given = [key for key in given if key != "base" or not cells.is_from_variable(key, flags)]
    folder = [f"--directory={flags.folder}"] * (flags.folder != Path())
    return folder + [f"{config_file.flag_of(key)}={flags.settings[key]}" for key in given]


def _bake(jobs: Sequence[Job], flags: Flags, folder: Path) -> str:
    """A Dockerfile is for one platform, so a cell with several is a group of targets."""
    targets, groups = [], dict[str, list[str]]()
    for job in jobs:
        cell, cross = job.cell, planning.is_foreign(job.platform)
        plan, files, _ = planning.context_of(cell.project, cell.arch, job.resolved, cross)
        context.write(files, folder / job.name)
        tag = cell.tag
        if len(cell.platforms) > 1:
            tag = references.suffixed(tag, job.platform.name)
            groups.setdefault(cell.name, []).append(job.name)
        options = replace(job.options(plan, flags.network, flags.caches), tags=[tag])
        if options.netrc:
            note(f"{job.name} takes its index credentials from {indexes.netrc_path()}.")
            options = replace(options, netrc="", secrets={**options.secrets, "netrc": indexes.netrc_path()})
        targets.append(bakefile.BakeTarget(job.name, (folder / job.name).absolute(), options))
    note(f"The contexts are in {folder}. bake alone verifies nothing; `imgtool build --all` does.")
    return bakefile.text(targets, groups)
