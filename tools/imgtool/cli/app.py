"""The list of commands."""

from typing import Annotated

import typer

from imgprobe import __version__
from imgtool.cli.commands import build, ci, existing, setup, verify

app = typer.Typer(
    help="Builds GPU training images for Hopper and Blackwell, and proves them on any CPU machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"imgtool {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


for command in (
    build.build,
    build.check,
    build.render,
    verify.verify,
    existing.audit,
    existing.patch,
    ci.matrix,
    ci.promote,
    setup.init,
    setup.doctor,
    setup.prune,
    setup.schema,
):
    app.command()(command)
