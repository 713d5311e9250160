"""The `build` command: check, plan, build, verify, and only then tag."""

from dataclasses import dataclass, replace

import docker

from imgprobe import findings, manifest, output
from imgprobe.arch import ArchSet
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.verify import Request
from imgtool.check import check, waivers
from imgtool.cli import gate, planning
from imgtool.engine import buildx, client, containers, disk
from imgtool.plan import platforms
from imgtool.plan.inputs import Resolved
from imgtool.project import history, secrets
from imgtool.project.lookup import Project
from imgtool.project.resolve import resolve
from imgtool.report import note
from imgtool.verify import STRICT, verify_image


@dataclass(frozen=True)
class Flags:
    network: str | None
    min_free_gb: float | None
    verify: bool
    timeout: int


def build(project_flags: planning.Flags, flags: Flags, as_json: bool) -> int:
    project, wanted = planning.load(project_flags)
    with client.connect() as api:
        buildx.require()
        machine = api.info()["Architecture"]
        platform = planning.platforms_of(project.config, machine)[0]
        if platform != platforms.of_machine(machine):
            raise MachineLacks(
                f"The image is for {platform.docker}, and this engine runs on {machine}.",
                "Build on a machine of that kind, or point DOCKER_HOST at one.",
            )
        planning.warn_of_arm_systems(project_flags, platform)
        resolved = resolve(project, platform)
        found = waivers.apply(check(project.config, wanted.gpus, resolved), project.config.waive)
        if findings.ok(found):
            found += _build(api, project, wanted, resolved, flags)
        else:
            note("Nothing was built, since the lock cannot work. A finding can be waived in the config.")
    return output.conclude(found, as_json)


def _build(api: docker.APIClient, project: Project, wanted: ArchSet, resolved: Resolved, flags: Flags) -> list[Finding]:
    config = project.config
    access = replace(project.access, other_secrets=tuple(secrets.values(project.folder, config)))
    plan, files, absent = planning.context_of(project, wanted, resolved)
    if absent:
        raise BadInput(
            f"These local packages have no pyproject.toml or setup.py: {', '.join(absent)}.",
            "Run `git submodule update --init --recursive`, and see that .dockerignore does not hide them.",
        )
    disk.check(api, plan, flags.min_free_gb)
    if config.compression == "zstd" and not client.keeps_compressed_layers(api):
        note("This engine does not use the containerd image store, so it will push the layers as gzip.")

    tag = config.tag or f"imgtool-{plan.name}:" + "-".join(f"sm{gpu.capability}" for gpu in wanted.gpus)
    own = secrets.sources(project.folder, config)
    options = buildx.Options(
        config.compression, flags.network, access.ca_bundle, access.netrc(plan.addresses), own, config.ssh
    )
    image = gate.build_image(api, tag, files, options, access.redact)
    if isinstance(image, Finding):
        return [image]

    report = containers.read_file(api, image.id, manifest.PATCH_REPORT_PATH)
    found = findings.from_json(report) if report else []
    if flags.verify:
        note("Verifying, as an unknown user with a read-only root and no network.")
        found += verify_image(api, image, Request(timeout=flags.timeout), STRICT, note)
    found = waivers.apply(found, config.waive)
    outcome = gate.tag_if_passed(api, image, tag, found, flags.verify)
    if outcome.status == "pass":
        history.remember(project.folder, image.id)
    return [*found, outcome]
