"""Says whether the versions of a project with no uv.lock were fixed, or were chosen just now."""

from collections.abc import Sequence

from packaging.requirements import Requirement

from imgprobe.findings import Finding, Status
from imgprobe.versions import parse, show
from imgtool.check.case import listed
from imgtool.plan import PlannedVenv
from imgtool.plan.inputs import Resolved

ID = "check.pinned"
_MOST_NAMED = 6


def judge(venv: PlannedVenv, resolved: Resolved) -> Finding:
    found = resolved.resolutions[venv.path]
    origin, unpinned, from_base, required = found.origin, found.unpinned, found.from_base, found.base_requirements
    chosen = {name: venv.versions[name] for name in unpinned if name in venv.versions}
    evidence = {"origin": origin, "unpinned": chosen, "from_base": list(from_base)}
    in_base = resolved.base.versions if resolved.base and resolved.base.torch_for(venv) else {}
    if unmet := [each for each in map(Requirement, required) if not _is_met(each, in_base.get(each.name))]:
        has = listed([f"{name} {in_base[name]}" for name in dict.fromkeys(each.name for each in unmet)])
        message = f"The project requires {listed(list(map(str, unmet)))}, but the base image provides {has}."
        remedy = (
            "Change that requirement or the base. To install your own torch on this base, set "
            f"`system-site-packages = false` under [venvs.{venv.name}]."
        )
        return Finding(ID, "fail", None, "read", venv.path, message, remedy, evidence)

    base = f" The base image is to provide {listed(_shortened(from_base))}." if from_base else ""
    status: Status = "pass"
    if required and not in_base:
        status = "skip"
        base += f" Its versions were not read, and the build fails unless they meet {listed(required)}."
    if not chosen:
        return Finding(ID, status, None, "read", venv.path, f"{origin} pins every version.{base}", None, evidence)
    first = sorted(chosen, key=lambda name: name not in ("torch", "triton"))
    named = listed(_shortened([f"{name} {chosen[name]}".strip() for name in first]))
    message = (
        f"There is no lock, and {len(chosen)} of {len(venv.packages)} packages are not pinned in {origin}. "
        f"uv chose {named}, and may choose others next time.{base}"
    )
    remedy = "Run `imgtool lock` to write these versions to a pylock.toml. An image records them in /etc/imgtool."
    return Finding(ID, "warn", None, "read", venv.path, message, remedy, evidence)


def _is_met(requirement: Requirement, version: str | None) -> bool:
    """NVIDIA's 2.8.0a0 counts as 2.8.0."""
    if not version or not parse(version):
        return True
    return any(requirement.specifier.contains(each, prereleases=True) for each in (version, show(parse(version))))


def _shortened(names: Sequence[str]) -> list[str]:
    more = len(names) - _MOST_NAMED
    return [*names[:_MOST_NAMED], f"{more} more"] if more > 1 else list(names)
