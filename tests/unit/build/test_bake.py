"""What a build does about a damaged cache record, which a real engine makes only in a rare race."""

import json
from types import SimpleNamespace

import pytest

from imgtool.build.bake import bake as bake_all
from imgtool.engine import bakefile, buildx
from imgtool.engine.buildx import Builder

# As Docker 26.1 printed it.
DAMAGED = """#36 [a image 7/9] RUN imgprobe patch
#36 ERROR: failed to commit 9vm984dx3m3i95hjkfb2ni9sk to nu4jbqk7y18n26anix616egcv during finalize: failed to stat \
active key during commit: snapshot 9vm984dx3m3i95hjkfb2ni9sk does not exist: not found"""


@pytest.mark.parametrize("heals", [True, False])
def test_a_stage_that_meets_a_damaged_record_is_run_afresh_once(monkeypatch, heals):
    asked = []

    def bake(self, builder, targets, progress, on_line):
        asked.append(json.loads(bakefile.text(targets))["target"]["a"].get("no-cache-filter"))
        if heals and asked[-1]:
            return {"a": {"containerimage.digest": "sha256:1"}}
        for line in DAMAGED.splitlines():
            on_line(line)
        raise buildx.BuildFailed(progress, ["a"])

    monkeypatch.setattr(buildx.Buildx, "bake", bake)
    monkeypatch.setattr(buildx.Buildx, "__init__", lambda self: None)
    files = {"Dockerfile": (b"FROM scratch", False)}
    image = SimpleNamespace(name="a", tag="app:1", files=files, bake_options=bakefile.Options(), findings=[])
    baked = bake_all([image], Builder("default", ()), buildx.Buildx(), str)
    assert asked == [None, ["image"]]
    if heals:
        assert (baked["a"].image_ids, image.findings) == (["sha256:1"], [])
    else:
        assert "Restart Docker" in image.findings[0].remedy
