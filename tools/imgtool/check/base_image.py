"""Judges the base image of a project that removes torch from its lock in order to use the base's."""

import re
from collections.abc import Sequence

from imgprobe.findings import Finding
from imgtool.config.schema import Config

ID = "check.base"
_BARE_SYSTEM = re.compile(r"((docker\.io/)?library/|docker\.io/)?(debian|ubuntu|python)([:@].*)?")


def is_bare_system(base: str) -> bool:
    return bool(_BARE_SYSTEM.fullmatch(base))


def has_no_torch(config: Config) -> bool:
    """Return whether that is certain before a build. A setup script or an apt package could install torch."""
    may_install = config.setup or config.steps.system or any("torch" in package for package in config.apt)
    return is_bare_system(config.base) and not may_install


def judge(config: Config, venvs: Sequence[str]) -> list[Finding]:
    """Check the base image for `venvs`, which must get torch from it."""
    if not venvs:
        return []
    removed = "The project's override-dependencies or exclude-dependencies remove torch from the lock"
    if has_no_torch(config):
        remedy = (
            "Set `base` to an image that has torch, such as NVIDIA's PyTorch image, and `python` to its Python. "
            "Or remove that override and run `uv lock`."
        )
        message = f"{removed}, and the base image {config.base} has no torch."
        return [Finding(ID, "fail", None, "read", config.base, message, remedy)]
    message = f"{removed}, so torch was not checked. The build fails unless {config.base} provides it."
    return [Finding(ID, "skip", None, "read", config.base, message)]
