"""Says what is known of the torch that a venv with none of its own gets from the base image."""

import re
from collections.abc import Sequence

from imgprobe.findings import Finding
from imgtool.config.schema import Config
from imgtool.plan.inputs import Resolved
from imgtool.plan.model import PlannedVenv

ID = "check.base"
_BARE_SYSTEM = re.compile(r"((docker\.io/)?library/|docker\.io/)?(debian|ubuntu|python)([:@].*)?")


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


def judge(config: Config, resolved: Resolved, needing: Sequence[str]) -> list[Finding]:
    """The venvs at the paths in `needing` must get torch from the base. A skip means that torch is unknown."""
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
