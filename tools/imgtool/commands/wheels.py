"""`imgtool wheels`: runs only a project's source builds, and writes their wheels to a folder."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgtool import console
from imgtool.build import BuildOptions, Planned, bake, passing, planning, preflight, reports, reuse
from imgtool.commands import flags
from imgtool.console import conclude_each
from imgtool.engine import image_builder
from imgtool.engine.daemon import connect
from imgtool.layers import wheel_folder
from imgtool.plan import SourceBuild
from imgtool.project import cells


def wheels(
    context: typer.Context,
    output: Annotated[
        Path, typer.Option("-o", "--output", file_okay=False, metavar="DIR", help="Where to write the wheels.")
    ],
    folder: flags.Folder = Path(),
    stack: flags.Stack = None,
    arch: flags.Arch = None,
    platform: flags.Platform = None,
    base: flags.Base = None,
    ca_bundle: flags.CaBundle = None,
    network: flags.Network = None,
    as_json: flags.Json = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    project = flags.project_options(context, folder, ca_bundle)
    wheel_folder.read_or_empty(output)
    with connect() as daemon, console.heartbeat(), contextlib.ExitStack() as cleanup:
        buildx, scratch = image_builder(), Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="imgtool-")))
        builds = planning.checked_builds(cells.for_machine(cells.plain(project), daemon.machine()))
        placed = preflight.assign_builders(passing(builds), BuildOptions(), daemon, buildx, cleanup)
        planned = [_for_wheels(planning.plan_build(x, BuildOptions(network=network)), scratch / x.name) for x in placed]
        inputs = {build: reuse.compile_inputs(build) for build in planned}
        bake.bake_builds(planned, buildx)
        for build in passing(planned):
            build.findings += _added(build, inputs[build], scratch / build.name, output)
    return conclude_each(reports(builds), as_json)


def _for_wheels(build: Planned, folder: Path) -> Planned:
    # An editable package's wheel only points to its folder.
    if not (exported := [each for each in build.plan.builds if not each.package.editable]):
        raise BadInput(
            "Nothing in this project is built from source, apart from editable packages.",
            "There are no wheels to export. uv can install every package from its index.",
        )
    dockerfile = build.files["Dockerfile"]
    assert isinstance(dockerfile, tuple)
    copies = "".join(f"COPY --from=compile-{each.name} /wheel/ /{each.name}/\n" for each in exported)
    files = {**build.files, "Dockerfile": (dockerfile[0] + f"\nFROM scratch\n{copies}".encode(), False)}
    return replace(build, files=files, bake_options=replace(build.bake_options, folder=folder))


def _added(
    build: Planned, compiled: list[tuple[SourceBuild, dict[str, str]]], built: Path, output: Path
) -> Iterator[Finding]:
    if compiled != reuse.compile_inputs(build):
        raise BadInput("A source or the base changed while the wheels were compiled.", "Run `imgtool wheels` again.")
    for each, inputs in compiled:
        if each.package.editable:
            continue
        path = wheel_folder.add(output, each.package.name, inputs, built / each.name)
        evidence = {"file": str(path.resolve()), "inputs": inputs}
        yield Finding("check.wheel-export", "pass", None, "read", each.package.name, f"Wrote {path}.", None, evidence)
