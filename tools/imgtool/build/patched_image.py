"""Patches an image that someone else built: try it in a container, add one layer, verify, tag."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from imgprobe import arch, findings
from imgprobe.arch import ArchSet
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.harness.protocol import PatchRequest
from imgprobe.harness.verification import Request
from imgprobe.report import identity
from imgtool.access import indexes
from imgtool.build import bake, image_patch
from imgtool.config import platforms, waivers
from imgtool.config.schema import Config
from imgtool.console import note
from imgtool.console.conclusion import conclude
from imgtool.context.context import Item
from imgtool.engine.bakefile import Options
from imgtool.engine.buildx import Buildx
from imgtool.engine.daemon import Daemon, Image, connect
from imgtool.launchers import unprobed
from imgtool.launchers.container import Sandbox, verify_image
from imgtool.locks import stacks
from imgtool.locks.target import Target
from imgtool.plan.model import waiver_arguments
from imgtool.plan.patch_layer import make_patch
from imgtool.project import declarations
from imgtool.project.project_options import ProjectOptions
from imgtool.publish.tag import tag_if_passed
from imgtool.render import render_patch

_SPARE = "spare-ptxas"


@dataclass
class _PatchLayer:
    tag: str
    files: Mapping[str, Item]
    findings: list[Finding]
    name: str = "patch"
    bake_options: Options = field(default_factory=lambda: Options(compression=None))
    stages_that_ran: Collection[str] = ()
    image_ids: Sequence[str] = ()


def patch_image(options: ProjectOptions, name: str, verify: bool, timeout: int, as_json: bool) -> int:
    config, origin = options.config()
    if options.settings.get("tag") is None or config.tag is None:
        raise BadInput("The patched image needs a name.", "Give it one with --tag.")
    wanted = arch.parse(config.arch)
    with connect() as daemon:
        buildx = Buildx()
        builder = buildx.default_builder(daemon.machine())
        image = daemon.find_image(name)
        if not image.tags:
            raise BadInput(f"{name} has no tag, and a build can only start from one.", "Give it one with `docker tag`.")
        found, patch_request, spare = _trial(daemon, image, wanted, config, options.ca_bundle)
        found = [identity.checked_image(name, origin), *waivers.apply(found, config.waive)]
        if not findings.ok(found):
            note("No other ptxas can fix it, so nothing was tagged.")
            return conclude(found, as_json)

        command = image_patch.layer_command(patch_request, waiver_arguments(config.waive))
        plan = make_patch(image.tags[0], image.user, image.env, wanted, found, command)
        files: dict[str, Item] = {**render_patch(plan), **{path: (content, True) for path, content in spare.items()}}
        layer = _PatchLayer(config.tag, files, findings=[])
        bake.bake([layer], builder, buildx, redact=str)
        if layer.findings:
            return conclude([*found, *layer.findings], as_json)
        patched = bake.find_built(daemon, layer.image_ids)
        if verify:
            note("Verifying.")
            request = Request(timeout=timeout, declarations=declarations.of_config(config))
            found += waivers.apply(
                unprobed.with_skips(verify_image(daemon, patched, request, Sandbox(), note)), config.waive
            )
        found += waivers.unmatched(found, config.waive)
        verified = verify and unprobed.probes_ran(found)
        return conclude([*found, tag_if_passed(daemon, patched, config.tag, found, verified)], as_json)


def _trial(
    daemon: Daemon, image: Image, wanted: ArchSet, config: Config, ca_bundle: Path | None
) -> tuple[list[Finding], PatchRequest, dict[str, bytes]]:
    """Patches a throwaway container. Returns the findings, and the request and files that gave them."""
    request, spare = PatchRequest(str(wanted), config.ptxas), {}
    found = image_patch.try_patch(daemon, image, request, note)
    if config.ptxas == "auto" and any(f.id == "patch.assembler" and f.status == "fail" for f in found):
        note("The image has no ptxas that suits the targets. Fetching CUDA 12.9's.")
        with tempfile.TemporaryDirectory() as folder:
            target = Target("3.13", platforms.of_machine(image.machine))
            spare = {_SPARE: stacks.fetch_spare(target, indexes.access(ca_bundle), Path(folder)).read_bytes()}
        request = PatchRequest(request.arch, request.mode, image_patch.path_of(_SPARE))
        found = image_patch.try_patch(daemon, image, request, note, programs=spare)
    # In the trial, the image's own environment variables were still in force. The layer replaces them.
    return [f for f in found if f.id != "patch.variable"], request, spare
