"""How `prune` tells imgtool's build cache from everyone else's."""

import re

from imgtool import resources
from imgtool.engine import buildcache


def is_own(command):
    record = {"ID": "a", "Description": f"mount / from exec /bin/sh -c {command}", "InUse": False}
    return bool(buildcache.own([record]))


def test_a_step_is_known_by_its_marker_or_by_the_wording_of_release_0_1():
    assert is_own(f"make {buildcache.MARKER}")
    assert is_own("/tools/apt-install git")
    assert not is_own("make")


def test_every_shell_step_of_the_templates_has_the_marker():
    steps = []
    for path in resources.TEMPLATES.glob("*.j2"):
        steps += re.findall(r"^RUN .*", path.read_text().replace("\\\n", ""), re.MULTILINE)
    assert steps
    assert [step for step in steps if not step.endswith((buildcache.MARKER, "exec_form }}"))] == []
