"""Starts imgprobe where it is to run: on this machine, or under Docker, Slurm, Apptainer or Kubernetes."""

from dataclasses import dataclass
from typing import Protocol

from imgprobe.findings import Finding
from imgprobe.harness.verification import Request, verify
from imgprobe.report.progress import Watcher
from imgprobe.system import devices


@dataclass(frozen=True)
class JobToSubmit:
    """A file that runs the verification once the user submits it to a cluster."""

    text: str


class Launcher(Protocol):
    def launch(self, request: Request, watcher: Watcher) -> list[Finding] | JobToSubmit:
        """Runs the probes and returns their findings, or returns a job that will run them."""


class LocalLauncher:
    def launch(self, request: Request, watcher: Watcher) -> list[Finding]:
        return verify(request, None, devices.detect(), watcher)
