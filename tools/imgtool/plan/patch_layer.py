"""Plans the one layer that makes someone else's image ready for the targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from imgprobe.arch import ArchSet
from imgprobe.assembler import releases
from imgprobe.findings import Finding
from imgtool.plan import labels, variables
from imgtool.plan.model import Pairs


@dataclass(frozen=True)
class PatchPlan:
    image: str
    arch: ArchSet
    user: str
    env: Pairs
    command: tuple[str, ...]
    labels: Pairs


def make_patch(
    image: str, user: str, env: Mapping[str, str], arch: ArchSet, trial: Sequence[Finding], command: Sequence[str]
) -> PatchPlan:
    """`trial` is what the same patch did in a container of the image, and `env` is the image's environment."""
    pins = []
    for name, variable in releases.VARIABLES.items():
        decisions = [finding for finding in trial if finding.details.entry.endswith(f"/{name}")]
        chosen = {finding.details.ptxas for finding in decisions}
        # A Triton or a fork that uses this entry for no target made no decision, and a pin could downgrade it.
        undecided = {f.subject for f in trial if f.id == "patch.assembler"} - {f.subject for f in decisions}
        if len(chosen) == 1 and not undecided:
            pins.append((variable, chosen.pop()))
        elif variable in env and chosen:
            pins.append((variable, releases.PER_VENV))
    return PatchPlan(
        image=image,
        arch=arch,
        user=user,
        env=(*variables.for_arch(arch), *pins, *(pair for pair in variables.DRIVER if not env.get(pair[0]))),
        command=tuple(command),
        labels=((labels.SCHEMA, labels.SCHEMA_VERSION), (labels.ARCH, str(arch))),
    )
