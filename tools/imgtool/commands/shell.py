"""`imgtool shell`: is `run` with a shell as its command."""

from pathlib import Path

from imgtool.commands import flags, run


def shell(
    image: flags.ImageOrLast = None,
    folder: flags.Folder = Path(),
    env: flags.Variables = None,
    volume: flags.Volumes = None,
    network: flags.ContainerNetwork = None,
    verbose: flags.Verbose = False,
) -> int:
    return run.run_command(run.Place(image, None, folder, env or (), volume or (), network), run.SHELL)
