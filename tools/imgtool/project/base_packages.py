"""Finds out whether a base image has a torch of its own, which a project with no lock is then installed around."""

import json
import re
from dataclasses import dataclass
from functools import cached_property

from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput, MachineLacks
from imgtool.check import base_image
from imgtool.config.schema import Config, VenvConfig

_USUAL = ("pytorch-triton", "torch", "torchvision", "triton")
_WITH_TORCH = re.compile(r"(.*/)?(pytorch|pytorch-training|nemo|vllm-openai|sglang)([:@].*)?")
_NVIDIA_RELEASE = re.compile(r"nvcr\.io/nvidia/pytorch:(\d\d\.\d\d)")
# This runs in the base. Anything that is compiled against the base's torch must stay the base's as well.
_LISTING = """
import importlib.metadata, json, re, sys
names = [
    each.metadata["Name"] for each in importlib.metadata.distributions()
    if re.fullmatch(r"torch(vision|audio)?|(pytorch.)?triton|transformer.engine.*|apex", each.metadata["Name"] or "")
    or (any(re.match(r"torch(?![\\w-])(?!.*extra)", line) for line in each.requires or ())
        and any(file.suffix == ".so" for file in each.files or ()))
]
print(json.dumps(["%d.%d" % sys.version_info[:2], names]))
"""


@dataclass(frozen=True)
class BasePackages:
    config: Config

    def for_venv(self, venv: VenvConfig) -> tuple[str, ...]:
        """Return the packages that this venv takes from the base."""
        if venv.system_site_packages is False or base_image.has_no_torch(self.config):
            return ()
        if self._seen and "torch" in self._seen[1]:
            return self._seen[1]
        by_name = self._seen is None and _WITH_TORCH.fullmatch(self.config.base)
        return _USUAL if by_name or (self._seen is None and venv.system_site_packages) else ()

    @property
    def python(self) -> str | None:
        """Return the Python that has the base's torch, if that is known."""
        if base_image.has_no_torch(self.config):
            return None
        if self._seen:
            return self._seen[0] if "torch" in self._seen[1] else None
        release = _NVIDIA_RELEASE.match(self.config.base)
        return release and ("3.12" if release[1] >= "24.11" else "3.10")

    @cached_property
    def _seen(self) -> tuple[str, tuple[str, ...]] | None:
        """Ask the base's own Python, if Docker already has the image. Nothing is pulled."""
        from imgtool.engine.daemon import connect

        try:
            with connect() as daemon:
                image = daemon.find_image(self.config.base)
                command = ["sh", "-c", 'exec python3 -Ic "$0"', _LISTING]
                status, output = daemon.run(image, command, lambda line: None, environment={})
        except (BadInput, MachineLacks):
            return None
        if status:
            return None
        python, names = json.loads(output.splitlines()[-1])
        return python, tuple(sorted(set(map(canonicalize_name, names))))
