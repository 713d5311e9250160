"""Python imports this as it starts, because the simulator puts this folder first in PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _execute(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


try:
    # The hooks are loaded by path and under a name of their own, since imgprobe is not installed here.
    # A command may also start an old system Python, which gets no hooks.
    if os.environ.get("IMGTOOL_SIMULATION") and sys.hexversion >= 0x030A0000:
        _hooks = os.path.join(os.path.dirname(_FOLDER), "hooks", "__init__.py")
        _execute(importlib.util.spec_from_file_location("_imgtool_hooks", _hooks))
        importlib.import_module("_imgtool_hooks.installation").install()
finally:
    # This file hides any other of its name, so it runs the one that Python would have found.
    # The folder stays in sys.path, from which torch.compile makes its workers' PYTHONPATH.
    _others = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    _execute(importlib.machinery.PathFinder.find_spec("sitecustomize", _others))
