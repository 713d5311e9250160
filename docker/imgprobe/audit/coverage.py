"""Which device code loads on which GPU, and the verdict on a library.

"Every fatbin must load" would fail a third of NVIDIA's own libraries, which pick kernels at run time. "Some fatbin
loads" would pass one whose sm_100a kernels are missing on sm_103. The rule lies between the two.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from imgprobe import drivers
from imgprobe.binaries.fatbin import Code, Fatbin
from imgprobe.findings import Status
from imgprobe.gpus import Gpu
from imgprobe.versions import Version

# Best first.
KINDS = ("native", "family", "compatible", "ptx-only")


@dataclass(frozen=True)
class Coverage:
    status: Status
    name: str
    loading: int
    """This counts the fatbins that load."""
    affected: int = 0


def kind(code: Code, gpu: Gpu, driver: Version | None = None) -> str | None:
    """How the code serves the GPU, or None if it does not load."""
    same_major = code.capability // 10 == gpu.capability // 10
    if code.variant == "a":
        loads = code.capability == gpu.capability
    else:
        loads = code.capability <= gpu.capability and (same_major or (code.ptx and not code.variant))
    if not loads or (code.ptx and driver and driver[0] < drivers.for_ptx(code.isa)):
        return None
    if code.ptx:
        return "ptx-only"
    if code.capability == gpu.capability:
        return "native"
    return "family" if code.variant == "f" else "compatible"


def judge(fatbins: Sequence[Fatbin], gpu: Gpu, strict: bool = False, driver: Version | None = None) -> Coverage:
    """Under `strict`, every registered fatbin that contains a function must load."""
    kinds: set[str] = set()
    tally: Counter[str] = Counter()
    for fatbin, count in Counter(fatbins).items():
        loading = {code: how for code in fatbin.codes if (how := kind(code, gpu, driver))}
        kinds.update(loading.values())
        majors = {code.capability // 10 for code in fatbin.codes}
        aware = any(code.capability == gpu.capability or code.variant == "f" for code in loading)
        older_specific = any(
            code.variant == "a" and code.capability // 10 == gpu.capability // 10 and code.capability < gpu.capability
            for code in fatbin.codes
        )
        absent = fatbin.registered and not loading and not fatbin.empty
        traits = {
            "loading": bool(loading),
            "aware": fatbin.registered and aware,
            "absent": absent,
            "stranded": absent and older_specific,
            "hole": absent and len(majors) > 1 and gpu.capability // 10 in majors,
            "generic": fatbin.registered and not fatbin.empty and older_specific and bool(loading) and not aware,
        }
        tally.update({name: count for name, applies in traits.items() if applies})

    def verdict(status: Status, name: str, trait: str = "") -> Coverage:
        return Coverage(status, name, tally["loading"], tally[trait])

    if not kinds:
        return verdict("skip", "empty") if all(fatbin.empty for fatbin in fatbins) else verdict("fail", "missing")
    if tally["stranded"] and not tally["aware"]:
        return verdict("fail", "stranded", "stranded")
    if tally["hole"]:
        return verdict("fail", "hole", "hole")
    if strict and tally["absent"]:
        return verdict("fail", "partial", "absent")
    if kinds == {"ptx-only"} and not all(fatbin.empty for fatbin in fatbins):
        return verdict("warn", "ptx-only")
    for trait in ("stranded", "generic"):
        if tally[trait]:
            return verdict("warn", trait, trait)
    return verdict("pass", min(kinds, key=KINDS.index))
