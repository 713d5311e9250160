"""Whether an image can have a CUDA that is not in its lock, as far as the config shows."""

import re

from imgtool.config.schema import Config

# The second is the copy of the default base that tools/dev bootstraps.
_WITHOUT_CUDA = (Config().base, "imgtool-dev-base:13")
_CUDA_IN_APT = re.compile(r"cuda|nvidia|cublas|nvcc")


def is_possible(config: Config) -> bool:
    """Return whether a CUDA toolkit or CUDA libraries may come from somewhere other than the lock."""
    name = config.base.partition("@")[0].removeprefix("docker.io/").removeprefix("library/")
    return (
        name not in _WITHOUT_CUDA
        or config.toolkit == "base"
        or config.templates is not None
        or bool(config.steps.system)
        or any(step.keep for step in config.steps.build)
        or any(_CUDA_IN_APT.search(package) for package in config.apt)
    )


def is_possible_in_compiles(config: Config) -> bool:
    changes = {"base": config.build_base or config.base, "apt": [*config.apt, *config.build_apt]}
    return bool(config.steps.build) or is_possible(config.model_copy(update=changes))
