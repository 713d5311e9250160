"""What travels with an image, and what makes a build start afresh."""

import shutil
import uuid

import pytest

from helpers import docker, imgtool, inside, uv_project, write_files

pytestmark = [pytest.mark.engine, pytest.mark.slow]

CONFIG = """
arch = "9.0"
ptxas = "bundled"
commands.broken.run = "false"
waive = [{ id = "commands.broken", reason = "It is known." }]
secrets.word = { env = "WORD" }
steps.final = ["sha256sum </run/secrets/word >/word"]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return uv_project(tmp_path_factory.mktemp("gate"), "six==1.17.0", config=CONFIG)


def test_waivers_travel_in_the_image_and_its_export(project, build, tmp_path):
    flags = ["--export", tmp_path / "{name}.sqsh"] if shutil.which("mksquashfs") else []
    tag, built = build(project, *flags, env={"WORD": "first"})
    assert [path.name for path in tmp_path.iterdir()] == (["sm90.sqsh"] if flags else [])
    alone = inside(tag, "imgprobe verify --probe commands --json")
    for result in (built, alone, imgtool("verify", tag, "--probe=commands", "--json", cwd=tmp_path)):
        assert result.status == 0, result
        assert result.finding("commands.broken", status="warn")["message"].count("Waived: It is known.") == 1


def test_pull_takes_a_base_that_moved_and_no_cache_takes_a_changed_secret(project, build, derive, ready_base, new_tag):
    base = new_tag(ready_base.rpartition(":")[0])

    def built(word, *flags):
        tag, _ = build(project, "--base", base, "--no-verify", *flags, env={"WORD": word})
        return inside(tag, "cat /word /release").stdout.splitlines()

    def publish(release):
        image = derive(ready_base, f"RUN echo {release} >/release", only_gzip=True)
        docker("tag", image, base)
        docker("push", base)
        return image

    write_files(project, {"note": uuid.uuid4().hex})
    old = publish("old")
    publish("new")
    docker("tag", old, base)
    assert built("first")[1] == "old"
    first, release = built("first", "--pull")
    assert release == "new"
    assert built("second", "--pull")[0] == first
    assert built("second", "--pull", "--no-cache")[0] != first
