"""`imgtool promote`: moves a registry's tag to a digest, if reports show that it passed on the required GPUs."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from imgprobe import arch, findings, probe_list
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgtool.commands import flags
from imgtool.config import config_file, references
from imgtool.config.schema import REFERENCE, Config
from imgtool.console import conclude, note
from imgtool.plan import labels
from imgtool.registry import Registry
from imgtool.registry.errors import Absent, RegistryFailed


def promote(
    image: Annotated[str, typer.Argument(metavar="REPOSITORY@DIGEST")],
    tag: Annotated[list[str], typer.Option("--tag", "-t", metavar="NAME", help="The tag to move.")],
    report: Annotated[list[Path], typer.Option(metavar="FILE", help="What `verify --json` printed on a GPU.")],
    arch_list: Annotated[
        list[str] | None,
        typer.Option(
            "--arch", metavar="LIST", help="The GPUs that it must have run on (default: all that it is built for)."
        ),
    ] = None,
    accept_command: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Take this `gpu` command's pass as proof of a GPU run.")
    ] = None,
    ca_bundle: flags.CaBundle = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> int:
    if not re.fullmatch(REFERENCE + "@sha256:[0-9a-f]{64}", image):
        raise BadInput(
            f"{image!r} is not REPOSITORY@sha256:DIGEST.",
            "A tag could have moved since it was verified. `build --push` reports the digest, in check.push.",
        )
    for each in tag:
        config_file.with_flags(Config(), {"tag": each})
    wanted = arch.parse(flags.joined(arch_list)) if arch_list else None
    reports = {str(path): _read(path) for path in report}
    digest = image.rpartition("@")[2]
    image, remote = f"{references.repository(image)}@{digest}", Registry(note, ca_bundle=ca_bundle)
    try:
        platforms = list(filter(None, remote.images(image).values()))
    except Absent as error:
        raise BadInput(error.cause, error.next_step) from None
    wanted = wanted or arch.parse(",".join(each.get(labels.ARCH, "") for each in remote.labels(image)))

    of_index = platforms if len(platforms) > 1 else ()
    found = list(judge(image, reports, wanted.gpus, of_index, accept_command or ()))
    if not findings.ok(found):
        return conclude(found, as_json)
    for each in tag:
        remote.require_write_access(each)
    return conclude([*found, *_move(remote, image, list(dict.fromkeys(tag)))], as_json)


def _move(remote: Registry, reference: str, tags: Sequence[str]) -> Iterator[Finding]:
    """A registry moves one tag at a time, and may refuse a tag only as it is written."""
    for count, tag in enumerate(tags):
        try:
            digest = remote.name(tag, [reference])
        except RegistryFailed as error:
            moved, unmoved = tags[:count], tags[count:]
            if not moved:
                raise RegistryFailed(f"No tag was moved. {error.cause}", error.next_step) from None
            message = f"{error.cause.rstrip('.')}. Moved: {', '.join(moved)}. Not moved: {', '.join(unmoved)}."
            evidence = {"moved": moved, "not_moved": unmoved}
            yield Finding("check.push", "fail", None, "read", tag, message, error.next_step, evidence)
            return
        yield Finding(
            "check.push", "pass", None, "read", tag, f"It now names {digest}.", None, {"tag": tag, "digest": digest}
        )


def _read(path: Path) -> list[Finding]:
    text = config_file.read_text(path)
    try:
        found, whole = findings.from_json(text), json.loads(text)
        if whole.get("schema") != findings.SCHEMA:
            raise ValueError(f"its schema is {whole.get('schema')!r}, and this imgtool reads {findings.SCHEMA}")
        if whole.get("ok") is not findings.ok(found):
            raise ValueError("its `ok` disagrees with its findings, so it has been edited")
        return found
    except ValueError as error:
        cause = f"{path} is not a report: {error}."
        raise BadInput(cause, "Give --report the output of `imgtool verify --json`.") from None


def judge(
    reference: str,
    reports: Mapping[str, Sequence[Finding]],
    gpus: Sequence[Gpu],
    platforms: Sequence[str],
    accepted_commands: Sequence[str] = (),
) -> Iterator[Finding]:
    """`reference` ends with its digest, `reports` are by file, and `platforms` are those of an index."""
    rerun = f"On that GPU, run `imgtool verify {reference} --require-gpu --json`, and give --report its output."
    usable = {}
    for name, report in reports.items():
        if problem := _why_unusable(report, reference.rpartition("@")[2]):
            yield Finding("check.report", "fail", None, "read", name, problem, rerun)
        else:
            usable[name] = report

    everything = [finding for report in usable.values() for finding in report]
    for gpu in gpus:
        ran = {name: ids for name, report in usable.items() if (ids := _proof(gpu, report, accepted_commands))}
        if ran:
            yield _passed(reference, gpu, ran, everything)
            continue
        message, remedy = f"No passing report shows it running on {gpu.sm} ({', '.join(gpu.names)}).", rerun
        if commands := [id for id in _ran_on(gpu, everything) if id.startswith("commands.")]:
            message += " Only your own commands passed there, and imgtool cannot see whether they used the GPU."
            remedy = f"If one does, add --accept-command {commands[0].removeprefix('commands.')}."
        yield Finding("check.report", "fail", gpu.arch, "read", reference, message, remedy)
    yield from _waived_failures(everything)

    seen = {each.details.platform for report in usable.values() for each in _image_findings(report)}
    if usable and (unseen := [each for each in platforms if each not in seen]):
        yield Finding("check.report", "warn", None, "read", reference, f"No report is from {', '.join(unseen)}.", rerun)


def _passed(reference: str, gpu: Gpu, ran: Mapping[str, list[str]], everything: Sequence[Finding]) -> Finding:
    ids = sorted({id for each in ran.values() for id in each})
    message = f"{', '.join(ran)} shows {', '.join(ids)} passing on {gpu.sm}."
    own = [finding for finding in everything if finding.arch == gpu.arch]
    tried = {finding.id for finding in own if finding.level == "ran-on-gpu"}
    usual = {probe.gpu_id for probe in probe_list.PROBES if probe.gpu_id}
    skipped = {finding.id for finding in own if finding.status == "skip" and finding.probe != "simulate"}
    if not_run := sorted((usual | skipped) - tried):
        message += f" These did not run on it: {', '.join(not_run)}."
    if waived := sorted({finding.id for finding in own if finding.details.waived_status == "fail"}):
        message += f" These failed on it, and are waived: {', '.join(waived)}."
    evidence = {"reports": ran, "not_run": not_run, "waived_failures": waived}
    return Finding("check.report", "pass", gpu.arch, "read", reference, message, None, evidence)


def _waived_failures(everything: Sequence[Finding]) -> Iterator[Finding]:
    waived = {(f.id, f.arch, f.subject): f for f in everything if f.details.waived_status == "fail"}
    for finding in waived.values():
        message = f"{finding.id} failed, and is waived. {finding.message}"
        yield Finding("check.report", "warn", finding.arch, "read", finding.subject, message, finding.remedy)


def _ran_on(gpu: Gpu, report: Sequence[Finding]) -> list[str]:
    return sorted({f.id for f in report if (f.status, f.level, f.arch) == ("pass", "ran-on-gpu", gpu.arch)})


def _proof(gpu: Gpu, report: Sequence[Finding], accepted_commands: Sequence[str]) -> list[str]:
    """The node's own checks show that the GPU works, and not that the image's kernels do. A command may use no GPU."""
    accepted = {f"commands.{name.removeprefix('commands.')}" for name in accepted_commands}
    return [id for id in _ran_on(gpu, report) if id in accepted or not id.startswith(("node.", "commands."))]


def _image_findings(report: Sequence[Finding]) -> list[Finding]:
    return [f for f in report if (f.id, f.status) == ("check.image", "pass") and isinstance(f.evidence, dict)]


def _why_unusable(report: Sequence[Finding], digest: str) -> str | None:
    images = _image_findings(report)
    if not images:
        return "This report does not say which image it is about."
    # A build's report may cover several images, and then a pass could be any one's.
    for image in images:
        digests = image.details.digests
        if digest not in digests:
            other = " or ".join(digests) or "another image"
            return f"This report is for {other}, not {digest}."
    if not findings.ok(report):
        return f"This report has failures: {', '.join(dict.fromkeys(f.id for f in report if f.status == 'fail'))}."
    return None
