"""The launchers for Slurm, Apptainer and Kubernetes, and an image's name as each wants it."""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace

import yaml
from pydantic import TypeAdapter, ValidationError

from imgprobe import stored_commands
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.harness.verification import Request
from imgprobe.masking import EXTRA
from imgprobe.report import identity
from imgprobe.report.progress import Watcher
from imgtool.config import references
from imgtool.config.schema import Base
from imgtool.launchers import piped
from imgtool.launchers.piped import CommandPrefix

# The scheduler's choice of GPUs must reach the container, though the rest of the environment does not.
_KEPT = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", EXTRA)
# pyxis passes the job's environment into the container, where these would name the login node's files.
_OF_LOGIN_NODE = re.compile(
    r"CC|CXX|FC|(C|CXX|CPP|LD)FLAGS|CPATH|(C|CPLUS)_INCLUDE_PATH|(LD_)?LIBRARY_PATH|LD_PRELOAD|PYTHON\w*|BASH_ENV"
    r"|CUDA_(HOME|PATH|ROOT)|CUDNN_(HOME|PATH)|TRITON_\w*PATH|VIRTUAL_ENV|CONDA_\w*"
)


@dataclass(frozen=True)
class SrunLauncher:
    image: str | None
    """With no image, the request's venvs are verified on the node."""
    gpus: int | None = None
    arguments: Sequence[str] = ()

    def launch(self, request: Request, watcher: Watcher) -> list[Finding]:
        words = ["srun", f"--nodes={request.nodes}", f"--ntasks={request.nodes}", "--job-name=imgtool-verify"]
        if request.nodes > 1:
            # The first node has more to do than the others, and a node that fails must still send its report.
            words += ["--ntasks-per-node=1", "--label", "--wait=0", "--kill-on-bad-exit=0"]
        if self.gpus:
            words.append(f"--gres=gpu:{self.gpus}")
        remedy = "Give srun what this cluster needs, such as --launcher-arg=--partition=NAME."
        if self.image is None:
            return piped.run(CommandPrefix([*words, *self.arguments], remedy, folder=request.folder), request, watcher)
        words += [f"--container-image={for_pyxis(self.image)}", "--no-container-mount-home"]
        if any(map(_OF_LOGIN_NODE.fullmatch, os.environ)):
            kept = (name for name in os.environ if name.isidentifier() and not _OF_LOGIN_NODE.fullmatch(name))
            words.append(f"--export={','.join(kept)}")
        remedy += " An image needs the pyxis plugin, and any login in enroot's settings."
        return piped.run(CommandPrefix([*words, *self.arguments], remedy), replace(request, image=self.image), watcher)


@dataclass(frozen=True)
class ApptainerLauncher:
    image: str
    arguments: Sequence[str] = ()

    def launch(self, request: Request, watcher: Watcher) -> list[Finding]:
        kept = {f"APPTAINERENV_{name}": os.environ[name] for name in _KEPT if name in os.environ}
        remedy = "Check that `apptainer exec` runs this image, and `apptainer registry login`."
        # An empty home folder keeps the user's own packages and caches out of the container.
        with tempfile.TemporaryDirectory(prefix="imgtool-") as home:
            words = ["apptainer", "exec", "--nv", "--cleanenv", "--no-eval", f"--home={home}", "--no-mount=cwd"]
            words += [*self.arguments, for_apptainer(self.image)]
            return piped.run(CommandPrefix(words, remedy, kept), replace(request, image=self.image), watcher)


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


def kubernetes_job(image: str, request: Request, gpus: int, as_json: bool, runtime_class: str | None) -> str:
    """Return a file that runs the verification once the user submits it."""
    # A pod's log mixes both streams, so it is a valid report only without the progress.
    arguments = [*_flags(request), f"--image={image}", *(["--json", "--quiet"] if as_json else [])]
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


def is_image_file(name: str) -> bool:
    """Returns whether the name is that of an image file, which need only exist on the node."""
    return name.startswith(("/", "./", "../")) or name.endswith((".sqsh", ".squashfs", ".sif"))


def checked_name(name: str) -> str:
    """Returns the name without a scheme. The error does not repeat the name, since it may contain a login."""
    try:
        return str(TypeAdapter(Base).validate_python(name.removeprefix("docker://").replace("#", "/", 1)))
    except ValidationError:
        raise BadInput(
            "That is not an image's name.",
            "Give one such as registry.example.com/team/train@sha256:DIGEST. Logins go in the launcher's settings.",
        ) from None


def for_pyxis(name: str) -> str:
    """Returns enroot's form, REGISTRY#IMAGE:TAG, with a digest as the tag. Older releases refuse a name with both."""
    if is_image_file(name):
        return os.path.abspath(name)
    repository, version = references.repository(name), references.version(name)
    registry = references.named_registry(repository)
    path = repository.partition("/")[2] if registry else repository
    return f"{path}:{version}" if registry in (None, "docker.io") else f"{registry}#{path}:{version}"


def for_apptainer(name: str) -> str:
    if is_image_file(name):
        return os.path.abspath(name)
    repository, version = references.repository(name), references.version(name)
    return f"docker://{repository}{'@' if identity.digest_in(name) else ':'}{version}"
