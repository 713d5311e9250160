"""`imgtool shell`: is `run` with a shell as its command."""

from pathlib import Path

from imgtool.commands import run
from imgtool.commands.options import ContainerNetwork, Folder, ImageOrLast, Variables, Verbose, Volumes


def shell(
    image: ImageOrLast = None,
    folder: Folder = Path(),
    env: Variables = None,
    volume: Volumes = None,
    network: ContainerNetwork = None,
    verbose: Verbose = False,
) -> int:
    return run.run_command(run.Place(image, None, folder, env or (), volume or (), network), run.SHELL)
