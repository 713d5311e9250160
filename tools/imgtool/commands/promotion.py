"""Whether reports show that a digest has passed on the GPUs that it must."""

from collections.abc import Iterator, Mapping, Sequence

from imgprobe import findings, probe_list
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu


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
