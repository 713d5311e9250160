"""What `build` and `patch IMAGE` share: build a context with its progress shown, and tag only what passed."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import docker

from imgprobe import findings
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgtool import resources
from imgtool.buildlog import BuildStep, Progress
from imgtool.engine import buildx, client
from imgtool.engine.client import Image
from imgtool.project import context
from imgtool.project.context import Item
from imgtool.report import building, note

_LOGS_KEPT = 20


def build_image(
    api: docker.APIClient, name: str, files: Mapping[str, Item], options: buildx.Options, redact: Callable[[str], str]
) -> Image | Finding:
    """The image, with no tag yet, or the finding that says which step failed."""
    log, started, progress = _new_log(), time.monotonic(), Progress()
    note(f"Building. The whole log is {log}")
    with tempfile.TemporaryDirectory(prefix="imgtool-") as scratch, log.open("w", 1, "utf-8") as file:
        # BuildKit remembers a context by its folder's name, and then transfers only what changed.
        folder = Path(scratch, "imgtool-" + name.rpartition("/")[2].partition(":")[0])
        context.write(files, folder)
        try:
            with building.watch(progress) as show:

                def on_line(line: str, step: BuildStep | None) -> None:
                    print(line, file=file)
                    if step:
                        show(step)

                ids = buildx.build(folder, options, progress, on_line, redact)
        except buildx.BuildFailed as failure:
            note("\n  | ".join([f"The end of the log of {failure.step}:", *failure.tail.splitlines()]))
            evidence = {"step": failure.step, "log": failure.tail, "log_file": str(log)}
            return Finding(
                "check.build", "fail", None, "read", name, f"{failure.step} failed.", failure.remedy, evidence
            )
    note(f"Built in {time.monotonic() - started:.0f} s.")
    for id in ids:
        with contextlib.suppress(BadInput):
            return client.find_image(api, id)
    raise MachineLacks(
        "The build ended, but its image is not in the engine.", "Check that DOCKER_HOST names one engine."
    )


def tag_if_passed(api: docker.APIClient, image: Image, tag: str, found: Sequence[Finding], verified: bool) -> Finding:
    short, passed = image.id.removeprefix("sha256:")[:12], findings.ok(found)
    evidence = {"image": image.id, "tag": tag if passed else None, "verified": verified and passed}
    if passed:
        client.tag(api, image, tag)
        message = f"Image {short} is tagged {tag}{'' if verified else ', and was not verified'}."
        return Finding("check.build", "pass", None, "read", tag, message, None, evidence)
    remedy = (
        f"Mend the failures and try again. `docker run --rm -it {short}` opens it; `docker rmi {short}` removes it."
    )
    return Finding(
        "check.build", "fail", None, "read", tag, f"Image {short} failed, so {tag} was not moved.", remedy, evidence
    )


def _new_log() -> Path:
    folder = resources.cache_folder("logs")
    for old in sorted(folder.glob("*.log"))[:-_LOGS_KEPT]:
        old.unlink(missing_ok=True)
    prefix = time.strftime("%Y%m%d-%H%M%S-")
    with tempfile.NamedTemporaryFile(dir=folder, prefix=prefix, suffix=".log", delete=False) as file:
        return Path(file.name)
