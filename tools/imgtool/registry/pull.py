"""Fetches an image that is named exactly. A digest cannot be mistyped into another image, as a tag can."""

from collections.abc import Callable

from imgprobe.errors import BadInput
from imgprobe.report import identity
from imgtool.config import references
from imgtool.engine.daemon import Daemon, Image
from imgtool.registry.registry import Registry


def find_or_pull(daemon: Daemon, name: str, note: Callable[[str], None]) -> Image:
    try:
        return daemon.find_image(name)
    except BadInput:
        if not (identity.digest_in(name) and references.named_registry(name)):
            raise
    note(f"Pulling {name}.")
    Registry(note).pull(name)
    return daemon.find_image(name)
