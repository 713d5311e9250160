"""Tests on a real engine. They build only from a base that is already in it, and remove the tags that they make."""

import os
import shlex
import shutil
import urllib.request
import uuid
from pathlib import Path

import pytest

import servers
from helpers import ALL, docker, free_port, imgtool, inspect, run
from imgtool.engine import buildcache, client


@pytest.fixture(scope="session", autouse=True)
def base():
    name = os.environ.get("IMGTOOL_BASE", "debian:13-slim")
    if not shutil.which("docker") or run("docker", "image", "inspect", name).status:
        reason = f"needs an engine that holds {name}: use tools/dev, or pull that image"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return name


@pytest.fixture(autouse=True)
def _no_container_is_left(base):
    def ours():
        return docker("ps", "--all", "--quiet", "--filter=label=imgtool.temporary")

    before = ours()
    yield
    assert ours() == before


@pytest.fixture(scope="session")
def new_tag():
    made = []

    def make(repository="imgtool-test"):
        made.append(f"{repository}:{uuid.uuid4().hex[:8]}")
        return made[-1]

    yield make
    if made:
        run("docker", "rmi", *made)


@pytest.fixture(scope="session")
def build_flags():
    """What plain buildx needs in order to reach the package mirrors from here."""
    network, ca = os.environ.get("IMGTOOL_NETWORK"), os.environ.get("SSL_CERT_FILE")
    return [f"--network={network}"] * bool(network) + [f"--secret=id=ca,src={ca}"] * bool(ca)


@pytest.fixture(scope="session")
def derive(new_tag, build_flags, tmp_path_factory):
    """Builds an image from another with plain Dockerfile lines."""

    def make(parent, lines):
        folder, tag = tmp_path_factory.mktemp("derived"), new_tag()
        (folder / "Dockerfile").write_text(f"FROM {parent}\n{lines}\n")
        docker("buildx", "build", "--provenance=false", "--load", *build_flags, "--tag", tag, folder)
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
def triton_build(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton-project")
    tag, result = build(folder, "--stack=triton", "--arch", ALL)
    return tag, folder, result


@pytest.fixture(scope="session")
def triton_image(triton_build):
    return triton_build[0]


@pytest.fixture
def triton_layers(build, tmp_path_factory):
    """As a build gives them now. After any prune, BuildKit may run a step again, and only wheels' layers repeat."""
    tag, _ = build(tmp_path_factory.mktemp("triton-now"), "--stack=triton", "--arch", ALL, "--no-verify")
    return inspect(tag)["RootFS"]["Layers"]


@pytest.fixture(scope="module")
def frees_its_disk(triton_image):
    """Drops the images and the build cache that a module adds. The image that all modules share is made first."""

    def held():
        tags = docker("images", "imgtool-test", "--format={{.Repository}}:{{.Tag}}").split()
        with client.connect() as api:
            return set(tags), {each["ID"] for each in api.df().get("BuildCache") or []}

    old_tags, old_records = held()
    yield
    tags, records = held()
    if tags - old_tags:
        docker("rmi", *(tags - old_tags))
    with client.connect() as api:
        buildcache.remove(api, records - old_records)


@pytest.fixture(scope="session")
def docker_compose_file(base, derive):
    """pytest-docker starts Debian's registry on a free loopback port."""
    install = "RUN apt-get update && apt-get install --yes --no-install-recommends docker-registry"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGISTRY_IMAGE", derive(base, install))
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
def ready_base(registry, triton_image, new_tag, tmp_path_factory):
    """The base with its compilers and Python, in the registry, where every engine and builder can get it."""
    rendered = imgtool("render", "--stack=triton", "--arch=9.0", "-o", tmp_path_factory.mktemp("base"), check=True)
    tag = new_tag(f"{registry}/base")
    run(*shlex.split(rendered.stdout), "--target=python", "--provenance=false", "--load", "--tag", tag, check=True)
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
