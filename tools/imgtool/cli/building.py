"""The `build` command: plan, render, build, verify, and only then tag."""

import contextlib
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import docker

from imgprobe import findings, manifest, output
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.verify import Request
from imgtool import resources
from imgtool.buildlog import BuildStep, Progress
from imgtool.cli import planning
from imgtool.engine import buildx, client, containers, disk
from imgtool.engine.client import Image
from imgtool.plan import platforms
from imgtool.plan.model import Plan
from imgtool.project import context, history, indexes
from imgtool.project.indexes import Access
from imgtool.project.settings import reference
from imgtool.render import render
from imgtool.report import building, note
from imgtool.verify import STRICT, verify_image

_LOGS_KEPT = 20


@dataclass(frozen=True)
class Flags:
    tag: str | None
    compression: str | None
    network: str | None
    min_free_gb: float | None
    verify: bool
    timeout: int


def build(project: planning.Flags, flags: Flags, as_json: bool) -> int:
    settings, access = planning.settle(project), indexes.access(project.ca_bundle)
    default_tag = f"imgtool-{settings.stack}:" + "-".join(f"sm{gpu.capability}" for gpu in settings.arch.gpus)
    tag = reference(default_tag if flags.tag is None else flags.tag, "--tag")
    with client.connect() as api:
        buildx.require()
        plan = planning.plan(settings, platforms.of_machine(api.info()["Architecture"]), access)
        disk.check(api, plan, flags.min_free_gb)
        compression = cast(buildx.Compression, flags.compression or "zstd")
        if compression == "zstd" and not client.keeps_compressed_layers(api):
            note("This engine does not use the containerd image store, so it will push the layers as gzip.")
        options = buildx.Options(
            compression, flags.network, access.ca_bundle, access.netrc(f.url for f in plan.downloads)
        )

        log, started = _new_log(plan), time.monotonic()
        note(f"Building. The whole log is {log}")
        try:
            image = _image(api, plan, options, access, log)
        except buildx.BuildFailed as failure:
            note(
                "\n".join([f"The end of the log of {failure.step}:", *(f"  | {x}" for x in failure.tail.splitlines())])
            )
            evidence = {"step": failure.step, "log": failure.tail, "log_file": str(log)}
            failed = Finding(
                "check.build", "fail", None, "read", tag, f"{failure.step} failed.", failure.remedy, evidence
            )
            return output.conclude([failed], as_json)
        note(f"Built in {time.monotonic() - started:.0f} s.")

        found = findings.from_json(containers.read_file(api, image.id, manifest.PATCH_REPORT_PATH) or b"")
        if flags.verify:
            note("Verifying, as an unknown user with a read-only root and no network.")
            found += verify_image(api, image, Request(timeout=flags.timeout), STRICT, note)
        if findings.ok(found):
            client.tag(api, image, tag)
            history.remember(settings.folder, image.id)
    return output.conclude([*found, _outcome(image, tag, findings.ok(found), flags.verify)], as_json)


def _new_log(plan: Plan) -> Path:
    folder = resources.cache_folder("logs")
    for old in sorted(folder.glob("*.log"))[:-_LOGS_KEPT]:
        old.unlink(missing_ok=True)
    with tempfile.NamedTemporaryFile(
        dir=folder, prefix=time.strftime("%Y%m%d-%H%M%S-"), suffix=".log", delete=False
    ) as file:
        return Path(file.name)


def _image(api: docker.APIClient, plan: Plan, options: buildx.Options, access: Access, log: Path) -> Image:
    progress = Progress()
    with tempfile.TemporaryDirectory(prefix="imgtool-") as folder, log.open("w", buffering=1, encoding="utf-8") as file:
        context.write(render(plan), Path(folder))
        with building.watch(progress) as show:

            def on_line(line: str, step: BuildStep | None) -> None:
                print(line, file=file)
                if step:
                    show(step)

            ids = buildx.build(Path(folder), options, progress, on_line, access.redact)
    for id in ids:
        with contextlib.suppress(BadInput):
            return client.find_image(api, id)
    raise MachineLacks(
        "The build ended, but its image is not in the engine.",
        "Select the engine's own builder with `docker buildx use default`.",
    )


def _outcome(image: Image, tag: str, passed: bool, verified: bool) -> Finding:
    short = image.id.removeprefix("sha256:")[:12]
    evidence = {"image": image.id, "tag": tag if passed else None, "verified": verified and passed}
    if passed:
        message = f"Image {short} is tagged {tag}{'' if verified else ', and was not verified'}."
        return Finding("check.build", "pass", None, "read", tag, message, None, evidence)
    remedy = (
        f"Mend the failures and build again. `docker run --rm -it {short}` opens it; `docker rmi {short}` removes it."
    )
    return Finding(
        "check.build", "fail", None, "read", tag, f"Image {short} failed, so {tag} was not moved.", remedy, evidence
    )
