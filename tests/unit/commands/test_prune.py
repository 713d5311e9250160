"""What `prune` takes from an engine in memory."""

import re
import shutil

import pytest

import stand_ins
from helpers import imgtool
from imgtool import resources
from imgtool.engine import buildcache
from imgtool.store import history

RECORD = {"ID": "a", "Description": f"from exec /bin/sh -c make {buildcache.MARKER}", "InUse": False, "Size": 3 * 10**9}


def would_remove(routes, *flags, api="1.45"):
    empty = {"GET /containers/json": [], "GET /images/json": [], "GET /volumes": {"Volumes": []}}
    with stand_ins.engine({**empty, **routes}, api) as host:
        return imgtool("prune", "--dry-run", *flags, env={"DOCKER_HOST": host}, check=True).stdout


def test_the_image_that_a_checkout_runs_is_kept_when_another_has_taken_its_tag(tmp_path, monkeypatch):
    monkeypatch.setenv("IMGTOOL_CACHE_DIR", str(tmp_path / "cache"))
    tags = {"sha256:earlier": [], "sha256:first": [], "sha256:second": ["app:1"]}
    for id, checkout in zip(tags, ("a", "a", "b"), strict=True):
        (tmp_path / checkout).mkdir(exist_ok=True)
        history.record(id, "app:1")
        history.remember(tmp_path / checkout, id)
    routes = {"GET /images/json": [{"Id": id} for id in tags]}
    for id, given in tags.items():
        routes[f"GET /images/{id}/json"] = {"Id": id, "RepoTags": given, "Config": {}, "Architecture": "amd64"}

    def removed(*flags):
        return re.findall(r"remove the image (\S+)\.", would_remove(routes, "--keep-cache", *flags))

    assert removed() == ["earlier"]
    assert removed("--all") == ["earlier", "first", "app:1"]
    shutil.rmtree(tmp_path / "a")
    assert removed() == ["earlier", "first"]


@pytest.mark.parametrize("api", ["1.45", "1.53"])
def test_the_build_cache_is_found_under_each_api(api):
    def usage(request):
        if api == "1.45":
            return {"BuildCache": [RECORD]}
        return {"BuildCacheUsage": {"TotalCount": 1, **({"Items": [RECORD]} if "verbose" in request.query else {})}}

    assert "3.0 GB of build cache" in would_remove({"GET /system/df": usage}, api=api)


def test_only_the_venv_copies_of_run_are_taken_among_volumes():
    volumes = {"Volumes": [{"Name": name, "CreatedAt": ""} for name in ("imgtool-venv-a", "my-imgtool-venv-a")]}
    routes = {"GET /volumes": volumes, "GET /system/df": {}}
    assert re.findall(r"volume (\S+)\.", would_remove(routes)) == ["imgtool-venv-a"]
    assert "volume" not in would_remove(routes, "--keep-cache")


def is_own(command):
    record = {"ID": "a", "Description": f"mount / from exec /bin/sh -c {command}", "InUse": False}
    return bool(buildcache.own([record]))


def test_a_step_is_known_by_its_marker():
    assert is_own(f"make {buildcache.MARKER}")
    assert not is_own("make")


def test_every_shell_step_of_the_templates_has_the_marker():
    steps = []
    for path in resources.TEMPLATES.glob("*.j2"):
        steps += re.findall(r"^RUN .*", path.read_text().replace("\\\n", ""), re.MULTILINE)
    assert steps
    assert [step for step in steps if not step.endswith((buildcache.MARKER, "exec_form }}"))] == []
