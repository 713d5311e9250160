"""Packs docker/runtime/build_wheel.py and the library that it imports into one file that Python can run.

A build then downloads nothing for the script, and a template has only one file to copy.
"""

import io
import zipfile
from pathlib import Path

import pyproject_hooks

from imgtool import resources

NAME = "build_wheel.py"


def zip_application() -> bytes:
    """Return the archive. Its bytes are in the cache key of every compile, so it has no file times."""
    library = Path(pyproject_hooks.__file__).parent
    members = {"__main__.py": resources.RUNTIME / NAME}
    for path in sorted(library.rglob("*.py")):
        members[path.relative_to(library.parent).as_posix()] = path
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, path in members.items():
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    return content.getvalue()
