"""The `run` command."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from imgtool.cli.options import Folder, Verbose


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
    simulate: Annotated[str, typer.Option(metavar="GPU", help="The GPU to simulate, such as h100, b200 or b300.")],
    image: Annotated[str | None, typer.Argument(help="Default: the image last built for the project.")] = None,
    venv: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Run in this venv of this machine, with no container.")
    ] = None,
    gpus: Annotated[int, typer.Option(min=1, metavar="N", help="How many GPUs to simulate.")] = 1,
    report: Annotated[Path | None, typer.Option(metavar="DIR", help="Write JSON, JUnit XML and Markdown here.")] = None,
    folder: Folder = Path(),
    verbose: Verbose = False,
) -> int:
    """Run a command on a simulated GPU, and exit with its status."""
    from imgtool.pipeline import simulated_run

    request = simulated_run.request_of(simulate, gpus, context.meta["words"])
    return simulated_run.run(request, image, venv, folder, report)
