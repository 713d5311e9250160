"""A matrix from empty runners to a registry: bake, caches, builders and the gate before a tag."""

import json
import re
import shutil
import subprocess
import uuid

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

import servers
from helpers import (
    CHECKOUT,
    IMGTOOL,
    build_log,
    docker,
    imgtool,
    inside,
    inspect,
    lock,
    run,
    steps_that_ran,
    uv_project,
    wait_until,
    write_files,
)
from imgtool.layers import ready
from imgtool.registry import Registry, errors
from servers import images, manifest

pytestmark = [pytest.mark.engine, pytest.mark.slow]

# Every repository that this run pushes to begins with this, so that it removes no other run's tags.
REPOSITORIES = f"app-{uuid.uuid4().hex[:8]}"
MATRIX = """
[matrix]
arch = { hopper = "h100", blackwell = "b200,b300" }
ptxas = ["auto", "bundled"]
"""
EXTENSION = {
    "ext/pyproject.toml": '[project]\nname = "ext"\nversion = "1"',
    "ext/setup.py": "from setuptools import Extension, setup\nsetup(ext_modules=[Extension('ext', ['ext.c'])])",
    "ext/ext.c": '#include <Python.h>\nstatic PyModuleDef m = {PyModuleDef_HEAD_INIT, "ext"};\n'
    "PyMODINIT_FUNC PyInit_ext(void) { return PyModule_Create(&m); }\n",
}


@pytest.fixture(scope="module", autouse=True)
def _from_the_ready_base(ready_base, own_docker_config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMGTOOL_BASE", ready_base)
        yield
    listing = ["images", "--format={{.Repository}}:{{.Tag}}", f"--filter=reference=127.0.0.1:*/{REPOSITORIES}-*"]
    if made := docker(*listing).split():
        run("docker", "rmi", *made)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    config = 'arch = "9.0"\nptxas = "bundled"\nsetup = ["setup.sh"]'
    folder = uv_project(tmp_path_factory.mktemp("small"), "six==1.17.0", "idna==3.10", config=config)
    return write_files(folder, {"setup.sh": "true"})


@pytest.fixture
def project(small, tmp_path):
    return write_files(shutil.copytree(small, tmp_path / "project"), {"note": uuid.uuid4().hex})


def place(address):
    return f"{address}/{REPOSITORIES}-{uuid.uuid4().hex[:8]}"


def push(folder, tag, *flags, **options):
    return imgtool("build", "-C", folder, "--push", "--tag", tag, "--json", *flags, **options)


def published(result):
    assert result.status == 0, result
    return result.finding("check.push", status="pass")["evidence"]["digest"]


def wipe(engine):
    docker("system", "prune", "--all", "--force", env=engine)
    docker("buildx", "prune", "--all", "--force", env=engine)
    assert docker("images", "--all", "--quiet", env=engine) == ""


def test_four_cells_are_built_together_verified_and_pushed_with_their_layers_shared(base, registry, tmp_path):
    repository = place(registry)
    write_files(tmp_path, {"imgtool.toml": f'stack = "triton"\n{MATRIX}tag = "{repository}:{{name}}"'})
    # On this base, other tests have already installed the stack's wheels.
    flags = ["--base", base, "--all", "--push", "--sbom", tmp_path / "sboms", "--json"]
    result = imgtool("build", "-C", tmp_path, *flags)
    assert result.status == 0, result
    last_run = build_log(result).rpartition("building with")[2]
    assert len(set(re.findall(r"\[(\S+)\] exporting to image", last_run))) == 4
    pushed = {f["evidence"]["cell"]: f["evidence"] for f in result.findings("check.push", status="pass")}
    assert set(pushed) == {"auto-hopper", "auto-blackwell", "bundled-hopper", "bundled-blackwell"}
    assert len(result.findings("triton.matmul", status="pass")) == 6

    layers = []
    for built in (f["evidence"] for f in result.findings("check.build")):
        tag = f"{repository}:{built['cell']}"
        assert manifest(tag)[0] == pushed[built["cell"]]["digest"] == built["image"]
        assert "slsa.dev/provenance" in str(images(tag)["unknown"]["layers"])
        layers.append([layer["digest"] for layer in images(tag)["amd64"]["layers"]])
    # Only the assembler's patch differs.
    assert sorted(len(set(same_place)) for same_place in zip(*layers, strict=True))[-2:] == [1, 4]

    text = (tmp_path / "sboms/auto-hopper.cdx.json").read_text()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    purls = [each["purl"] for each in json.loads(text)["components"]]
    assert "pkg:pypi/triton@3.9.0" in purls
    debian = inside(f"{repository}:auto-hopper", "dpkg-query --show").stdout.splitlines()
    assert len([each for each in purls if each.startswith("pkg:deb/debian/")]) == len(debian)


def test_a_cell_that_fails_hides_no_other(project, registry):
    script = 'case $TORCH_CUDA_ARCH_LIST in 9.0) echo "no Hopper today"; exit 1 ;; 10.0) chmod 700 /opt/venv ;; esac'
    config = (project / "imgtool.toml").read_text() + '\n[matrix]\narch = ["9.0", "10.0", "10.3"]'
    write_files(project, {"imgtool.toml": config, "setup.sh": script})
    repository, summary = place(registry), project.parent / "summary.md"
    actions = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": summary}
    result = push(project, repository + ":{name}", "--all", env=actions)
    assert result.status == 1
    outcomes = {f["evidence"]["cell"]: f for f in result.findings("check.build")}
    assert [outcomes[name]["status"] for name in ("sm90", "sm100", "sm103")] == ["fail", "fail", "pass"]
    assert "no Hopper today" in outcomes["sm90"]["evidence"]["log"]
    assert [bool(manifest(f"{repository}:{name}")) for name in ("sm90", "sm100", "sm103")] == [False, False, True]
    assert "::error title=sm90 check.build::" in result.stderr
    assert result.stderr.count("::group::") == result.stderr.count("::endgroup::") > 1
    assert "# sm103" in summary.read_text()


def test_an_empty_runner_with_a_warm_cache_installs_and_compiles_nothing(second_engine, registry, tmp_path):
    source = '[tool.uv.sources]\next = { path = "ext" }'
    folder = uv_project(write_files(tmp_path, EXTENSION), "ext", "six==1.17.0", extra=source)
    write_files(folder, {"imgtool.toml": 'arch = "9.0"\nptxas = "bundled"'})
    cache = place(registry)

    def build(branch):
        flags = ["--cache-from", cache, "--cache-to", cache, "--no-verify", "--tag=app:1", "--json"]
        result = imgtool("build", "-C", folder, *flags, env={**second_engine, "GITHUB_REF_NAME": branch}, check=True)
        return result, docker("inspect", "--format={{.RootFS.Layers}}", "app:1", env=second_engine)

    cold, first = build("main")
    assert any("build_wheel" in step for step in steps_that_ran(cold))
    # A builder that has every step writes fewer keys for each than one that ran them.
    assert steps_that_ran(build("main")[0]) == set()
    wipe(second_engine)
    warm, second = build("feature/new thing")
    assert (steps_that_ran(warm), second) == (set(), first)
    assert ("pulling layers of wheels" in build_log(warm), "downloading it" in build_log(warm)) == (True, False)
    # A pull may leave out blobs, and nothing but a push or a save would miss them.
    assert run("docker", "save", f"--output={tmp_path.with_suffix('.tar')}", "app:1", env=second_engine).status == 0
    tmp_path.with_suffix(".tar").unlink()
    assert docker("run", "--rm", "--network=none", "app:1", "python", "-c", "import ext, six", env=second_engine) == ""

    wipe(second_engine)
    (folder / "pyproject.toml").write_text((folder / "pyproject.toml").read_text().replace("1.17.0", "1.16.0"))
    lock(folder)
    work = [step for step in steps_that_ran(build("other")[0]) if "install_wheels" in step or "build_wheel" in step]
    assert len(work) == 1
    assert work[0].startswith("[bucket-small-")


def test_layers_that_cannot_be_pulled_together_are_downloaded_one_by_one(second_engine, registry, tmp_path):
    folder, cache = uv_project(tmp_path, "six==1.17.0", config='arch = "9.0"\nptxas = "bundled"'), place(registry)
    command = ["build", "-C", folder, "--no-verify", "--tag=app:1", "--branch=main", "--cache-from", cache]
    imgtool(*command, "--cache-to", cache, env=second_engine, check=True)
    client = Registry(print)
    (tag,) = (each for each in servers.tags(cache) if each.endswith(".layers"))
    listing = client.manifest(f"{cache}:{tag}")[1]
    lost = dict.fromkeys(listing["annotations"], "sha256:" + "0" * 64)
    config = client.config(f"{cache}:{tag}")
    client.put_image(
        f"{cache}:{tag}", *ready.Documents.of(listing["mediaType"], config, listing["layers"], annotations=lost)
    )

    wipe(second_engine)
    result = imgtool(*command, env=second_engine, check=True)
    assert "cannot be pulled together" in build_log(result)
    assert steps_that_ran(result) == set()
    assert docker("run", "--rm", "--network=none", "app:1", "python", "-c", "import six", env=second_engine) == ""


def test_a_folder_is_a_cache_and_wheel_layers_are_the_same_without_one(second_engine, project, ready_base, tmp_path):
    def build(*flags):
        wipe(second_engine)
        result = imgtool("build", "-C", project, "--no-verify", "--tag=app:1", *flags, env=second_engine, check=True)
        layers = docker("inspect", "--format={{json .RootFS.Layers}}", "app:1", env=second_engine)
        return steps_that_ran(result), json.loads(layers)

    cache = tmp_path / "a, b"
    ran, first = build("--cache-to", cache)
    assert build("--cache-from", cache) == (set(), first)
    wheels = len([step for step in ran if "install_wheels" in step])
    again = build()[1]
    base = len(json.loads(docker("inspect", "--format={{json .RootFS.Layers}}", ready_base)))
    assert len(set(first[base:]) & set(again[base:])) >= wheels > 0


def test_a_remote_builder_publishes_exactly_what_was_verified(second_engine, project, registry):
    tag = place(registry) + ":v1"
    with servers.buildkit_of(second_engine) as endpoint:
        run(CHECKOUT / "buildkit/remote.sh", "far", endpoint, check=True)
        result = push(project, tag, "--builder=far")
        digest = published(result)
        assert manifest(tag)[0] == digest == result.finding("check.build")["evidence"]["image"]
        assert "remote driver" in build_log(result)
        assert "unknown" in images(tag)

        write_files(project, {"setup.sh": "chmod 700 /opt/venv"})
        assert ("imports.python", None) in push(project, tag, "--builder=far").failures()
        assert manifest(tag)[0] == digest

        write_files(project, {"setup.sh": "true"})
        imgtool("build", "-C", project, "--builder=far", "--tag", f"{tag}-local", check=True)
        assert inside(f"{tag}-local", "python -c 'import six'").status == 0
    imgtool("build", "-C", project, "--builder=far").refused(3, "far does not answer")
    imgtool("build", "-C", project, "--builder=near").refused(2, "no builder")


def test_a_failed_verification_and_an_oversized_layer_leave_the_tag_as_it_was(project, registry):
    tag = place(registry) + ":v1"
    old = published(push(project, tag))
    write_files(project, {"setup.sh": "chmod 700 /opt/venv"})
    assert ("imports.python", None) in push(project, tag).failures()

    write_files(project, {"setup.sh": "head -c 300000000 /dev/urandom >/noise"})
    config = (project / "imgtool.toml").read_text()
    write_files(project, {"imgtool.toml": f"max-layer-gb = 0.25\n{config}"})
    assert "layer of 0.3 GB" in push(project, tag).finding("check.push", status="fail")["message"]
    write_files(project, {"imgtool.toml": f"max-layer-gb = 0.00001\n{config}"})
    early = push(project, tag)
    assert (early.failures(), "Building" in early.stderr) == ({("check.push", None)}, False)
    assert manifest(tag)[0] == old

    # The limit is on what is pushed, and zeros compress.
    write_files(project, {"imgtool.toml": f"max-layer-gb = 0.25\n{config}", "setup.sh": "head -c 300M /dev/zero >/z"})
    assert published(push(project, tag)) == manifest(tag)[0] != old


def test_a_registry_that_dies_in_mid_push_keeps_the_old_tag_and_a_rerun_completes(project, registry, monkeypatch):
    monkeypatch.setattr(errors, "PAUSES_IN_SECONDS", (0, 0, 0))
    fault = {"bytes": None, "busy": 1}

    def interfere(data):
        if fault["busy"] and data.startswith(b"PUT ") and b"/manifests/v1" in data:
            fault["busy"] -= 1
            return b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        if fault["bytes"] is not None:
            fault["bytes"] -= len(data)
            if fault["bytes"] < 0:
                fault["bytes"] = None
                docker("kill", container)
        return None

    with servers.registry() as (address, container), servers.relay(address, interfere) as front:
        tag = place(front) + ":v1"
        first = push(project, tag)
        old = published(first)
        assert "trying again" in first.stderr

        write_files(project, {"setup.sh": "head -c 20000000 /dev/urandom >/noise"})
        fault["bytes"] = 5_000_000
        assert push(project, tag).failures() == {("check.push", None)}
        assert fault["bytes"] is None
        docker("start", container)
        wait_until(lambda: servers.answers(address))
        assert manifest(tag)[0] == old
        assert published(push(project, tag)) == manifest(tag)[0] != old


def test_a_registry_with_a_password_works_through_dockers_login(project, registry):
    with servers.registry(locked=True) as (address, _):
        tag = place(address) + ":v1"
        push(project, tag).refused(3, "refused the login", f"docker login {address}")
        docker("login", "--username", servers.USER, "--password", servers.PASSWORD, address)
        result = push(project, tag, "--cache-to", place(address))
        assert published(result)
        assert not result.findings("check.cache")
        assert servers.PASSWORD not in result.stdout + result.stderr + build_log(result)


def test_a_cache_that_cannot_be_written_is_a_warning(project, registry):
    with servers.registry(locked=True) as (address, _):
        result = push(project, place(registry) + ":v1", "--cache-to", place(address), "--cache-from", place(registry))
    assert published(result)
    assert result.finding("check.cache")["status"] == "warn"


@pytest.mark.essential
def test_promote_needs_a_report_of_that_digest_on_the_gpu(project, registry, tmp_path):
    repository = place(registry)
    reference = f"{repository}@{published(push(project, f'{repository}:candidate'))}"
    other = f"{repository}@{published(push(project, f'{repository}:other', '--arch=10.3'))}"
    report = imgtool("verify", reference, "--json", check=True).report

    def promote(what, *flags):
        (tmp_path / "report.json").write_text(json.dumps(report))
        return imgtool("promote", what, f"--tag={repository}:stable", "--report", tmp_path / "report.json", *flags)

    assert promote(reference, "--json").failures() == {("check.report", "9.0")}
    # There is no GPU here, so this stands in for what one would add.
    on_gpu = {"id": "triton.run", "status": "pass", "arch": "9.0", "level": "ran-on-gpu", "subject": "", "message": ""}
    report["findings"].append(on_gpu)
    assert promote(reference, "--arch=h100,b300", "--json").failures() == {("check.report", "10.3")}
    assert "This report is for sha256:" in " ".join(promote(other, "--arch=9.0").stdout.split())
    promote(f"{repository}:candidate").refused(2, "DIGEST")
    promote(f"{repository}@sha256:{'0' * 64}").refused(2, "has no")
    assert manifest(f"{repository}:stable") is None
    assert promote(reference).status == 0
    assert manifest(f"{repository}:stable")[0] == reference.partition("@")[2]


def test_two_builds_at_once_in_one_project(project, new_tag, tmp_path):
    tags = {arch: new_tag() for arch in ("9.0", "10.3")}
    command = [*IMGTOOL, "build", "-C", project, "--cache-to", tmp_path / "cache"]
    running = [subprocess.Popen([*command, "--arch", arch, "--tag", tag]) for arch, tag in tags.items()]
    assert [each.wait(600) for each in running] == [0, 0]
    assert {arch: inspect(tag)["Config"]["Labels"]["imgtool.arch"] for arch, tag in tags.items()} == {
        arch: arch for arch in tags
    }


def test_verification_is_reused_for_the_same_image_alone(project, build):
    def reused(*flags):
        return build(project, *flags)[1].finding("check.build")["evidence"]["reused"]

    assert [reused(), reused(), reused("--reverify")] == [False, True, False]
    write_files(project, {"note": "edited"})
    assert not reused()


def test_bake_accepts_the_bake_file(project, tmp_path):
    write_files(project, {"imgtool.toml": MATRIX + 'platform = ["amd64,arm64"]'})
    folder = tmp_path / "${a} %{b}"
    printed = imgtool("matrix", "-C", project, "--format=bake", "-o", folder, "--cache-from=./c", check=True)
    (tmp_path / "bake.json").write_text(printed.stdout)
    read = json.loads(docker("buildx", "bake", "--print", "--file", tmp_path / "bake.json"))
    assert len(read["target"]) == 8
    name = "auto-hopper-amd64-arm64_arm64"
    assert read["target"][name]["platforms"] == ["linux/arm64"]
    assert read["target"][name]["context"] == str(folder / name)
    assert "--machine=aarch64" in (folder / name / "Dockerfile").read_text()
