"""The `run` command."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from imgprobe.errors import BadInput
from imgtool.commands.options import ContainerNetwork, Folder, ImageOrLast, Variables, Verbose, Volumes


class WithTrailingCommand(TyperCommand):
    """Keeps what follows `--` apart, since the parser would take its first word for the optional IMAGE."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["words"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def run(
    context: typer.Context,
    image: ImageOrLast = None,
    simulate: Annotated[
        str | None, typer.Option(metavar="GPU", help="Simulate this GPU, such as h100, b200 or b300.")
    ] = None,
    venv: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Run in this venv of this machine, with no container.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many GPUs (default: all, or one simulated).")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="End a simulated run, with a pass, after N optimizer steps.")
    ] = None,
    env: Variables = None,
    volume: Volumes = None,
    network: ContainerNetwork = None,
    report: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the simulation's JSON, JUnit XML and Markdown here.")
    ] = None,
    folder: Folder = Path(),
    verbose: Verbose = False,
) -> int:
    """Run a command in the project's image with your working tree, on real or simulated GPUs."""
    from imgtool.commands import user_command

    source = context.get_parameter_source("network")
    if (simulate or venv) and source and source.name == "ENVIRONMENT":
        # IMGTOOL_NETWORK is set for builds, and must not open a simulation to the network.
        network = None
    place = user_command.Place(image, venv, folder, env or (), volume or (), network)
    if simulate is not None:
        from imgtool.commands import simulated_run

        request = simulated_run.request_of(simulate, gpus or 1, context.meta["words"], steps)
        return simulated_run.run(request, place, report)
    if flag := "--report" if report else "--steps" if steps else None:
        raise BadInput(f"{flag} is for a simulation.", f"Add --simulate b300, or leave out {flag}.")
    return user_command.run(place, context.meta["words"], gpus)
