"""Tags an image in the Docker daemon, if it passed."""

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator, Sequence

from imgprobe import findings
from imgprobe.findings import Finding
from imgtool import resources
from imgtool.engine.daemon import Daemon, Image
from imgtool.project import history


def tag_if_passed(daemon: Daemon, image: Image, tag: str, found: Sequence[Finding], verified: bool) -> Finding:
    short = image.id.removeprefix("sha256:")[:12]
    if not findings.ok(found):
        message = f"Image {short} failed, so {tag} was not moved."
        remedy = (
            f"Fix the failures and try again. `docker run --rm -it {short}` opens it; `docker rmi {short}` removes it."
        )
        evidence = {"image": image.id, "tag": None, "verified": False}
        return Finding("check.build", "fail", None, "read", tag, message, remedy, evidence)
    with tag_lock(tag):
        daemon.tag(image, tag)
    history.record(image.id, tag)
    message = (
        f"Image {short} is tagged {tag}." if verified else f"Image {short} is tagged {tag}, and no probe ran in it."
    )
    evidence = {"image": image.id, "tag": tag, "verified": verified}
    return Finding("check.build", "pass", None, "read", tag, message, None, evidence)


@contextlib.contextmanager
def tag_lock(tag: str) -> Iterator[None]:
    """Keep another build from moving the daemon's tag while this one pushes it."""
    with (resources.cache_folder("tags") / hashlib.sha256(tag.encode()).hexdigest()[:16]).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
