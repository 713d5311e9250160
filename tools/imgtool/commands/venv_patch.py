"""Patches venvs of this machine."""

from imgprobe import arch
from imgprobe.assembler import patch
from imgprobe.report import identity
from imgtool.config import waivers
from imgtool.console.conclusion import conclude
from imgtool.project.project_options import ProjectOptions


def patch_venvs(options: ProjectOptions, folders: list[str], ptxas: str | None, as_json: bool) -> int:
    config, origin = options.config()
    found = patch.patch(folders, arch.parse(config.arch).gpus, config.ptxas, ptxas)
    checked = identity.checked_paths("venv", folders, origin)
    return conclude([checked, *waivers.unmatched(found, config.waive), *waivers.apply(found, config.waive)], as_json)
