"""What particular packages need in order to build from source, as read from their build scripts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from imgtool.plan.inputs import NvccNeed


@dataclass(frozen=True)
class Recipe:
    env: Mapping[str, str] = field(default_factory=dict)
    threads: int = 1
    """The package always gives each nvcc this many threads."""
    host_only: bool = False
    """It contains no device code, so it is given no architecture and one build serves every set."""
    prepare: Mapping[str, str] = field(default_factory=dict)
    """This maps a version to the script in docker/runtime that edits its source."""


# Each FORCE_BUILD stops the download of a ready-made wheel, which no hash covers and which ignores the targets.
RECIPES = {
    "causal-conv1d": Recipe({"CAUSAL_CONV1D_FORCE_BUILD": "TRUE"}, threads=4),
    "flash-attn": Recipe({"FLASH_ATTENTION_FORCE_BUILD": "TRUE"}),
    "mamba-ssm": Recipe({"MAMBA_FORCE_BUILD": "TRUE"}, threads=4),
    "transformer-engine": Recipe({"NVTE_FRAMEWORK": "pytorch"}),
    "transformer-engine-torch": Recipe(
        {
            "NVTE_PYTORCH_FORCE_BUILD": "TRUE",
            "NVTE_BUILD_USE_NVIDIA_WHEELS": "1",
            "NVTE_NO_LOCAL_VERSION": "1",
            "NVTE_FRAMEWORK": "pytorch",
        },
        host_only=True,
        prepare={"2.21.0": "te-single-file"},
    ),
}

# Whether a source build runs nvcc, for packages whose source may not be at hand when `check` runs.
CUDA_BUILDS: dict[str, NvccNeed] = {
    "causal-conv1d": "required",
    # DeepSpeed compiles its kernels at run time.
    "deepspeed": "none",
    "flash-attn": "required",
    "mamba-ssm": "required",
    "transformer-engine": "required",
}
