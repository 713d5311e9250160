"""Says whether the versions of a project with no uv.lock were fixed, or were chosen just now."""

from collections.abc import Sequence

from imgprobe.findings import Finding
from imgtool.check.case import listed
from imgtool.plan.model import PlannedVenv

ID = "check.pinned"
_MOST_NAMED = 6


def judge(venv: PlannedVenv, origin: str, unpinned: Sequence[str], from_base: Sequence[str]) -> Finding:
    chosen = {name: venv.versions[name] for name in unpinned if name in venv.versions}
    evidence = {"origin": origin, "unpinned": chosen, "from_base": list(from_base)}
    base = ""
    if from_base:
        left = listed(_shortened(from_base))
        base = f" The base image is to provide {left}, so the project's requirements on those are not applied."
    if not chosen:
        return Finding(ID, "pass", None, "read", venv.path, f"{origin} pins every version.{base}", None, evidence)
    first = sorted(chosen, key=lambda name: name not in ("torch", "triton"))
    named = listed(_shortened([f"{name} {chosen[name]}".strip() for name in first]))
    message = (
        f"There is no lock, and {len(chosen)} of {len(venv.packages)} packages are not pinned in {origin}. "
        f"uv chose {named}, and may choose others next time.{base}"
    )
    remedy = "Run `imgtool lock` to write these versions to a pylock.toml. An image records them in /etc/imgtool."
    return Finding(ID, "warn", None, "read", venv.path, message, remedy, evidence)


def _shortened(names: Sequence[str]) -> list[str]:
    more = len(names) - _MOST_NAMED
    return [*names[:_MOST_NAMED], f"{more} more"] if more > 1 else list(names)
