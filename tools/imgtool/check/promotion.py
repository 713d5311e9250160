"""Whether reports show that a digest has passed on the GPUs that it must."""

from collections.abc import Iterator, Mapping, Sequence

from imgprobe import findings
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu


def judge(
    reference: str, reports: Mapping[str, Sequence[Finding]], gpus: Sequence[Gpu], platforms: Sequence[str]
) -> Iterator[Finding]:
    """`reference` ends with its digest, `reports` are by file, and `platforms` are those of an index."""
    rerun = f"On that GPU, run `imgtool verify {reference} --require-gpu --json`, and give --report its output."
    usable = {}
    for name, report in reports.items():
        if problem := _why_unusable(report, reference.rpartition("@")[2]):
            yield Finding("check.report", "fail", None, "read", name, problem, rerun)
        else:
            usable[name] = report

    for gpu in gpus:
        ran = {name: ids for name, report in usable.items() if (ids := _ran_on(gpu, report))}
        if ran:
            message = f"{', '.join(ran)} shows it passing on {gpu.sm}."
            yield Finding("check.report", "pass", gpu.arch, "read", reference, message, None, {"reports": ran})
        else:
            message = f"No passing report shows it running on {gpu.sm} ({', '.join(gpu.names)})."
            yield Finding("check.report", "fail", gpu.arch, "read", reference, message, rerun)

    seen = {each.details.platform for report in usable.values() for each in _image_findings(report)}
    if usable and (unseen := [each for each in platforms if each not in seen]):
        yield Finding("check.report", "warn", None, "read", reference, f"No report is from {', '.join(unseen)}.", rerun)


def _ran_on(gpu: Gpu, report: Sequence[Finding]) -> list[str]:
    """The node's own checks show that the GPU works, and not that the image's kernels do."""
    passed = (f for f in report if (f.status, f.level, f.arch) == ("pass", "ran-on-gpu", gpu.arch))
    return sorted({f.id for f in passed if f.probe != "node"})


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
