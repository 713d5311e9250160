"""Chooses where the project's folder is in the image, so that neither it nor its neighbours hide anything."""

import posixpath
from collections.abc import Sequence
from pathlib import PurePosixPath

from imgprobe.errors import BadInput
from imgtool.config.schema import Config
from imgtool.plan import PlannedVenv

DEFAULT = "/opt/project"
# Copying into these would replace the links that /bin and /lib are, or mix with what a build keeps there.
_RESERVED = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/dev", "/proc", "/sys"),
    *("/etc/imgtool", "/opt/imgtool", "/opt/python", "/usr/local/cuda", "/wheel"),
)
_SHARED = ("/", "/etc", "/usr", "/var")


def in_image(home: str, folder: str) -> str:
    return posixpath.normpath(posixpath.join(home, folder))


def outside_folders(venvs: Sequence[PlannedVenv]) -> list[str]:
    """Return the folders of local packages that are not within the project's."""
    folders = {package.folder for venv in venvs for package in venv.packages if package.folder}
    return sorted(folder for folder in folders if _levels_up(folder))


def choose(config: Config, venvs: Sequence[PlannedVenv], folder: str) -> str:
    """`folder` is where the project is on this machine."""
    outside = outside_folders(venvs)
    home = config.source or DEFAULT
    problem = _problem(home, outside, venvs)
    if problem and not config.source and outside:
        # The folders above the project's come too, so that each relative path stays within the default.
        home = posixpath.join(DEFAULT, *PurePosixPath(folder).parts[1:][-max(map(_levels_up, outside)) :])
        problem = _problem(home, outside, venvs)
    if problem and config.source is not False and (config.source or not config.stack):
        raise BadInput(problem, "Set `source` to a folder of its own, such as /opt/work/apps/train.")
    return home


def _levels_up(folder: str) -> int:
    return PurePosixPath(folder).parts.count("..")


def _problem(home: str, outside: Sequence[str], venvs: Sequence[PlannedVenv]) -> str | None:
    for folder in (".", *outside):
        what = "The project's files" if folder == "." else f"The files of the dependency at {folder}"
        if _levels_up(folder) >= len(PurePosixPath(home).parts):
            return f"{what} would be above the image's root, with the project in {home}."
        place = PurePosixPath(in_image(home, folder))
        for venv in venvs:
            if place.is_relative_to(venv.path):
                return f"{what} would go to {place}, where the venv {venv.name} is."
        if str(place) in _SHARED or any(map(place.is_relative_to, _RESERVED)):
            return f"{what} would go to {place}, which belongs to the system."
    return None
