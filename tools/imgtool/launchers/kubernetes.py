"""A Job that runs the image's own imgprobe."""

import yaml

from imgprobe.harness.verification import Request
from imgtool.launchers import supplied


def job(image: str, request: Request, gpus: int, as_json: bool) -> str:
    # A pod's log mixes both streams, so it is a valid report only without the progress.
    arguments = [*supplied.flags(request), f"--image={image}", *["--json", "--quiet"] * as_json]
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
    document = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "imgtool-verify"},
        "spec": {"backoffLimit": 0, "template": {"spec": pod}},
    }
    return yaml.safe_dump(document, sort_keys=False, width=1000)
