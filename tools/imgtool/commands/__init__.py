"""The list of commands, and what is done around each. A command's file is imported only when it is asked for."""

import contextlib
import functools
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from imgprobe import __version__
from imgprobe.errors import MachineLacks, ToolError, guarded
from imgprobe.masking import mask

# Each is the function of that name, in the file of that name. --help lists them in this order.
SUMMARIES = {
    "build": "Check the lock, build an image, verify it, and then tag or publish it.",
    "check": "Say from the lock alone what cannot work on the targets.",
    "render": "Write a context that plain `docker buildx build` builds.",
    "verify": "Test an image or a venv for each target, on its GPU if one is here.",
    "run": "Run a command in the project's image with your working tree, on real or simulated GPUs.",
    "shell": "Open a shell in the project's image, with your working tree.",
    "devcontainer": "Write a devcontainer.json that gives an editor the container of `imgtool run`.",
    "inspect": "Show an image's size by package and by layer, its GPU code, and its CUDA versions.",
    "diff": "Show what changed between two images, and what a node must pull.",
    "audit": "Read an image, venv, wheel or library, and say whether it can work on the targets.",
    "patch": "Give each Triton of an image or a venv a ptxas that supports the targets.",
    "matrix": "List the matrix's cells and check each, for people, a CI system or bake.",
    "export": "Write an image as one file, for enroot, pyxis or Apptainer.",
    "wheels": "Write the packages that are built from source as wheels, for uv or for `build --wheels`.",
    "promote": "Tag a published digest, if reports show that it passed on the required GPUs.",
    "init": "Write an imgtool.toml, from the folder's project and Dockerfile or for a built-in stack.",
    "lock": "Write a pylock.toml for a project that has no uv.lock, and lock any project's build requirements.",
    "doctor": "Check this machine: Docker or Podman, uv, the disk, and GPU access from containers.",
    "prune": "Remove imgtool's replaced images, leftover containers and build cache, and nothing else.",
    "schema": "Print the config's JSON schema.",
}


class _LoadingGroup(TyperGroup):
    """Lists the commands by their summaries alone, and loads the one that is asked for."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # Without short_help, the list of commands cuts each summary off at the end of the line.
        self.commands.update({name: TyperCommand(name, short_help=text) for name, text in SUMMARIES.items()})

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in SUMMARIES:
            self.commands[args[0]] = load(args[0])
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_LoadingGroup,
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
    """Apply --verbose and --engine, turn errors into messages, and exit with the status that the command returns."""

    def call(arguments: dict[str, Any]) -> int:
        with contextlib.ExitStack() as stack:
            if arguments["verbose"]:
                from imgtool import console

                stack.enter_context(console.commands_shown())
            if arguments.get("engine"):
                from imgtool.engine import client

                # The processes that clean up after a killed command must use the same one.
                os.environ[client.VARIABLE] = arguments["engine"]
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


def load(name: str) -> Any:
    """A command's file may have a class `Parser`, if it reads its arguments in a way of its own."""
    module = importlib.import_module(f"{__name__}.{name}")
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    register = single.command(name, help=SUMMARIES[name], cls=getattr(module, "Parser", None))
    register(_with_error_handling(getattr(module, name)))
    return typer.main.get_command(single)
