"""The `diff` command."""

from typing import Annotated

import typer

from imgtool.commands.options import Arch, Verbose, joined


def diff(
    old: Annotated[str, typer.Argument(help="The earlier image.")],
    new: Annotated[str, typer.Argument(help="The later image.")],
    arch: Arch = None,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    verbose: Verbose = False,
) -> int:
    """Show what changed between two images, and what a node must pull."""
    from imgtool.inspection import image_inspection

    return image_inspection.diff(old, new, joined(arch), as_markdown, as_json)
