"""What can be known from a config and a lock alone. Values in, findings out."""

from collections.abc import Sequence

from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgprobe.versions import Version
from imgtool.check import base_image, config_keys, pinning
from imgtool.check.case import Case
from imgtool.check.rules import RULES
from imgtool.config.schema import Config
from imgtool.plan import project_home, toolkits
from imgtool.plan.inputs import Resolved


def check(config: Config, gpus: Sequence[Gpu], resolved: Resolved, driver: Version | None = None) -> list[Finding]:
    toolkit = toolkits.provider(resolved.venvs, config.toolkit)
    if config.source:
        # This raises if the project's files would hide a venv or a part of the system.
        project_home.choose(config, resolved.venvs, "/")
    of_rules = [
        Finding(
            verdict.id or f"check.{rule.__name__.replace('_', '-')}",
            verdict.status,
            verdict.gpu.arch if verdict.gpu else None,
            "read",
            venv.path,
            verdict.message,
            verdict.remedy,
            {**verdict.evidence, "platform": resolved.target.platform.docker},
        )
        for rule in RULES
        for venv in resolved.venvs
        for verdict in rule(Case(venv, resolved, config, gpus, toolkit, driver))
    ]
    pinned = [pinning.judge(venv, resolved) for venv in resolved.venvs if resolved.records]
    return [*config_keys.judge(config, resolved), *of_rules, *base_image.judge(config, resolved), *pinned]
