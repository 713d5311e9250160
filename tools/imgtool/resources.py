"""Where imgtool's own files are, installed or in a checkout, and where it keeps what it makes."""

from pathlib import Path

import imgprobe

_PACKAGED = Path(__file__).with_name("_data")
_ROOT = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2]

TEMPLATES = _ROOT / "templates"
STACKS = _ROOT / "docker" / "stacks"
INSTALLER = _ROOT / "docker" / "installer"
RUNTIME = _ROOT / "docker" / "runtime"


def probe_sources() -> dict[str, bytes]:
    """imgprobe's files, by their paths from the folder that holds the package."""
    package = Path(imgprobe.__file__).parent
    # The simulator is compiled where it runs, from C sources and lists of function names.
    paths = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".c", ".h", ".txt"))
    return {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}
