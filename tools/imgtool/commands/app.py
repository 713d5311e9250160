"""The list of commands, and what is done around each of them."""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from imgprobe import __version__
from imgprobe.errors import MachineLacks, ToolError, guarded
from imgprobe.masking import mask
from imgtool.commands import (
    audit,
    build,
    check,
    diff,
    doctor,
    export,
    init,
    inspect,
    lock,
    matrix,
    patch,
    promote,
    prune,
    render,
    run_command,
    schema,
    shell,
    verify,
    wheels,
)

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


def _unexpected(error: Exception, verbose: bool) -> ToolError:
    next_step = "This is a bug in imgtool. Run the command again with --verbose, and report the traceback."
    if verbose:
        print(mask("".join(traceback.format_exception(error)), os.environ), end="", file=sys.stderr)
        next_step = "This is a bug in imgtool. Please report it, with the traceback above."
    frame = traceback.extract_tb(error.__traceback__)[-1]
    summary = mask(f"{type(error).__name__}: {error}", os.environ).partition("\n")[0][:300]
    return ToolError(
        f"imgtool did not expect this, at {Path(frame.filename).name}:{frame.lineno}: {summary}", next_step
    )


def _with_error_handling(command: Callable[..., int]) -> Callable[..., None]:
    """Apply --verbose, turn errors into messages, and exit with the status that the command returns."""

    def call(arguments: dict[str, Any]) -> int:
        with contextlib.ExitStack() as stack:
            if arguments["verbose"]:
                from imgtool.console import command_log

                stack.enter_context(command_log.shown())
            try:
                return command(**arguments)
            except (ToolError, BrokenPipeError, typer.Exit, typer.Abort, typer.BadParameter):
                raise
            except OSError as error:
                next_step = "Check that the path can be written to, and that its disk has room."
                raise MachineLacks(f"{error}.", next_step) from error
            except Exception as error:
                raise _unexpected(error, arguments["verbose"]) from error

    @functools.wraps(command)
    def exit_with_status(**arguments: Any) -> None:
        raise typer.Exit(guarded(lambda: call(arguments)))

    return exit_with_status


for command in (
    build.build,
    check.check,
    render.render,
    verify.verify,
    run_command.run,
    shell.shell,
    inspect.inspect,
    diff.diff,
    audit.audit,
    patch.patch,
    matrix.matrix,
    export.export,
    wheels.wheels,
    promote.promote,
    init.init,
    lock.lock,
    doctor.doctor,
    prune.prune,
    schema.schema,
):
    # Without short_help, the list of commands cuts each summary off at the end of the line.
    kind = run_command.WithTrailingCommand if command is run_command.run else None
    app.command(short_help=command.__doc__, cls=kind)(_with_error_handling(command))
