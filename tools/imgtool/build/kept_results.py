"""Carries the results of one build's verification over to the next, where imgprobe reuses those that still stand."""

from imgprobe.harness import reuse
from imgprobe.report.progress import Lines
from imgtool import store
from imgtool.build import Verified
from imgtool.console import note
from imgtool.launchers import in_docker
from imgtool.locks import Package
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
        self.changeable = None
        if count:
            late = {package for layer in plan.late.layers for package in layer.packages}
            sites = {
                venv.site_packages: {x.name: _hashes(x) for x in venv.packages if x in late or x.editable}
                for venv in plan.venvs
            }
            self.changeable = reuse.Changeable(sites, plan.project_folders, f"{in_docker.FOLDER}/{_FILE}")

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
