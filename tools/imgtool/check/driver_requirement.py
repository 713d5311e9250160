"""Judges a base image's NVIDIA_REQUIRE_CUDA, which the container toolkit enforces before any program starts."""

import operator
import re
from collections.abc import Callable

from imgprobe import drivers, versions
from imgprobe.findings import Finding
from imgprobe.versions import Version, show

_COMPARISONS: dict[str, Callable[[Version, Version], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}


def judge(base: str, requirement: str, driver: Version) -> Finding:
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
