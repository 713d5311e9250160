"""Writes a Kubernetes Job that runs the image's own imgprobe."""

from dataclasses import dataclass

import yaml

from imgprobe import stored_commands
from imgprobe.harness.verification import Request
from imgprobe.report.progress import Watcher
from imgtool.launchers.launcher import JobToSubmit


@dataclass(frozen=True)
class KubernetesLauncher:
    image: str
    gpus: int
    as_json: bool
    runtime_class: str | None = None

    def launch(self, request: Request, watcher: Watcher) -> JobToSubmit:
        arguments = [*_flags(request), f"--image={self.image}"]
        if self.as_json:
            # A pod's log mixes both streams, so it is a valid report only without the progress.
            arguments += ["--json", "--quiet"]
        return JobToSubmit(_job(self.image, arguments, self.gpus, self.runtime_class))


def _flags(request: Request) -> list[str]:
    """The image's imgprobe may be older than this imgtool, so only flags that every release has may be used."""
    repeated = {"venv": request.venvs, "probe": request.probes, "recipe": request.recipes}
    single = {"arch": request.arch, "ranks": request.ranks, "timeout": f"{request.timeout:.0f}"}
    flags = [f"--{name}={value}" for name, values in repeated.items() for value in values]
    flags += [f"--{name}={value}" for name, value in single.items() if value]
    if request.require_gpu:
        flags.append("--require-gpu")
    if request.commands:
        flags.append(f"--commands={stored_commands.to_json(request.commands)}")
    return flags


def _job(image: str, arguments: list[str], gpus: int, runtime_class: str | None) -> str:
    container = {
        "name": "verify",
        "image": image,
        "command": ["imgprobe", "verify"],
        # Kubernetes expands $(NAME) in these, and takes $$ for one $.
        "args": [argument.replace("$", "$$") for argument in arguments],
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    pod = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    if runtime_class:
        pod["runtimeClassName"] = runtime_class
    document = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "imgtool-verify"},
        "spec": {"backoffLimit": 0, "template": {"spec": pod}},
    }
    return yaml.safe_dump(document, sort_keys=False, width=1000)
