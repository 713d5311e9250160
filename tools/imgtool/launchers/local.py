"""Verifies venvs on this machine, with no container."""

from imgprobe.findings import Finding
from imgprobe.harness.verification import Request, verify
from imgprobe.report.progress import Watcher
from imgprobe.system import devices


class LocalLauncher:
    def launch(self, request: Request, watcher: Watcher) -> list[Finding]:
        return verify(request, None, devices.detect(), watcher)
