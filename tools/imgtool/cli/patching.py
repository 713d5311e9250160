"""The `patch` command, on venvs of this machine."""

from imgprobe import arch, output
from imgprobe.assembler import patch
from imgtool.check import waivers
from imgtool.cli import planning


def patch_venvs(flags: planning.Flags, folders: list[str], ptxas: str | None, as_json: bool) -> int:
    config, _ = flags.config()
    found = patch.patch(folders, arch.parse(config.arch).gpus, config.ptxas, ptxas)
    return output.conclude(waivers.apply(found, config.waive), as_json)
