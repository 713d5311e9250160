"""What a project declares about its packages and GPUs, which cannot be read from the venv that it is installed in."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path

from imgprobe.errors import BadInput

PATH = "/etc/imgtool/imports.json"


@dataclass(frozen=True)
class Compiler:
    """How to build one small kernel through a package that compiles at run time."""

    name: str
    package: str
    """It is tried in each venv that has this package."""
    code: str
    """Python that raises if the kernel does not build for the GPU that it sees, or unittest.SkipTest."""
    remedy: str = ""


@dataclass(frozen=True)
class Declarations:
    direct: tuple[str, ...] | None = None
    """The project's own packages and their direct dependencies, by normalised name. None if no project is known."""
    overridden: tuple[str, ...] = ()
    """The packages that the project overrides or excludes, whatever other packages require of them."""
    also: tuple[str, ...] = ()
    """Further modules to import."""
    skip: tuple[str, ...] = ()
    """Modules or packages to leave out. `*` matches anything."""
    restated: tuple[str, ...] = ()
    """The packages whose requirements the project states itself, in uv's dependency-metadata."""
    systems: tuple[str, ...] = ()
    """The target GPUs by name, since an H200 has more memory than its architecture's number implies."""
    sources: tuple[str, ...] = ()
    """The folders of the project's own code."""
    compilers: tuple[Compiler, ...] = ()

    def skips(self, name: str) -> bool:
        """Whether a module or a package is to be left out. Leaving out a module leaves out those within it."""
        patterns = [pattern.replace("_", "-").lower() for pattern in self.skip]
        name = name.replace("_", "-").lower()
        return any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in patterns)

    def extended(self, newer: Declarations) -> Declarations:
        """An image's own declarations, with those of the config that it is verified with."""
        return Declarations(
            self.direct if newer.direct is None else newer.direct,
            tuple(dict.fromkeys(self.overridden + newer.overridden)),
            tuple(dict.fromkeys(self.also + newer.also)),
            tuple(dict.fromkeys(self.skip + newer.skip)),
            tuple(dict.fromkeys(self.restated + newer.restated)),
            newer.systems or self.systems,
            newer.sources or self.sources,
            tuple({each.name: each for each in self.compilers + newer.compilers}.values()),
        )


def to_json(declarations: Declarations) -> str:
    return json.dumps({"schema": 1, **asdict(declarations)})


def parse(text: str, source: str = "The list of imports") -> Declarations:
    try:
        data = json.loads(text)
        compilers = tuple(Compiler(**each) for each in data.pop("compilers", ()))
        given = [each.name for each in fields(Declarations) if data.get(each.name) is not None]
        return Declarations(**{name: tuple(map(str, data[name])) for name in given}, compilers=compilers)
    except (ValueError, TypeError, AttributeError) as error:
        raise BadInput(f"{source} cannot be read: {error!r}.", "Build the image again with this imgtool.") from error


def stored(path: Path = Path(PATH)) -> Declarations:
    try:
        return parse(path.read_text(encoding="utf-8", errors="replace"), str(path))
    except FileNotFoundError:
        return Declarations()
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", "Make it readable by all.") from error
