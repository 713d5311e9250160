"""Verifies an image that was just built, as far as its daemon can, and not again if this very image has passed.

The launchers are imported only where a probe runs, since they bring most of imgprobe with them.
"""

import hashlib
from collections.abc import Sequence
from typing import Literal

from imgprobe import declarations, findings, manifest, probe_list
from imgprobe.findings import Finding
from imgprobe.harness import reuse
from imgprobe.report.progress import Lines
from imgtool import __version__, ci, console, resources, store
from imgtool.build import BuildOptions, Planned, Verified, bake
from imgtool.config import waivers
from imgtool.console import note
from imgtool.engine import gpu_access
from imgtool.engine.daemon import Daemon, Image
from imgtool.locks import Package
from imgtool.registry.errors import RegistryFailed
from imgtool.store import history

_FILE = "earlier-results.json"


class KeptResults(Lines):
    """This watches a verification, and takes the results from its logs."""

    def __init__(self, build: Verified, conditions: object, afresh: bool) -> None:
        super().__init__(note)
        plan, self._image, self._new = build.plan, build.image, ""
        # With templates of the project's own, nothing is known of what the top layers have.
        count = plan.changeable_layers if build.cell.project.config.templates is None else 0
        fixed = [self._image.layer_ids[: -count or None], self._image.env, self._image.workdir, plan.uv_pin]
        self._key = store.digest([conditions, history.key(build.cell.project.folder), fixed])[:32]
        self.files = {_FILE: (("" if afresh else history.kept_results(self._key)) or "{}").encode()}
        self._plan = plan if count else None

    def changeable(self, folder: str) -> reuse.Changeable | None:
        """`files` are put in this folder of the container."""
        if not (plan := self._plan):
            return None
        late = {package for layer in plan.late.layers for package in layer.packages}
        sites = {
            venv.site_packages: {x.name: _hashes(x) for x in venv.packages if x in late or x.editable}
            for venv in plan.venvs
        }
        return reuse.Changeable(sites, plan.project_folders, f"{folder}/{_FILE}")

    def log(self, name: str, text: str) -> None:
        if name == reuse.LOG_NAME:
            self._new = text

    def save(self) -> None:
        if self._new:
            history.keep_results(self._image.id, self._key, self._new)


def _hashes(package: Package) -> str:
    """Return nothing unless the lock fixes the package's content."""
    checksums = [wheel.checksum for wheel in package.wheels]
    return store.digest(checksums)[:16] if checksums and all(checksums) else ""


@console.doing("verifying the image.")
def verify_build(planned: Planned, image_ids: Sequence[str], options: BuildOptions) -> Verified | None:
    """Return None, with a finding, if the image cannot be had."""
    pushed_digest = None
    # A builder outside any daemon has pushed by digest, and what is verified is that digest.
    if repository := planned.bake_options.repository:
        pushed_digest, image_ids = image_ids[0], [f"{repository}@{image_ids[0]}"]
        note(f"Pulling {image_ids[0]}, to verify it.")
        try:
            planned.registry.pull(image_ids[0], planned.platform)
        except RegistryFailed as error:
            planned.findings += [Finding("check.push", "fail", None, "read", planned.tag, error.cause, error.next_step)]
            return None
    image = bake.find_built(planned.daemon, image_ids)
    build = Verified(**vars(planned), image=image, pushed_digest=pushed_digest)
    if options.verify:
        _verify(build, options)
    else:
        build.findings += waivers.apply(_patch_report(build.daemon, image), build.cell.project.config.waive)
    return build


def _patch_report(daemon: Daemon, image: Image) -> list[Finding]:
    def read() -> str:
        return (daemon.read_file(image, manifest.PATCH_REPORT_PATH) or b"").decode()

    report = history.remembered(image.id, "patch-report", read)
    return findings.from_json(report) if report else []


def _verify(build: Verified, options: BuildOptions) -> None:
    image, route = build.image, _route(build.daemon, build.image)
    conditions, results = _conditions(build, route, options.timeout), None
    # A project's own template may leave these out of the image, so its id does not vouch for them.
    exactly = [conditions, declarations.to_json(build.plan.declarations)]
    if not options.reverify and (found := history.kept_findings(image.id, exactly)):
        note("This very image was verified before, so that result stands. --reverify runs it again.")
        build.verification, build.verification_reused = route, True
    else:
        results = KeptResults(build, conditions, afresh=options.reverify)
        # A run that breaks off, or whose failure is waived, must not leave an earlier pass standing either.
        history.withdraw_passes(image.id)
        found = _patch_report(build.daemon, image)
        with ci.fold("Verify"):
            if route == "native":
                found = _with_probes(build, found, options.timeout, results)
            else:
                found += _of_other_cpu(build, image, route == "emulated", options.timeout)
        build.verification = "none" if build.python_is_broken else route
        # A failure may have been the machine's, and a GPU can go bad between builds.
        depends_on_gpu = any(each.level == "ran-on-gpu" or each.id == "check.gpu" for each in found)
        if findings.ok(found) and not depends_on_gpu and not build.python_is_broken:
            history.keep_findings(image.id, exactly, found)
    found = waivers.apply(found, build.cell.project.config.waive)
    build.findings += found
    history.add_findings(image.id, found)
    # These are only of the steps that passed, so they stand even if the image has failed.
    if results:
        results.save()


def _conditions(build: Verified, route: str, timeout: int) -> list[object]:
    """Return all that decides a verification besides the image."""
    probes = hashlib.sha256(repr(resources.probe_sources()).encode()).hexdigest()
    has_gpus = route == "native" and gpu_access.machine_has_driver()
    machine = [build.daemon.id(), route, has_gpus and gpu_access.visible()]
    asked = [[venv.path for venv in build.plan.venvs], build.plan.user]
    return [__version__, probes, machine, asked, str(build.cell.arch), timeout]


def _route(daemon: Daemon, image: Image) -> Literal["native", "emulated", "audited"]:
    if daemon.runs_natively(image):
        return "native"
    from imgtool.launchers import in_docker

    return "emulated" if in_docker.can_emulate(daemon, image) else "audited"


def _with_probes(build: Verified, earlier: Sequence[Finding], timeout: int, results: KeptResults) -> list[Finding]:
    from imgprobe.harness.verification import Request
    from imgtool.launchers import bootstrap, in_docker

    note("Verifying, as an unknown user with a read-only root and no network.")
    venvs = [venv.path for venv in build.plan.venvs]
    changeable = results.changeable(in_docker.FOLDER)
    request = Request(timeout=timeout, declarations=build.plan.declarations, changeable=changeable)
    ran = in_docker.verify_image(build.daemon, build.image, request, in_docker.STRICT, results, results.files)
    found = [*earlier, *ran]
    if reused := [each for each in found if each.details.reused]:
        probes = ", ".join(dict.fromkeys(each.probe for each in reused))
        message = (
            f"{len(reused)} results of {probes} are from an earlier build, since nothing that they read has changed. "
            "--reverify runs every step."
        )
        note(message)
        found.append(Finding("check.reuse", "pass", None, "read", build.image.id, message))
    build.python_is_broken = not bootstrap.probes_ran(found, venvs)
    found = bootstrap.with_skips(found)
    if not build.python_is_broken and build.plan.user:
        found.append(in_docker.start_as_own_user(build.daemon, build.image, f"{venvs[0]}/bin/python"))
    return found


def _of_other_cpu(build: Verified, image: Image, emulated: bool, timeout: int) -> list[Finding]:
    from imgprobe.harness.verification import Request
    from imgtool.launchers import image_reading, in_docker

    # The others compile C++ or train a model, which takes an emulator too long.
    quick = ("imports", "triton") if any(venv.triton for venv in build.plan.venvs) else ("imports",)
    probes = quick if emulated else ()
    more = f", and running {' and '.join(probes)} under emulation" if probes else ""
    note(f"Auditing{more}. The other probes need Docker on an {image.machine} machine.")
    found = image_reading.audit_image(build.daemon, image, build.cell.arch, None, note)
    if probes:
        request = Request(probes=probes, timeout=timeout, declarations=build.plan.declarations)
        found += in_docker.verify_emulated(build.daemon, image, request, note)
    message = f"The image is for {image.machine}, and Docker here is not. Run `imgtool verify` on such a machine."
    for name in probe_list.NAMES:
        if name not in ("audit", *probes):
            found.append(Finding(f"{name}.platform", "skip", None, "read", image.id, message))
    return found
