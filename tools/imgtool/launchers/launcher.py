"""The interface of the launchers: docker, local, srun, apptainer and kubernetes."""

from dataclasses import dataclass
from typing import Protocol

from imgprobe.findings import Finding
from imgprobe.harness.verification import Request
from imgprobe.report.progress import Watcher


@dataclass(frozen=True)
class JobToSubmit:
    """A file that runs the verification once the user submits it to a cluster."""

    text: str


class Launcher(Protocol):
    def launch(self, request: Request, watcher: Watcher) -> list[Finding] | JobToSubmit:
        """Runs the probes and returns their findings, or returns a job that will run them."""
