"""The launchers for Slurm and Apptainer."""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace

from imgprobe.findings import Finding
from imgprobe.harness.verification import Request
from imgprobe.masking import EXTRA
from imgprobe.report.progress import Watcher
from imgtool.launchers import image_names, piped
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
        words += [f"--container-image={image_names.for_pyxis(self.image)}", "--no-container-mount-home"]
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
            words += [*self.arguments, image_names.for_apptainer(self.image)]
            return piped.run(CommandPrefix(words, remedy, kept), replace(request, image=self.image), watcher)
