"""Reads the torch that a base image has of its own, around which a project with no uv.lock is installed."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from imgprobe.errors import BadInput, MachineLacks
from imgtool.check import base_image
from imgtool.config.schema import Config, VenvConfig
from imgtool.plan.inputs import BaseContents
from imgtool.store import history

_USUAL = ("pytorch-triton", "torch", "torchvision", "triton")
_WITH_TORCH = re.compile(r"(.*/)?(pytorch|pytorch-training|nemo|vllm-openai|sglang)([:@].*)?")
_NVIDIA_RELEASE = re.compile(r"nvcr\.io/nvidia/pytorch:(\d\d\.\d\d)")
# This runs in the base. Anything that is compiled against the base's torch must stay the base's as well.
_LISTING = """
import importlib.metadata, json, re, sys
versions, tied, cuda = {}, [], None
for each in importlib.metadata.distributions():
    name = re.sub(r"[-_.]+", "-", each.metadata["Name"] or "").lower()
    if name in versions:
        continue
    versions[name] = each.version or ""
    if re.fullmatch(r"torch(vision|audio)?|(pytorch.)?triton|transformer.engine.*|apex", name) or (
        any(re.match(r"torch(?![\\w-])(?!.*extra)", line) for line in each.requires or ())
        and any(file.suffix == ".so" for file in each.files or ())
    ):
        tied.append(name)
    if name == "torch" and each.locate_file("torch/version.py").is_file():
        stated = re.search(r"(?m)^cuda\\b.*= *(None|.([0-9.]+).)", each.locate_file("torch/version.py").read_text())
        cuda = stated and (stated[2] or "")
print(json.dumps(dict(python="%d.%d" % sys.version_info[:2], versions=versions, tied_to_torch=sorted(tied), cuda=cuda)))
"""
# A new venv sees the packages of the real interpreter, and not those of a venv that the base has on PATH.
_START = 'python=$(command -v python3) || { echo {}; exit; }; exec "$(readlink -f "$python")" -Ic "$0"'


@dataclass(frozen=True)
class BasePackages:
    config: Config

    def for_venv(self, venv: VenvConfig) -> tuple[str, ...]:
        """Return the packages that this venv takes from the base."""
        if venv.system_site_packages is False or base_image.has_no_torch(self.config):
            return ()
        if self._seen and "torch" in self._seen.versions:
            return tuple(self._seen.tied_to_torch)
        by_name = self._seen is None and _WITH_TORCH.fullmatch(self.config.base)
        return _USUAL if by_name or (self._seen is None and venv.system_site_packages) else ()

    @property
    def python(self) -> str | None:
        """Return the Python that has the base's torch, if that is known."""
        if base_image.has_no_torch(self.config):
            return None
        if self._seen:
            return self._seen.python if "torch" in self._seen.versions else None
        release = _NVIDIA_RELEASE.match(self.config.base)
        return release and ("3.12" if release[1] >= "24.11" else "3.10")

    @property
    def _seen(self) -> BaseContents | None:
        return self.contents if self.contents and self.contents.python else None

    @cached_property
    def contents(self) -> BaseContents | None:
        """Ask the base's own Python, if Docker already has the image. Nothing is pulled."""
        from imgtool.engine.daemon import connect

        def ask() -> Any:
            status, output = daemon.run(image, ["sh", "-c", _START, _LISTING])
            if status:
                raise MachineLacks(f"The Python of {self.config.base} does not run.", "Check that image.")
            return json.loads(output.splitlines()[-1])

        try:
            with connect() as daemon:
                image = daemon.find_image(self.config.base)
                return BaseContents(image.machine, **history.remembered(image.id, "base-packages", ask))
        except (BadInput, MachineLacks):
            return None
