"""Tests on a real engine. They build only from a base that is already in it, and remove the images that they make.

They never prune the build cache, since the engine may be building something else.
"""

import contextlib
import os
import shlex
import shutil
import urllib.request
import uuid
from pathlib import Path

import pytest

import servers
from helpers import ALL, docker, file_lock, free_port, imgtool, inspect, run, wait_until
from imgtool.layers import ready

# Images that last for the whole run. Those that belong to one module are in the repository imgtool-test.
SHARED = "imgtool-test-shared"
APT_INSTALL = "apt-get update && apt-get install --yes --no-install-recommends"
_TURN = pytest.StashKey()


@pytest.fixture(scope="session", autouse=True)
def base():
    name = os.environ.get("IMGTOOL_BASE", "debian:13-slim")
    if not shutil.which("docker") or run("docker", "image", "inspect", name).status:
        reason = f"needs an engine that holds {name}: use tools/dev, or pull that image"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return name


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """A test that is marked `alone` waits for the other worker's engine test to end, and holds up its next one."""
    if hasattr(item.config, "workerinput") and not item.get_closest_marker("skip"):
        with contextlib.ExitStack() as stack:
            # The lock is taken before any fixture is set up, since fixtures build images too.
            folder = Path(item.config.option.basetemp).parent
            with file_lock(folder / "queue.lock"):
                stack.enter_context(file_lock(folder / "engine.lock", bool(item.get_closest_marker("alone"))))
            item.stash[_TURN] = stack.pop_all()
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    with item.stash.get(_TURN, contextlib.nullcontext()):
        return (yield)


def temporary_containers():
    return set(docker("ps", "--all", "--quiet", "--filter=label=imgtool.temporary").split())


@pytest.fixture(scope="session")
def suspect_containers(base):
    """The test during which each container appeared. One that belongs to another run or worker goes away by itself."""
    suspects = {}
    yield suspects
    with contextlib.suppress(AssertionError):
        # On a slow machine, another worker's container may simulate every recipe for a quarter of an hour.
        wait_until(lambda: not suspects.keys() & temporary_containers(), seconds=1800)
    assert {suspects[id] for id in suspects.keys() & temporary_containers()} == set(), "These tests left a container."


@pytest.fixture(autouse=True)
def _no_container_is_left(suspect_containers, request):
    before = temporary_containers()
    yield
    suspect_containers.update(dict.fromkeys(temporary_containers() - before, request.node.nodeid))


@pytest.fixture(scope="session", autouse=True)
def _workers_share_verifications(run_folder, _own_settings):
    (run_folder / "verified").mkdir(exist_ok=True)
    own = Path(os.environ["IMGTOOL_CACHE_DIR"], "verified")
    shutil.rmtree(own, ignore_errors=True)
    own.symlink_to(run_folder / "verified")


@pytest.fixture(scope="session")
def made_tags():
    return []


@pytest.fixture(scope="session", autouse=True)
def _no_image_is_left(base, made_tags, _own_settings):
    yield
    if made_tags:
        run("docker", "rmi", *made_tags)
    # imgtool records each image that it builds. One that failed verification, or whose tag moved on, has no tag.
    for record in Path(os.environ["IMGTOOL_CACHE_DIR"]).glob("built/*"):
        found = run("docker", "image", "inspect", record.name)
        if found.status == 0 and not any("@" not in tag for tag in found.report[0]["RepoTags"] or []):
            run("docker", "rmi", record.name)


@pytest.fixture(scope="session")
def new_tag(made_tags):
    def make(repository="imgtool-test"):
        made_tags.append(f"{repository}:{uuid.uuid4().hex[:8]}")
        return made_tags[-1]

    return make


@pytest.fixture(scope="session")
def build_flags():
    """What plain buildx needs in order to reach the package mirrors from here."""
    network, ca = os.environ.get("IMGTOOL_NETWORK"), os.environ.get("SSL_CERT_FILE")
    return [f"--network={network}"] * bool(network) + [f"--secret=id=ca,src={ca}"] * bool(ca)


@pytest.fixture(scope="session")
def derive(new_tag, build_flags, tmp_path_factory):
    """Builds an image from another with plain Dockerfile lines."""

    def make(parent, lines, repository="imgtool-test", only_gzip=False):
        folder, tag = tmp_path_factory.mktemp("derived"), new_tag(repository)
        (folder / "Dockerfile").write_text(f"FROM {parent}\n{lines}\n")
        output = "--output=type=docker,compression=gzip,compression-level=1"
        if only_gzip:
            # Otherwise a layer that imgtool has built stays zstd, which Docker cannot pull under these media types.
            output += ",force-compression=true"
        docker("buildx", "build", "--provenance=false", output, *build_flags, "--tag", tag, folder)
        return tag

    return make


@pytest.fixture(scope="session")
def build(new_tag):
    """Builds a project, and returns its tag and the result."""

    def make(folder, *flags, **options):
        tag = new_tag()
        result = imgtool("build", "-C", folder, "--tag", tag, "--json", *flags, **options)
        assert result.status == 0, result
        return tag, result

    return make


@pytest.fixture(scope="session")
def triton_build(build, run_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton-project")
    # The second worker waits, finds every step cached, and reuses the first one's verification.
    with file_lock(run_folder / "triton.lock"):
        tag, result = build(folder, "--stack=triton", "--arch", ALL)
    return tag, folder, result


@pytest.fixture(scope="session")
def triton_image(triton_build):
    return triton_build[0]


@pytest.fixture
def triton_layers(build, tmp_path_factory):
    """As a build gives them now. After any prune, BuildKit may run a step again, and only wheels' layers repeat."""
    # With no record of an earlier build, imgtool has to ask BuildKit.
    env = {"IMGTOOL_CACHE_DIR": tmp_path_factory.mktemp("no-records")}
    tag, _ = build(tmp_path_factory.mktemp("triton-now"), "--stack=triton", "--arch", ALL, "--no-verify", env=env)
    return inspect(tag)["RootFS"]["Layers"]


def packed_layers():
    """The images of wheels that this worker's builds have used."""
    return {f"{ready.REPOSITORY}:{path.name}" for path in Path(os.environ["IMGTOOL_CACHE_DIR"]).glob("layers/wheels-*")}


@pytest.fixture(scope="module")
def frees_its_disk(triton_image, made_tags):
    """Removes a module's images as soon as it ends. The image that all modules share is made first."""
    earlier, packed = len(made_tags), packed_layers()
    yield
    if own := packed_layers() - packed:
        run("docker", "rmi", *own)
    if own := [tag for tag in made_tags[earlier:] if tag.startswith("imgtool-test:")]:
        run("docker", "rmi", *own)


@pytest.fixture(scope="session")
def build_stage(tmp_path_factory):
    """Tags one of the early stages of imgtool's own Dockerfile, which any build has already cached."""

    def make(stage, tag):
        folder = tmp_path_factory.mktemp("stage")
        rendered = imgtool("render", "--stack=triton", "--arch=9.0", "-o", folder, check=True)
        run(*shlex.split(rendered.stdout), "--target", stage, "--provenance=false", "--load", "--tag", tag, check=True)
        return tag

    return make


@pytest.fixture(scope="session")
def with_compiler(build_stage, new_tag):
    """The base with g++, curl and unzip. It has no Python, and no file of imgtool's."""
    return build_stage("system", new_tag(SHARED))


@pytest.fixture(scope="session")
def with_python(with_compiler, derive):
    return derive(with_compiler, f"RUN {APT_INSTALL} python3 python3-dev", SHARED)


@pytest.fixture(scope="session")
def docker_compose_file(base, derive):
    """pytest-docker starts Debian's registry on a free loopback port."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGISTRY_IMAGE", derive(base, f"RUN {APT_INSTALL} docker-registry", SHARED))
        patch.setenv("REGISTRY_ADDRESS", f"127.0.0.1:{free_port()}")
        yield str(Path(__file__).with_name("compose.yaml"))


@pytest.fixture(scope="session")
def registry(docker_services):
    address = os.environ["REGISTRY_ADDRESS"]

    def answers():
        try:
            return urllib.request.urlopen(f"http://{address}/v2/", timeout=5).status == 200
        except OSError:
            return False

    docker_services.wait_until_responsive(answers, timeout=60, pause=0.2)
    return address


@pytest.fixture(scope="session")
def ready_base(registry, build_stage, new_tag):
    """The base with its compilers and Python, in the registry, where every engine and builder can get it."""
    tag = build_stage("python", new_tag(f"{registry}/base"))
    docker("push", tag)
    return tag


@pytest.fixture(scope="module")
def own_docker_config(tmp_path_factory):
    """Logins, contexts and builders that tests make stay out of the user's."""
    folder = tmp_path_factory.mktemp("docker-config")
    plugins = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "cli-plugins")
    (folder / "cli-plugins").symlink_to(plugins)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", docker("context", "inspect", "--format={{.Endpoints.docker.Host}}"))
        patch.delenv("DOCKER_CONTEXT", raising=False)
        patch.setenv("DOCKER_CONFIG", str(folder))
        yield folder


@pytest.fixture(scope="module")
def second_engine(own_docker_config, tmp_path_factory):
    """An empty engine, which is also the context and the builder `second`."""
    with servers.engine(tmp_path_factory.mktemp("engine")) as host:
        docker("context", "create", "second", f"--docker=host={host}")
        yield {"DOCKER_HOST": host}
