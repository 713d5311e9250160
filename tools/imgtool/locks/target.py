"""The Python and the CPU that a lock is read for: which markers are true, and which wheels are compatible."""

from dataclasses import dataclass
from functools import cached_property

from packaging import tags
from packaging.markers import Marker
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from imgtool.config.platforms import Platform

_NEWEST_GLIBC = 60


@dataclass(frozen=True)
class Target:
    python: str
    platform: Platform

    @property
    def full_version(self) -> str:
        """The patch release is the base image's to choose, and is taken to be a late one."""
        return f"{self.python}.99"

    def matches(self, marker: str) -> bool:
        if marker not in self._verdicts:
            self._verdicts[marker] = not marker or Marker(marker).evaluate(self.environment)
        return self._verdicts[marker]

    def suits(self, wheel_name: str) -> bool:
        try:
            return not self._tags.isdisjoint(parse_wheel_filename(wheel_name)[3])
        except InvalidWheelFilename:
            return False

    @cached_property
    def _verdicts(self) -> dict[str, bool]:
        return {}

    @cached_property
    def environment(self) -> dict[str, str]:
        return {
            "implementation_name": "cpython",
            "implementation_version": self.full_version,
            "os_name": "posix",
            "platform_machine": self.platform.machine,
            "platform_python_implementation": "CPython",
            "platform_release": "",
            "platform_system": "Linux",
            "platform_version": "",
            "python_full_version": self.full_version,
            "python_version": self.python,
            "sys_platform": "linux",
        }

    @cached_property
    def _tags(self) -> frozenset[tags.Tag]:
        version = tuple(map(int, self.python.split(".")))
        abi = "cp" + self.python.replace(".", "")
        systems = ["linux", "manylinux1", "manylinux2010", "manylinux2014"]
        systems += [f"manylinux_2_{minor}" for minor in range(5, _NEWEST_GLIBC)]
        names = [f"{system}_{self.platform.machine}" for system in systems]
        return frozenset([*tags.cpython_tags(version, [abi], names), *tags.compatible_tags(version, abi, names)])
