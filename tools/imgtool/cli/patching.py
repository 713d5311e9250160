"""The `patch` command."""

from typing import cast

from imgprobe import arch, output
from imgprobe.assembler import patch
from imgprobe.assembler.rule import Mode
from imgprobe.errors import BadInput


def patch_venvs(folders: list[str], targets: str | None, ptxas: str | None, mode: str | None, as_json: bool) -> int:
    if targets is None:
        raise BadInput("No target GPUs were named.", "Name them, such as --arch 9.0,10.0,10.3.")
    return output.conclude(patch.patch(folders, arch.parse(targets).gpus, cast(Mode, mode or "auto"), ptxas), as_json)
