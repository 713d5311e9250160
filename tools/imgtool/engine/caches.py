"""Where each build reads and writes BuildKit's cache. A branch writes its own, and falls back on the main branch's."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from imgprobe.errors import BadInput
from imgtool.config import references
from imgtool.config.schema import REFERENCE

# The default mode exports the image's own layers, and those contain every install and compile.
# Not every registry takes a cache as a manifest list. A cache that cannot be written is no reason to lose a build.
_EXPORT = "image-manifest=true,oci-mediatypes=true,ignore-error=true"


@dataclass(frozen=True)
class Caches:
    read: Sequence[str] = ()
    written: Sequence[str] = ()
    branch: str = "main"
    main: str = "main"

    def __post_init__(self) -> None:
        for place in (*self.read, *self.written):
            if not (_is_raw(place) or _is_folder(place) or ("/" in place and re.fullmatch(REFERENCE, place))):
                raise BadInput(
                    f"{place!r} is not a cache.",
                    "Give a repository such as registry.example/team/cache, or a folder that begins with / or ./.",
                )

    def sources(self, target: str) -> list[str]:
        branches = dict.fromkeys((self.branch, self.main))
        return list(dict.fromkeys(x for branch in branches for x in _specified(self.read, branch, target, "src")))

    def destinations(self, target: str) -> list[str]:
        found = _specified(self.written, self.branch, target, "dest")
        return [x if x in self.written else f"{x},{_EXPORT}" for x in found]


def csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\n]', text) else text


def _is_raw(place: str) -> bool:
    return place.startswith("type=")


def _is_folder(place: str) -> bool:
    return place.startswith(("/", ".", "~"))


def _specified(places: Sequence[str], branch: str, target: str, folder_key: str) -> Iterator[str]:
    name = f"{branch}.{target}"
    for place in places:
        if _is_raw(place):
            yield place
        elif _is_folder(place):
            folder = os.path.join(os.path.abspath(os.path.expanduser(place)), references.as_tag(name))
            yield f"type=local,{csv_field(f'{folder_key}={folder}')}"
        else:
            repository, prefix = references.split(place)
            yield f"type=registry,ref={repository}:{references.as_tag(f'{prefix}-{name}' if prefix else name)}"
