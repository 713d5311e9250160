"""Keeps a report honest when a Python did not run, and so the probes that need it did not either."""

from collections.abc import Sequence

from imgprobe import probe_list
from imgprobe.findings import Finding

_NO_PYTHON = "imports.python"


def probes_ran(found: Sequence[Finding], venvs: Sequence[str] = ()) -> bool:
    """Return whether anything was probed. `venvs` are the image's own, and a probe of another Python does not count."""
    broken = {finding.subject for finding in found if finding.id == _NO_PYTHON}
    if not broken:
        return True
    if venvs and broken >= set(venvs):
        return False
    return any(finding.level != "read" and finding.probe != probe_list.COMMANDS.name for finding in found)


def with_skips(found: Sequence[Finding], chosen: Sequence[str] = ()) -> list[Finding]:
    """Add a skip for each probe that did not run in a Python that is broken."""
    skips = []
    for broken in (finding for finding in found if finding.id == _NO_PYTHON):
        for probe in probe_list.select(chosen):
            needs_no_venv = probe in (probe_list.AUDIT, probe_list.COMMANDS)
            if needs_no_venv and any(finding.probe == probe.name for finding in found):
                continue
            message = f"The probe {probe.name} did not run, because Python does not start."
            skips.append(Finding(f"{probe.name}.start", "skip", None, "read", broken.subject, message))
    return [*found, *skips]
