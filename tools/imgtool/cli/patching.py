"""The `patch` command, on venvs of this machine."""

from imgprobe import arch
from imgprobe.assembler import patch
from imgtool.check import waivers
from imgtool.cli import planning
from imgtool.report.conclusion import conclude


def patch_venvs(flags: planning.Flags, folders: list[str], ptxas: str | None, as_json: bool) -> int:
    config, _ = flags.config()
    found = patch.patch(folders, arch.parse(config.arch).gpus, config.ptxas, ptxas)
    return conclude(waivers.apply(found, config.waive), as_json)
