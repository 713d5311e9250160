"""The `shell` command."""

from pathlib import Path

from imgtool.commands.options import ContainerNetwork, Folder, ImageOrLast, Variables, Verbose, Volumes


def shell(
    image: ImageOrLast = None,
    folder: Folder = Path(),
    env: Variables = None,
    volume: Volumes = None,
    network: ContainerNetwork = None,
    verbose: Verbose = False,
) -> int:
    """Open a shell in the project's image, with your working tree."""
    from imgtool.commands import user_command

    return user_command.run(
        user_command.Place(image, None, folder, env or (), volume or (), network), user_command.SHELL
    )
