"""What `inspect --json` and `diff --json` of an earlier release said of two images, today's say too."""

import json
from dataclasses import asdict
from pathlib import Path

from imgprobe.audit.contents import Contents
from imgtool import inspection
from imgtool.engine.daemon import HistoryLayer, Image

RELEASED = Path(__file__).parents[2] / "released/0.1.0-268d777"


def stored(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def described(said, number):
    settings = {"env": {"MODE": f"v{number}"}, "labels": {"imgtool.arch": "9.0,10.0"}, "cmd": ["train", number]}
    image = Image(said["id"], said["image"], tags=[], user="", machine="amd64", entrypoint=[], digests=[], **settings)
    return inspection.Description(image, [HistoryLayer(**each) for each in said["layers"]], Contents.of_json(said), [])


def test_every_field_is_still_there_with_its_value():
    old, new = described(stored("inspect-old"), "1"), described(stored("inspect-new"), "2")
    assert stored("inspect-old").items() <= old.as_json().items()
    assert stored("inspect-new").items() <= new.as_json().items()
    found = inspection.compare(old, new, inspection.targets(None, old, new), [stored("diff")["pull_bytes"]])
    assert stored("diff").items() <= {"schema": inspection.SCHEMA, **asdict(found)}.items()
