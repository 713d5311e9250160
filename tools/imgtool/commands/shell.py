"""`imgtool shell`: is `run` with a shell as its command. After a failed verification it opens the image that failed."""

from pathlib import Path

from imgtool.commands import flags, run
from imgtool.console import note
from imgtool.engine.daemon import connect
from imgtool.launchers import user_container
from imgtool.store import history


def shell(
    image: flags.ImageOrLast = None,
    folder: flags.Folder = Path(),
    env: flags.Variables = None,
    env_file: flags.VariableFiles = None,
    volume: flags.Volumes = None,
    publish: flags.Ports = None,
    network: flags.ContainerNetwork = None,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    if image is None and (failed := history.last_failed(folder)):
        with connect() as daemon:
            if daemon.image(failed):
                note("This is the image of the last build, which failed verification.")
                image = failed
    place = run.Place(image, None, folder, run.variables_of(env_file, env), volume or (), network, publish or ())
    return run.run_command(place, user_container.SHELL)
