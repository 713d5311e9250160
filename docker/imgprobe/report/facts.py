"""What a report says of the software and the node, gathered from its findings' evidence."""

from __future__ import annotations

from collections.abc import Iterable

from imgprobe.findings import Finding


def gather(findings: Iterable[Finding]) -> dict[str, str]:
    found: dict[str, str] = {}
    for finding in findings:
        evidence = finding.evidence
        if finding.id == "check.image":
            found["image"] = str(evidence.get("image"))
            digests = evidence.get("digests")
            found["digests"] = ", ".join(map(str, digests)) if isinstance(digests, list) else ""
            found["platform"] = str(evidence.get("platform") or "")
        elif finding.id == "node.gpus":
            found.update(GPUs=str(evidence.get("summary") or ""), driver=str(evidence.get("driver") or ""))
        elif finding.id == "imports.package":
            continue
        elif finding.probe == "imports" and "version" in evidence:
            found[f"{finding.id.partition('.')[2]} in {finding.subject}"] = str(evidence["version"])
            if evidence.get("cuda"):
                found[f"CUDA of torch in {finding.subject}"] = str(evidence["cuda"])
        elif finding.arch and evidence.get("ptxas"):
            assembler = f"{evidence.get('ptxas_version') or 'unknown'} at {evidence['ptxas']}"
            found[f"assembler for {finding.arch} in {finding.subject}"] = assembler
    return {name: value for name, value in found.items() if value}
