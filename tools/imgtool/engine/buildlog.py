"""Follows a build through buildx's plain progress, the one form that every release of it prints."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from imgtool.engine.buildcache import MARKER

# This is between a build's name and a stage's, in the name of a target that builds only that stage.
STAGE_MARK = "--stage-"
_TAIL = 25
# buildx itself writes this much of a line: a step's number, and then a time, a stage or a state.
_OWN_START = re.compile(r"#\d+ (\d+\.\d+ |\[[\w./ -]+ \d+/\d+\] |(DONE [\d.]+s|CACHED|CANCELED)$|ERROR: )?")
_COMPILER_ERROR = re.compile(
    r"(?<!\S)(?!conftest)\S+\.(cuh?|[ch](c|pp|xx)?|in[cl])(:\d+(:\d+)?|\(\d+\)): (fatal |catastrophic )?error"
    r"|\b(nvcc|ptxas|nvlink) (fatal|error)|\bld: cannot find |\berror\[E\d+\]"
)


@dataclass
class BuildStep:
    title: str
    state: str = "running"
    """It ends as done, cached, error or canceled."""
    seconds: float = 0
    error: str = ""
    has_output: bool = False
    """Its command printed something, as none does that comes from the cache."""
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=_TAIL))
    compiler_error: str = ""
    """This is the first that it printed. A build tool's traceback usually pushes it out of the tail."""

    @property
    def scope(self) -> list[str]:
        """Return the words in its title's brackets: the target if bake has several, the platform, the stage."""
        return self.title[1:].partition("]")[0].split() if self.title.startswith("[") else []

    @property
    def stage(self) -> str | None:
        return self.scope[-2] if len(self.scope) > 1 and re.fullmatch(r"\d+/\d+", self.scope[-1]) else None

    @property
    def is_waiting(self) -> bool:
        """BuildKit calls a step running while it waits for a locked cache mount."""
        return "sharing=locked" in self.title and not self.has_output

    @property
    def is_optional(self) -> bool:
        """A cache that is not there yet, or cannot be written, stops no build."""
        return bool(re.match(r"(\[\S+\] )?(importing|exporting) cache", self.title))


@dataclass
class Progress:
    steps: dict[int, BuildStep] = field(default_factory=dict)
    other: deque[str] = field(default_factory=lambda: deque(maxlen=_TAIL))
    """These lines belong to no step."""
    redact: Callable[[str], str] = str
    """Lines are read and kept as they came, since a secret may be as short as `1`. This masks whatever is shown."""
    contents: Mapping[str, str] = field(default_factory=dict)
    """This names the packages that each stage of wheels installs."""

    def masked_line(self, line: str) -> str:
        start = match.end() if (match := _OWN_START.match(line)) else 0
        return line[:start] + self.redact(line[start:])

    def shown_title(self, step: BuildStep) -> str:
        if "] RUN " in step.title and (packages := self.contents.get(step.stage or "")):
            return f"Installing {packages}"
        title = self.masked_line(f"#0 {step.title}").removeprefix("#0 ")
        return short_title(re.sub(rf"^\[\S+{STAGE_MARK}(\S+ (?=\S+ \d+/\d+\]))?", "[", title))

    def feed(self, line: str) -> BuildStep | None:
        """Take one line, and return the step if it began or ended."""
        match = re.fullmatch(r"#(\d+) (.*)", line)
        if not match:
            if line.strip():
                self.other.append(line)
            return None
        number, text = int(match[1]), match[2]
        step = self.steps.get(number)
        if step is None:
            if number == 0:  # the builder's banner
                return None
            self.steps[number] = BuildStep(text)
            return self.steps[number]
        before = step.state
        if done := re.fullmatch(r"DONE ([\d.]+)s", text):
            step.state, step.seconds = "done", float(done[1])
        elif text in ("CACHED", "CANCELED"):
            step.state = text.lower()
        elif text.startswith("ERROR"):
            step.state, step.error = "error", text.removeprefix("ERROR").lstrip(": ")
        elif text not in (step.title, "..."):
            output = re.sub(r"^\d+\.\d+( |$)", "", text)
            step.has_output |= output != text
            step.tail.append(output)
            if not step.compiler_error and (error := _COMPILER_ERROR.search(output[:1000])):
                step.compiler_error = output[error.start() :][:300].strip()
        return step if step.state != before else None

    @property
    def last_words(self) -> list[str]:
        """Return buildx's own error. The lines before it are pieces of steps' progress bars."""
        lines = list(self.other)
        starts = [at for at, line in enumerate(lines) if line.lower().startswith("error")]
        return lines[starts[0] :] if starts else lines[-1:]

    @property
    def failed(self) -> BuildStep | None:
        errors = [step for step in self.steps.values() if step.state == "error" and not step.is_optional]
        return next((step for step in errors if not step.error.endswith("context canceled")), None)


def short_title(title: str) -> str:
    title = title.replace(MARKER, "")
    return " ".join(
        re.sub(r"--(mount|network)=\S+|(/tools/)?online |/opt/imgtool/python (?=/tools/)|/tools/", "", title).split()
    )
