"""What `build` and `render` share: from flags to settings, and from settings to a Plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from imgprobe import arch
from imgprobe.assembler.rule import Mode
from imgprobe.errors import BadInput
from imgtool.plan.make import make_plan
from imgtool.plan.model import Plan
from imgtool.plan.platforms import Platform
from imgtool.project import stacks
from imgtool.project.indexes import Access
from imgtool.project.settings import DEFAULT_BASE, Settings, reference
from imgtool.report import note


@dataclass(frozen=True)
class Flags:
    folder: Path
    stack: str | None
    arch: str | None
    base: str | None
    ptxas: str | None
    ca_bundle: Path | None


def settle(flags: Flags) -> Settings:
    if flags.arch is None:
        raise BadInput("No target GPUs were named.", "Name them, such as --arch 9.0,10.0,10.3.")
    stack = stacks.DEFAULT if flags.stack is None else flags.stack
    stacks.find(stack)
    base = reference(flags.base or DEFAULT_BASE, "--base", digest_allowed=True)
    return Settings(flags.folder, stack, arch.parse(flags.arch), base, cast(Mode, flags.ptxas or "auto"))


def plan(settings: Settings, platform: Platform, access: Access) -> Plan:
    note(f"Using the built-in stack {settings.stack}, for {settings.arch} on {platform.docker}, from {settings.base}.")
    lock = stacks.load(stacks.find(settings.stack), platform, access)
    return make_plan(settings.stack, lock, settings.arch, platform, settings.base, settings.ptxas)
