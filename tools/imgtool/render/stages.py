"""Reads a rendered Dockerfile back as stages, to tell what each of them is made from."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass
class Stage:
    parent: str
    lines: list[str] = field(default_factory=list)

    @property
    def sources(self) -> list[str]:
        """Return the stages and images that it starts from, copies from or mounts."""
        return [self.parent, *re.findall(r"[-,]from=([\w.-]+)", "\n".join(self.lines))]

    @property
    def context_paths(self) -> list[str]:
        text = "\n".join(self.lines)
        copied = re.findall(r"^COPY (?:--link )?(?!--)(.*) \S+$", text, re.MULTILINE)
        return [*re.findall(r"--mount=type=bind,source=([^,]+)", text), *" ".join(copied).split()]


def parse(dockerfile: str) -> dict[str, Stage]:
    """The last stage comes last. One with no name is under its number."""
    stages: dict[str, Stage] = {}
    stage = Stage("")
    for line in dockerfile.replace("\\\n", " ").split("\n"):
        if start := re.fullmatch(r"FROM (?:--\S+ )?(\S+)(?: AS (\S+))?", line):
            stage = stages[start[2] or str(len(stages))] = Stage(start[1])
        if line and not line.startswith("#"):
            stage.lines.append(line)
    return stages


def reached(stages: Mapping[str, Stage], start: str, ends: Collection[str] = ()) -> list[str]:
    """Return the stages that building `start` needs, but none that lie only below one of `ends`."""
    found, pending = set(), [start]
    while pending:
        found.add(name := pending.pop())
        for source in stages[name].sources if name not in ends else ():
            # A name that ends in a variable may mean several stages.
            prefix, variable, _ = source.partition("$")
            meant = [each for each in stages if each.startswith(prefix)] if variable else [source]
            pending += [each for each in meant if each in stages and each not in found]
    return [name for name in stages if name in found]


def layer_count(dockerfile: str, bases: Mapping[str, int]) -> int:
    """Return how many layers the deepest stage has. `bases` has those of each image, and any other counts as one."""
    depths = {"scratch": 0, **bases}
    for name, stage in parse(dockerfile).items():
        own = sum(line.startswith(("RUN ", "COPY ", "ADD ", "WORKDIR ")) for line in stage.lines)
        depths[name] = depths.get(stage.parent, 1) + own
    return max(depths.values())
