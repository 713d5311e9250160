"""The `verify` command."""

from dataclasses import replace
from pathlib import Path

from imgprobe import arch, devices, output, probes
from imgprobe import verify as probing
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.verify import Request
from imgtool.check import waivers
from imgtool.project import config_file, history
from imgtool.report import note


def verify(image: str | None, folder: Path, request: Request, user: str | None, read_only: bool, as_json: bool) -> int:
    probes.select(request.probes)
    if request.arch is not None:
        request = replace(request, arch=str(arch.parse(request.arch)))
    config, _ = config_file.find(folder)
    if not request.venvs:
        found = _in_image(image, folder, request, user, read_only, config.arch)
    elif image is not None or user or read_only:
        raise BadInput(
            "--venv verifies on this machine, with no container.", "Leave out IMAGE, --user and --read-only."
        )
    else:
        found = probing.verify(
            replace(request, arch=request.arch or config.arch), None, devices.detect(), output.progress
        )
    return output.conclude(waivers.apply(found, config.waive), as_json)


def _in_image(
    name: str | None, folder: Path, request: Request, user: str | None, read_only: bool, configured: str | None
) -> list[Finding]:
    from imgtool.engine import client
    from imgtool.plan import labels
    from imgtool.verify import Sandbox, verify_image

    with client.connect() as api:
        if name is None and not (name := history.last_built(folder)):
            raise BadInput(
                f"No image has been built in {folder.resolve()}.", "Name an image or a --venv, or build first."
            )
        image = client.find_image(api, name)
        note(f"Verifying {name}.")
        request = replace(request, arch=request.arch or image.labels.get(labels.ARCH) or configured)
        return verify_image(api, image, request, Sandbox(user, read_only), note)
