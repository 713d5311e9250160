"""The command line of each launcher."""

import os
from collections.abc import Sequence

from imgprobe.masking import EXTRA
from imgtool.launchers import image_names
from imgtool.launchers.piped import Launch

# The scheduler's choice of GPUs must reach the container, though the rest of the environment does not.
_KEPT = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", EXTRA)


def srun(image: str | None, gpus: int | None, extra: Sequence[str], folder: str) -> Launch:
    words = ["srun", "--nodes=1", "--ntasks=1", "--job-name=imgtool-verify", *[f"--gres=gpu:{gpus}"] * bool(gpus)]
    remedy = "Give srun what this cluster needs, such as --launcher-arg=--partition=NAME."
    if image is None:
        return Launch([*words, *extra], remedy, folder=folder)
    words += [f"--container-image={image_names.for_pyxis(image)}", "--no-container-mount-home"]
    return Launch([*words, *extra], f"{remedy} An image needs the pyxis plugin, and any login in enroot's settings.")


def apptainer(image: str, extra: Sequence[str], home: str) -> Launch:
    """An empty home keeps the user's own packages and caches out of it."""
    words = ["apptainer", "exec", "--nv", "--cleanenv", "--no-eval", f"--home={home}", "--no-mount=cwd"]
    kept = {f"APPTAINERENV_{name}": os.environ[name] for name in _KEPT if name in os.environ}
    remedy = "Check that `apptainer exec` runs this image, and `apptainer registry login`."
    return Launch([*words, *extra, image_names.for_apptainer(image)], remedy, kept)
