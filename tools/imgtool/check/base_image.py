"""What is known of the base image before a build: its torch, its CUDA, and the driver that it demands."""

import operator
import re
from collections.abc import Callable

from imgprobe import drivers, versions
from imgprobe.findings import Finding
from imgprobe.versions import Version, show
from imgtool.config.schema import Config
from imgtool.plan import PlannedVenv
from imgtool.plan.inputs import Resolved

ID = "check.base"
_BARE_SYSTEM = re.compile(r"((docker\.io/)?library/|docker\.io/)?(debian|ubuntu|python)([:@].*)?")

# The second is the copy of the default base that tools/dev bootstraps.
_WITHOUT_CUDA = (Config().base, "imgtool-dev-base:13")
_CUDA_IN_APT = re.compile(r"cuda|nvidia|cublas|nvcc")

_COMPARISONS: dict[str, Callable[[Version, Version], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}


def is_bare_system(base: str) -> bool:
    return bool(_BARE_SYSTEM.fullmatch(base))


def may_lend_torch(venv: PlannedVenv) -> bool:
    """Return whether the venv would import the base's torch, if there were one."""
    return venv.system_site_packages and "torch" not in venv.versions


def _may_install_torch(config: Config) -> bool:
    return bool(config.setup or config.steps.system) or any("torch" in package for package in config.apt)


def has_no_torch(config: Config) -> bool:
    """Return whether that is certain before a build. A setup script or an apt package could install torch."""
    return is_bare_system(config.base) and not _may_install_torch(config)


def judge(config: Config, resolved: Resolved) -> list[Finding]:
    """A skip means that torch is unknown."""
    needing = resolved.base_torch
    if has_no_torch(config):
        message = f"The project leaves torch out of its lock, and the base image {config.base} has no torch."
        remedy = (
            "Set `base` to an image that has torch, such as NVIDIA's PyTorch image, and `python` to its Python. "
            "Or remove the override or exclusion of torch, and lock again."
        )
        return [Finding(ID, "fail", None, "read", config.base, message, remedy)] if needing else []
    venvs, base = list(filter(may_lend_torch, resolved.venvs)), resolved.base
    if base and (torch := next(filter(None, map(base.torch_for, venvs)), None)):
        message = f"torch {torch} comes from {config.base}, which was read."
        evidence = {"torch_version": torch, "cuda": base.cuda}
        return [Finding(ID, "pass", None, "read", config.base, message, None, evidence)]
    if not needing and (not venvs or (base and not _may_install_torch(config))):
        return []

    next_step = None
    if base and "torch" in base.versions and base.python != resolved.target.python:
        why = f"{config.base} has one for Python {base.python}, and the venvs are for {resolved.target.python}"
        next_step = f'Set python = "{base.python}" in the config.'
    elif base or is_bare_system(config.base):
        why = f"none was found in {config.base}, and what the config's steps and packages add to it was not read"
    else:
        why = f"{config.base} was not read, since Docker here does not have it or cannot run it for this platform"
        next_step = "Pull the base, and check again."
    outcome = "The build fails unless the image has one." if needing else "The build checks any that the image has."
    message = f"torch is unknown. The lock has none, and {why}. {outcome}"
    return [Finding(ID, "skip", None, "read", config.base, message, next_step)]


def may_have_cuda(config: Config) -> bool:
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


def compiles_may_have_cuda(config: Config) -> bool:
    changes = {"base": config.build_base or config.base, "apt": [*config.apt, *config.build_apt]}
    return bool(config.steps.build) or may_have_cuda(config.model_copy(update=changes))


def judge_driver(base: str, requirement: str, driver: Version) -> Finding:
    """Spaces separate alternatives, and commas the conditions of one."""
    evidence = {"requirement": requirement}
    if any(all(_is_met(each, driver) for each in option.split(",")) for option in requirement.split()):
        message = f"The base image's NVIDIA_REQUIRE_CUDA allows driver {show(driver)} on a data-centre GPU."
        return Finding("check.driver", "pass", None, "read", base, message, None, evidence)
    message = (
        f"The base image's NVIDIA_REQUIRE_CUDA ({requirement.split()[0]}) does not allow driver {show(driver)}, "
        "so no container of it would start."
    )
    remedy = 'Upgrade the driver, or use a base for an older CUDA. NVIDIA_DISABLE_REQUIRE = "1" in [env] skips this.'
    return Finding("check.driver", "fail", None, "read", base, message, remedy, evidence)


def _is_met(condition: str, driver: Version) -> bool:
    """A condition on the GPU's brand or architecture is taken to be met."""
    match = re.fullmatch(r"(cuda|driver)(>=|<=|!=|>|<|=)([\d.]+)", condition)
    if not match:
        return True
    actual, wanted = drivers.cuda_of(driver) if match[1] == "cuda" else driver, versions.parse(match[3])
    return _COMPARISONS[match[2]](actual[: len(wanted)], wanted[: len(actual)])
