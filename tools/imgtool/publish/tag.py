"""Tags an image in the Docker daemon, if it passed."""

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator, Sequence
from typing import Self

from imgprobe import findings
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgtool import resources
from imgtool.engine.daemon import Daemon, Image
from imgtool.store import history


class TagMoves:
    """Moves local tags, and moves them back at the end of its block unless `keep` was called."""

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._undoing.close()

    def move(self, daemon: Daemon, image: Image, tag: str) -> None:
        with tag_lock(tag):
            before = _named_by(daemon, tag)
            daemon.tag(image, tag)
        self._undoing.callback(_move_back, daemon, image, tag, before)

    def keep(self) -> None:
        self._undoing.pop_all()


def _named_by(daemon: Daemon, tag: str) -> Image | None:
    try:
        return daemon.find_image(tag)
    except BadInput:
        return None


def _move_back(daemon: Daemon, image: Image, tag: str, before: Image | None) -> None:
    with tag_lock(tag):
        now = _named_by(daemon, tag)
        # Another build may have moved it since.
        if now is None or now.id != image.id:
            return
        if before:
            daemon.tag(before, tag)
        else:
            daemon.untag(tag)


def tag_if_passed(daemon: Daemon, image: Image, tag: str, found: Sequence[Finding], verified: bool) -> Finding:
    if not findings.ok(found):
        return refusal(image, tag)
    with tag_lock(tag):
        daemon.tag(image, tag)
    return tagged(image, tag, verified, "" if verified else "No probe ran in it.")


def refusal(image: Image, tag: str) -> Finding:
    short = _short_id(image)
    message = f"Image {short} failed, so {tag} was not moved."
    remedy = f"Fix the failures and try again. `docker run --rm -it {short}` opens it; `docker rmi {short}` removes it."
    evidence = {"image": image.id, "tag": None, "verified": False}
    return Finding("check.build", "fail", None, "read", tag, message, remedy, evidence)


def tagged(image: Image, tag: str, verified: bool, remark: str) -> Finding:
    """Record that imgtool gave the tag, and return the finding that says so."""
    history.record(image.id, tag)
    message = f"Image {_short_id(image)} is tagged {tag}. {remark}".rstrip()
    evidence = {"image": image.id, "tag": tag, "verified": verified}
    return Finding("check.build", "pass", None, "read", tag, message, None, evidence)


def _short_id(image: Image) -> str:
    return image.id.removeprefix("sha256:")[:12]


@contextlib.contextmanager
def tag_lock(tag: str) -> Iterator[None]:
    """Keep another build from moving the daemon's tag while this one pushes it."""
    with (resources.cache_folder("tags") / hashlib.sha256(tag.encode()).hexdigest()[:16]).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
