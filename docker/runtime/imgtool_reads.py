"""Logs the modules, packages and files that this Python looks for, whether or not it finds them.

A venv's Python imports this as it starts, but only during a build's verification, when IMGPROBE_READS names the log.
imgprobe/harness/reuse.py reads that log.
"""

import os
import sys
import types

_LISTINGS = {"os.listdir", "os.scandir"}
_EVENTS = {"open", "ctypes.dlopen", "subprocess.Popen", "imgprobe.package", *_LISTINGS}
# These modules list a folder in order to find a name, which is logged, or the .pth files, which every step depends on.
_FINDERS = {
    "_frozen_importlib_external",
    "importlib._bootstrap_external",
    "importlib.metadata",
    "importlib_metadata",
    "site",
}
# These read every package's metadata, but learn only which modules, libraries or CUDA sources each has. So they count
# as a listing of site-packages, and another version of a package with the same modules does not concern them.
_SURVEYS = {
    ("importlib.metadata", "packages_distributions"),
    ("imgprobe.simulation.activity", "package_of"),
    ("imgprobe.probes.toolchain.shipped_sources", "packages"),
}


def _absolute(path: "str | bytes | os.PathLike[str]") -> str:
    try:
        return os.path.abspath(os.fsdecode(path))
    except (OSError, TypeError):
        # The working folder is gone, or sys.path has something that is no path.
        return "/"


class _Recorder:
    def __init__(self) -> None:
        self._log = ""
        self._seen: set[tuple[str, str]] = set()
        self._path: list[str] = []

    def note(self, kind: str, text: str) -> None:
        if (log := os.environ.get("IMGPROBE_READS") or self._log) != self._log:
            self._log, self._seen, self._path = log, {("file", log)}, []
            for name in list(sys.modules):
                self.note("module", name.partition(".")[0])
        if self._path != sys.path:
            self._path = list(sys.path)
            for folder in self._path:
                self.note("folder", _absolute(folder))
        if (kind, text) not in self._seen:
            self._seen.add((kind, text))
            # The program may close descriptors that it does not know, so none is kept open.
            with open(log, "ab", buffering=0) as file:
                file.write(os.fsencode(f"{kind} {text}\0"))

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self.note("module", name.partition(".")[0])

    def find_distributions(self, context: object = None) -> "tuple[()]":
        if name := getattr(context, "name", None):
            self.note("package", name)
        return ()


def _is_in_a_survey(frame: "types.FrameType | None") -> bool:
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _SURVEYS:
        frame = frame.f_back
    return frame is not None


def _audit(event: str, arguments: "tuple[object, ...]") -> None:
    if event not in _EVENTS:
        return
    if event == "imgprobe.package":
        _recorder.note("package", str(arguments[0]))
    elif isinstance(path := arguments[0] or ".", str | bytes | os.PathLike):
        caller = sys._getframe().f_back
        if event in _LISTINGS and caller and caller.f_globals.get("__name__") in _FINDERS:
            return
        if _absolute(path).rpartition("/")[0].endswith(".dist-info") and _is_in_a_survey(caller):
            path = _absolute(path).rsplit("/", 2)[0]
        _recorder.note("file", _absolute(path))


_recorder = _Recorder()
_recorder.note("module", __name__)
sys.meta_path.insert(0, _recorder)
sys.addaudithook(_audit)
