"""Verifies an image that was just built, as far as its engine can, and not again if this very image has passed."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from imgprobe import declarations, findings, manifest, probe_list
from imgprobe.arch import ArchSet
from imgprobe.findings import Finding
from imgprobe.harness.verification import Request
from imgtool import resources
from imgtool.check import unprobed
from imgtool.ci import github
from imgtool.console import note
from imgtool.engine.daemon import Daemon, Image
from imgtool.launchers import own_user
from imgtool.launchers.container import STRICT, verify_image
from imgtool.launchers.image_audit import audit_image
from imgtool.plan.model import Plan
from imgtool.project import history


@dataclass(frozen=True)
class Proof:
    findings: Sequence[Finding]
    probed: bool
    reused: bool = False
    no_python: bool = False
    """The probes were started, but the image's Python does not run, so none of them did."""


def unproven(daemon: Daemon, image: Image) -> Proof:
    report = daemon.read_file(image, manifest.PATCH_REPORT_PATH)
    return Proof(findings.from_json(report) if report else [], probed=False)


def prove(daemon: Daemon, image: Image, arch: ArchSet, timeout: int, again: bool, plan: Plan | None = None) -> Proof:
    declared = plan.declarations if plan else declarations.Declarations()
    venvs = [venv.path for venv in plan.venvs] if plan else []
    native = daemon.runs_natively(image)
    sources = hashlib.sha256(repr(resources.probe_sources()).encode()).hexdigest()
    # A project's own template may leave the declarations out of the image, so its id does not vouch for them.
    conditions = (sources, daemon.id(), os.path.exists("/dev/nvidiactl"), declarations.to_json(declared))
    if not again and (kept := history.kept_findings(image.id, conditions)):
        note("This very image was verified before, so that result stands. --reverify runs it again.")
        return Proof(kept, native, reused=True)

    found = list(unproven(daemon, image).findings)
    with github.fold("Verify"):
        if native:
            note("Verifying, as an unknown user with a read-only root and no network.")
            found += verify_image(daemon, image, Request(timeout=timeout, declarations=declared), STRICT, note)
            if not unprobed.probes_ran(found, venvs):
                return Proof(unprobed.with_skips(found), probed=False, no_python=True)
            found = unprobed.with_skips(found)
            if plan and plan.user:
                found.append(own_user.start_as_own_user(daemon, image, f"{venvs[0]}/bin/python"))
        else:
            note(f"Auditing. The other probes need an engine on {image.machine}.")
            found += audit_image(daemon, image, arch, None, note)
            message = f"The image is for {image.machine}, and this engine is not. `imgtool verify` on one runs it."
            others = (name for name in probe_list.NAMES if name != "audit")
            found += [Finding(f"{name}.platform", "skip", None, "read", image.id, message) for name in others]
    # A failure may have been the machine's, and a GPU can go bad between builds.
    if findings.ok(found) and all(each.level != "ran-on-gpu" and each.id != "check.gpu" for each in found):
        history.keep_findings(image.id, conditions, found)
    return Proof(found, native)
