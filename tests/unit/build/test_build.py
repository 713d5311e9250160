"""The decisions of a build, with a fake daemon, buildx and registry."""

import contextlib
import json
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from imgprobe import arch
from imgprobe.declarations import Declarations
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.report import identity
from imgtool.access.indexes import Access
from imgtool.build import Build, BuildOptions, planning, preflight, reuse, verification
from imgtool.build.build import build_cells
from imgtool.config.platforms import AMD64, ARM64
from imgtool.config.schema import Config
from imgtool.engine import client, gpu_access
from imgtool.engine.buildx import Builder, BuildFailed
from imgtool.engine.daemon import Daemon, Image
from imgtool.launchers import image_reading, in_docker
from imgtool.layers import Stages, digests
from imgtool.locks import File, Package
from imgtool.project.cells import Cell
from imgtool.registry import Registry, errors
from imgtool.store import history
from imgtool.store.image_inputs import ImageInputs

DIGEST = "sha256:" + "d" * 64
GB = 10**9


def failure(id):
    return Finding(id, "fail", None, "read", "it", "It is broken.", "Fix it.")


class FakeDaemon:
    context = None

    def __init__(self):
        self.tags = {}
        self.layer_size = 1

    def find_image(self, name):
        return Daemon.find_image(self, name)

    def image(self, name):
        if ":" in name and name not in self.tags:
            return None
        id = self.tags.get(name, name)
        return Image(id, id, {}, [], "", {}, "amd64", [], [id, DIGEST])

    def tag(self, image, name):
        self.tags[name] = image.id

    def untag(self, name):
        del self.tags[name]

    def largest_layer(self, image, limit):
        return self.layer_size

    def unpacked_size(self, image):
        return GB

    def id(self):
        return "fake"

    def machine(self):
        return "x86_64"

    def runs_natively(self, image):
        return True

    def keeps_compressed_layers(self):
        return True

    def is_over_ssh(self):
        return True

    def free_space(self):
        return None

    def read_file(self, image, path):
        return None


class FakeBuildx:
    """An image's id is its target's name."""

    def __init__(self):
        self.runs = []
        self.errors = {}
        self.own_errors = []

    def default_builder(self, machine):
        return Builder("default", (AMD64, ARM64))

    def find_builder(self, name, default):
        return default

    def bake(self, builder, targets, progress, on_line):
        names = [target.name for target in targets]
        self.runs.append(names)
        if self.own_errors:
            for line in ("#1 [image 1/1] RUN apt", "(Reading database ... 5%", self.own_errors.pop(0)):
                on_line(line)
            raise BuildFailed(progress, names)
        for name in names:
            if self.errors.get(name):
                on_line(f"#1 [{name} image 1/1] RUN step")
                on_line(f"#1 ERROR: {self.errors[name].pop(0)}")
                raise BuildFailed(progress, names)
        return {name: {"containerimage.digest": name} for name in names}


class World:
    def __init__(self, folder):
        self.folder = folder
        self.daemon, self.buildx = FakeDaemon(), FakeBuildx()
        self.lock_failures, self.probe_failures, self.verified = set(), set(), []
        self.pushes, self.push_errors, self.pauses = [], [], []
        self.wheel_size = 1

    def build(self, *names, platforms=(AMD64,), **options):
        """Returns the ids of each image's failed findings."""
        config = Config.model_validate({"max-layer-gb": 2})
        project = SimpleNamespace(name="demo", folder=self.folder, config=config, access=Access())
        cells = [Cell(name, project, arch.parse("9.0"), f"r.example/app:{name}", True, platforms) for name in names]
        builds = self.builds = build_cells(cells, BuildOptions(**options), self.daemon, self.buildx)
        return {build.name: [each.id for each in build.findings if each.status == "fail"] for build in builds}

    def checked_builds(self, cells):
        builds = []
        for cell in cells:
            for platform in cell.platforms:
                build = Build(cell, SimpleNamespace(target=SimpleNamespace(platform=platform)), [])
                if build.name in self.lock_failures:
                    build.findings.append(failure("check.torch"))
                builds.append(build)
        return builds

    def context_of(self, project, wanted, resolved, cross):
        wheel = Package(
            "big", "1", "https://index.example", (File("https://files.example/b.whl", "", self.wheel_size),)
        )
        layer = SimpleNamespace(name="big", packages=[wheel])
        plan = SimpleNamespace(
            base="debian:13-slim",
            bases=["debian:13-slim"],
            addresses=[],
            venvs=[],
            layers=[layer],
            declarations=Declarations(),
            user=None,
            uv_pin=None,
            changeable_layers=0,
            platform=AMD64,
        )
        return plan, {"Dockerfile": (b"FROM scratch", False)}, []

    def verify_image(self, daemon, image, *_):
        self.verified.append(image.id)
        if image.id in self.probe_failures:
            return [failure("triton.matmul")]
        return [Finding("triton.matmul", "pass", None, "compiled", "it", "It compiles.")]

    def docker(self, *arguments, **options):
        if arguments[0] != "push":
            return subprocess.CompletedProcess(arguments, 0, json.dumps({}), "")
        self.pushes.append(arguments[1])
        if self.push_errors:
            return subprocess.CompletedProcess(arguments, 1, "", self.push_errors.pop(0))
        return subprocess.CompletedProcess(arguments, 0, f"digest: {DIGEST}", "")


@pytest.fixture
def world(tmp_path, monkeypatch):
    made = World(tmp_path)
    monkeypatch.setenv("IMGTOOL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(planning, "checked_builds", made.checked_builds)
    monkeypatch.setattr(planning, "context_of", made.context_of)
    monkeypatch.setattr(in_docker, "verify_image", made.verify_image)
    monkeypatch.setattr(digests, "of_plan", lambda *arguments: ImageInputs({"system": {}}, {}, {}, {}))
    monkeypatch.setattr(client, "run", made.docker)
    monkeypatch.setattr(Registry, "require_write_access", lambda *arguments: None)
    monkeypatch.setattr(Registry, "manifest", lambda *arguments: (DIGEST, {}))
    monkeypatch.setattr(errors, "time", SimpleNamespace(sleep=made.pauses.append))
    return made


def test_a_cell_whose_probe_fails_is_neither_tagged_nor_pushed_and_the_others_are(world):
    world.probe_failures = {"a"}
    assert world.build("a", "b", push=True) == {"a": ["triton.matmul", "check.build"], "b": []}
    assert (world.daemon.tags, world.pushes) == ({"r.example/app:b": "b"}, ["r.example/app:b"])


def test_each_platform_gets_a_tag_when_all_pass(world):
    world.build("a", platforms=(AMD64, ARM64))
    assert world.daemon.tags == {"r.example/app:a": "a_amd64", "r.example/app:a-arm64": "a_arm64"}


@pytest.mark.parametrize("step", ["lock", "build", "probe"])
def test_no_platform_is_tagged_or_pushed_when_another_fails(world, step):
    if step == "lock":
        world.lock_failures = {"a_arm64"}
    elif step == "build":
        world.buildx.errors = {"a_arm64": ["exit code: 1"]}
    else:
        world.probe_failures = {"a_arm64"}
    failed = world.build("a", platforms=(AMD64, ARM64), push=True)
    assert failed["a_arm64"]
    assert (failed["a_amd64"], world.daemon.tags, world.pushes) == ([], {}, [])
    assert bool(world.buildx.runs) == (step != "lock")


def test_the_other_cells_are_built_again_without_the_one_that_failed(world):
    world.buildx.errors = {"b": ["exit code: 1"]}
    assert world.build("a", "b", "c") == {"a": [], "b": ["check.build"], "c": []}
    assert world.buildx.runs == [["a", "b", "c"], ["a", "c"]]


def test_a_pass_is_reused_and_a_failure_is_not(world):
    world.probe_failures = {"b"}
    world.build("a", "b")
    world.build("a", "b")
    world.build("a", reverify=True)
    assert world.verified == ["a", "b", "b", "a"]


@pytest.mark.parametrize(
    ("errors", "pauses", "failed"),
    [
        (["503 Service Unavailable"] * 2, [1, 3], []),
        (["503 Service Unavailable"] * 4, [1, 3, 9], ["check.push"]),
        (["401 Unauthorized"], [], ["check.push"]),
    ],
)
def test_only_a_temporary_error_makes_a_push_be_tried_again(world, errors, pauses, failed):
    world.push_errors = list(errors)
    assert world.build("a", push=True) == {"a": failed}
    assert (world.pauses, len(world.pushes)) == (pauses, len(pauses) + 1)


def test_a_builders_own_push_is_tried_again_too(world):
    world.buildx.errors = {"a": ["failed to push r.example/app: 502 Bad Gateway"]}
    assert world.build("a") == {"a": []}
    assert (world.buildx.runs, world.pauses) == ([["a"], ["a"]], [1])


def test_wheels_over_the_layer_limit_stop_a_push_before_it_is_built(world):
    world.wheel_size = 3 * GB
    assert (world.build("a", push=True), world.buildx.runs) == ({"a": ["check.push"]}, [])
    assert world.build("a") == {"a": []}


def test_a_built_layer_over_the_limit_is_not_pushed(world):
    world.daemon.layer_size = 3 * GB
    assert (world.build("a", push=True), world.pushes, world.daemon.tags) == ({"a": ["check.push"]}, [], {})


@pytest.mark.parametrize("before", [{}, {"r.example/app:a": "older"}])
def test_a_push_that_fails_leaves_the_local_tag_as_it_was(world, before):
    world.daemon.tags, world.push_errors = dict(before), ["401 Unauthorized"]
    assert (world.build("a", push=True), world.daemon.tags) == ({"a": ["check.push"]}, before)


def test_an_sbom_that_cannot_be_written_moves_no_tag(world, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="SBOM"):
        world.build("a", sbom_folder=tmp_path / "file/sboms")
    assert world.buildx.runs == []
    (tmp_path / "a.cdx.json").mkdir()
    assert (world.build("a", sbom_folder=tmp_path), world.daemon.tags) == ({"a": ["check.sbom"]}, {})


def test_a_builders_own_error_is_tried_again_and_shows_no_steps_log(world):
    timed_out = "ERROR: failed to solve: DeadlineExceeded: context deadline exceeded"
    world.buildx.own_errors = [timed_out]
    assert (world.build("a"), len(world.buildx.runs)) == ({"a": []}, 2)
    world.buildx.own_errors = ["ERROR: rpc error: code = Unavailable desc = error reading from server: EOF"] * 4
    with pytest.raises(MachineLacks, match=r"stopped answering.*EOF") as raised:
        world.build("a")
    assert "Reading database" not in str(raised.value)


def test_an_image_that_was_only_audited_is_called_that(world, monkeypatch):
    monkeypatch.setattr(verification, "_route", lambda daemon, image: "audited")
    monkeypatch.setattr(image_reading, "audit_image", lambda *arguments: [])
    world.build("a", push=True)
    said = {each.id: each.message for each in world.builds[0].findings}
    assert "only audited" in said["check.build"]
    assert "only audited" in said["check.push"]


@pytest.mark.parametrize("path", ["reverify", "broken off", "verify", "cluster"])
def test_a_failure_withdraws_an_earlier_pass(world, monkeypatch, path):
    assert world.build("a") == {"a": []}
    world.probe_failures = {"a"}
    if path == "reverify":
        world.build("a", reverify=True)
    elif path == "broken off":
        monkeypatch.setattr(in_docker, "verify_image", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            world.build("a", reverify=True)
        monkeypatch.setattr(in_docker, "verify_image", world.verify_image)
    elif path == "verify":
        history.add_findings("a", [failure("triton.matmul")])
    else:
        history.withdraw_if_failed([identity.known("a.sqsh", [DIGEST, "a"], "amd64"), failure("triton.run")])
    world.daemon.tags.clear()
    assert (world.build("a"), world.daemon.tags) == ({"a": ["triton.matmul", "check.build"]}, {})


def test_a_pass_is_not_reused_for_another_time_limit_or_other_gpus(world, monkeypatch):
    world.build("a")
    world.build("a", timeout=1)
    monkeypatch.setattr(gpu_access, "machine_has_driver", lambda: True)
    for visible in ([], None):
        monkeypatch.setattr(gpu_access, "visible", lambda visible=visible: visible)
        world.build("a", timeout=1)
    assert world.verified == ["a"] * 4


@pytest.mark.parametrize("flag", ["no_cache", "pull"])
def test_a_plain_build_does_not_go_back_to_the_image_from_before_a_fresh_one(world, monkeypatch, flag):
    world.daemon.tags = {"debian:13-slim": "base", "sha256:a": "a"}
    monkeypatch.setattr(reuse, "base_ids", lambda build: ["base"])
    world.build("a")
    world.build("a")
    assert len(world.buildx.runs) == 1
    world.build("a", **{flag: True})
    world.build("a")
    assert len(world.buildx.runs) == 3


def test_the_layers_of_a_deep_base_count_towards_dockers_limit(world, monkeypatch):
    dockerfile = b"FROM debian:13-slim AS a\nRUN one \\\nRUN on\nENV A=1\nFROM a\nCOPY b c\n"
    plan, _, _ = world.context_of(None, None, None, False)
    monkeypatch.setattr(planning, "context_of", lambda *arguments: (plan, {"Dockerfile": (dockerfile, False)}, []))
    base = replace(world.daemon.find_image("base"), layer_ids=["layer"] * 124)
    monkeypatch.setattr(world.daemon, "image", lambda name: base)
    with pytest.raises(BadInput, match="126 layers"):
        world.build("a")
    assert world.buildx.runs == []


@pytest.mark.parametrize(
    ("attempted", "cached_gb", "said"),
    [({"b.whl"}, 20, None), ({"b.whl"}, 1, "22 GB.*--keep-cache"), ({"other.whl"}, 20, "23 GB.*buildx prune")],
)
def test_a_warm_cache_counts_though_no_image_is_left(attempted, cached_gb, said):
    wheel = Package("b", "1", "https://index.example", (File("https://files.example/b.whl", "", 3 * GB),))
    plan = SimpleNamespace(name="demo", venvs=[SimpleNamespace(packages=[wheel])])
    daemon = SimpleNamespace(
        free_space=lambda: ("/data", 10 * GB),
        has_image_with=lambda labels: False,
        own_build_cache=lambda: {"record": cached_gb * GB},
    )
    with pytest.raises(MachineLacks, match=said) if said else contextlib.nullcontext():
        preflight.check_disk(daemon, Stages(), [plan], None, 0, attempted)
