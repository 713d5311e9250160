"""`imgtool patch`: patches venvs of this machine, or adds a layer to an image."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from imgprobe import arch, findings
from imgprobe.arch import ArchSet
from imgprobe.assembler.patch import patch as patch_tritons
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.harness.protocol import PatchRequest
from imgprobe.harness.verification import Request
from imgprobe.probe_list import DEFAULT_TIMEOUT
from imgprobe.report import identity
from imgprobe.report.progress import Lines
from imgtool.access import indexes
from imgtool.build import bake
from imgtool.commands import flags
from imgtool.config import platforms, waivers
from imgtool.config.schema import Config
from imgtool.console import conclude, note
from imgtool.context import Item
from imgtool.engine import image_builder
from imgtool.engine.bakefile import Options
from imgtool.engine.daemon import Daemon, Image, connect
from imgtool.launchers import bootstrap, in_docker
from imgtool.launchers.in_docker import Sandbox, verify_image
from imgtool.locks import Target, stacks
from imgtool.plan import waiver_arguments
from imgtool.plan.make import make_patch
from imgtool.project import declarations
from imgtool.project.cells import ProjectOptions
from imgtool.publish import tag_if_passed
from imgtool.render import render_patch

_SPARE = "spare-ptxas"


def patch(
    context: typer.Context,
    image: Annotated[str | None, typer.Argument(help="An image to add one layer to. It needs --tag.")] = None,
    tag: flags.Tag = None,
    venv: flags.Venvs = None,
    folder: flags.Folder = Path(),
    arch: flags.Arch = None,
    ptxas: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --venv, the CUDA toolkit's ptxas (default: look for one).")
    ] = None,
    ptxas_mode: flags.Mode = None,
    ca_bundle: flags.CaBundle = None,
    no_verify: flags.NoVerify = False,
    timeout: flags.Timeout = DEFAULT_TIMEOUT,
    as_json: flags.Json = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    project = flags.project_options(context, folder, ca_bundle)
    if venv and image is None:
        return patch_venvs(project, venv, ptxas, as_json)
    if image is None or venv or ptxas:
        raise BadInput("Patch either an image or venvs.", "Give IMAGE --tag NAME, or --venv DIR [--ptxas FILE].")
    from imgtool.commands.patch import patch_image

    return patch_image(project, image, not no_verify, timeout, as_json)


def patch_venvs(options: ProjectOptions, folders: list[str], ptxas: str | None, as_json: bool) -> int:
    config, origin = options.config()
    found = patch_tritons(folders, arch.parse(config.arch).gpus, config.ptxas, ptxas)
    checked = identity.checked_paths("venv", folders, origin)
    return conclude([checked, *waivers.unmatched(found, config.waive), *waivers.apply(found, config.waive)], as_json)


@dataclass
class _PatchLayer:
    tag: str
    files: Mapping[str, Item]
    findings: list[Finding]
    name: str = "patch"
    bake_options: Options = field(default_factory=lambda: Options(compression=None))


def patch_image(options: ProjectOptions, name: str, verify: bool, timeout: int, as_json: bool) -> int:
    config, origin = options.config()
    if options.settings.get("tag") is None or config.tag is None:
        raise BadInput("The patched image needs a name.", "Give it one with --tag.")
    wanted = arch.parse(config.arch)
    with connect() as daemon:
        buildx = image_builder()
        builder = buildx.default_builder(daemon.machine())
        image = daemon.find_image(name)
        if not image.tags:
            raise BadInput(f"{name} has no tag, and a build can only start from one.", "Give it one with `docker tag`.")
        found, patch_request, spare = _trial(daemon, image, wanted, config, options.ca_bundle)
        found = [identity.checked_image(name, origin), *waivers.apply(found, config.waive)]
        if not findings.ok(found):
            note("No other ptxas can fix it, so nothing was tagged.")
            return conclude(found, as_json)

        command = layer_command(patch_request, waiver_arguments(config.waive))
        plan = make_patch(image.tags[0], image.user, image.env, wanted, found, command)
        files: dict[str, Item] = {**render_patch(plan), **{path: (content, True) for path, content in spare.items()}}
        layer = _PatchLayer(config.tag, files, findings=[])
        if not (baked := bake.bake([layer], builder, buildx, redact=str)):
            return conclude([*found, *layer.findings], as_json)
        patched = bake.find_built(daemon, baked[layer.name].image_ids)
        if verify:
            note("Verifying.")
            request = Request(timeout=timeout, declarations=declarations.of_config(config))
            probed = verify_image(daemon, patched, request, Sandbox(), Lines(note))
            found += waivers.apply(bootstrap.with_skips(probed), config.waive)
        found += waivers.unmatched(found, config.waive)
        verified = verify and bootstrap.probes_ran(found)
        return conclude([*found, tag_if_passed(daemon, patched, config.tag, found, verified)], as_json)


def _trial(
    daemon: Daemon, image: Image, wanted: ArchSet, config: Config, ca_bundle: Path | None
) -> tuple[list[Finding], PatchRequest, dict[str, bytes]]:
    """Patches a throwaway container. Returns the findings, and the request and files that gave them."""
    request, spare = PatchRequest(str(wanted), config.ptxas), {}
    found = in_docker.send(daemon, image, request, Lines(note), user="0")
    if config.ptxas == "auto" and any(f.id == "patch.assembler" and f.status == "fail" for f in found):
        note("The image has no ptxas that suits the targets. Fetching CUDA 12.9's.")
        with tempfile.TemporaryDirectory() as folder:
            target = Target("3.13", platforms.of_machine(image.machine))
            spare = {_SPARE: stacks.fetch_spare(target, indexes.access(ca_bundle), Path(folder)).read_bytes()}
        request = PatchRequest(request.arch, request.mode, f"{in_docker.FOLDER}/{_SPARE}")
        found = in_docker.send(daemon, image, request, Lines(note), user="0", programs=spare)
    # In the trial, the image's own environment variables were still in force. The layer replaces them.
    return [f for f in found if f.id != "patch.variable"], request, spare


def layer_command(request: PatchRequest, waiver_arguments: Sequence[str]) -> list[str]:
    """Returns the command for a Dockerfile's RUN step. People read its output, so it uses imgprobe's own flags."""
    arguments = ["patch", "--all", f"--arch={request.arch}", f"--ptxas-mode={request.mode}"]
    if request.spare:
        arguments.append(f"--spare={request.spare}")
    arguments += [*waiver_arguments, "--record"]
    return bootstrap.in_any_python(in_docker.code_to_run("imgprobe"), arguments, "imgprobe found no Python")
