"""What a report says of the software and the node, gathered from its findings' evidence."""

from __future__ import annotations

from collections.abc import Iterable

from imgprobe.findings import Finding


def gather(findings: Iterable[Finding]) -> dict[str, str]:
    found: dict[str, str] = {}
    for finding in findings:
        evidence = finding.details
        if finding.id == "check.image":
            found["image"] = evidence.image
            found["digests"] = ", ".join(evidence.digests)
            found["platform"] = evidence.platform
        elif finding.id == "node.gpus":
            found.update(GPUs=evidence.summary, driver=evidence.driver)
        elif finding.id == "imports.package":
            continue
        elif finding.probe == "imports" and evidence.version:
            found[f"{finding.id.partition('.')[2]} in {finding.subject}"] = evidence.version
            if evidence.cuda:
                found[f"CUDA of torch in {finding.subject}"] = evidence.cuda
        elif finding.arch and evidence.ptxas:
            assembler = f"{evidence.ptxas_version or 'unknown'} at {evidence.ptxas}"
            found[f"assembler for {finding.arch} in {finding.subject}"] = assembler
    return {name: value for name, value in found.items() if value}
