"""Reads a project's .python-version. uv has many ways to spell a request there, so it is asked what each means."""

import functools
import json
import re
from pathlib import Path

from imgprobe.errors import BadInput
from imgtool import uv
from imgtool.config import config_file

# The default base's Python comes first.
PREFERRED = ("3.13", "3.12", "3.14", "3.11", "3.10")
# uv has no download for a release that is newer than itself, a pyenv build such as 3.12-dev, or a program's path.
_SPELT_OUT = re.compile(r"(?:.*/python|c?python[@-]?|==)?(3\.\d+)(?:\.\d+)?(?:$|[\s/]|-(?!.*(?:freethreaded|debug)))")
_NEXT_STEP = 'Write a version such as 3.12 there, or set python = "3.12" in the config.'


def allowed(folder: Path) -> tuple[str, ...]:
    """Return the minor versions that the project's pin allows, best first, or none if it has no pin."""
    path = next((each for each in (folder / ".python-version", folder / ".python-versions") if each.is_file()), None)
    if path is None:
        return ()
    for line in map(str.strip, config_file.read_text(path).splitlines()):
        if line and not line.startswith("#") and (minors := _minors(line, path)):
            return minors
    return ()


def _minors(request: str, path: Path) -> tuple[str, ...]:
    if plain := re.fullmatch(r"(\d\.\d+)(\.\d+)?", request):
        minors = {plain[1]}
    elif downloads := _downloads(request):
        minors = {minor for minor, kind in downloads if kind == ("cpython", "default")}
    elif spelt_out := _SPELT_OUT.match(request):
        minors = {spelt_out[1]}
    elif re.match(r"\d+\.|(c?python|cp|pypy|graalpy)?[@<>=~!]|.*/", request):
        raise BadInput(f"{path} asks for {request!r}, which is no Python that uv knows.", _NEXT_STEP)
    else:
        # uv ignores a bare name, such as pyenv's `system` or that of a virtual environment.
        return ()
    newer = sorted(each for each in minors if re.fullmatch(r"3\.[1-9]\d", each) and each not in PREFERRED)
    if usable := (*(each for each in PREFERRED if each in minors), *newer):
        return usable
    raise BadInput(
        f"{path} asks for {request!r}, and an image can have only CPython 3.10 or later, "
        "and no free-threaded or debug build.",
        _NEXT_STEP,
    )


@functools.cache
def _downloads(request: str) -> list[tuple[str, tuple[str, str]]]:
    """Return the minor version, implementation and variant of each Python in uv's own list that meets the request."""
    if not request.isprintable() or len(request) > 200:
        return []
    every = ["--only-downloads", "--all-versions", "--all-platforms", "--all-arches"]
    try:
        listed = uv.run(
            Path("/"), "python", "list", "--offline", "--no-config", *every, "--output-format=json", "--", request
        )
    except uv.UvFailed:
        return []
    return [
        ("{major}.{minor}".format(**each["version_parts"]), (each["implementation"], each["variant"]))
        for each in json.loads(listed)
    ]
