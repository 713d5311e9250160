"""Pushing and promoting where a registry has a private authority, logins, tokens and tags that cannot move."""

import base64
import contextlib
import json
import shutil
import uuid

import pytest

import servers
from guarded_registry import certificate, guarding
from helpers import docker, imgtool, inspect, run, uv_project
from imgtool import publish
from imgtool.config.platforms import AMD64
from imgtool.engine.daemon import connect
from imgtool.registry import Registry, errors
from servers import manifest
from stand_ins import promote

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture(autouse=True)
def settings(own_docker_config, monkeypatch):
    monkeypatch.setattr(errors, "PAUSES_IN_SECONDS", (0, 0, 0))
    yield own_docker_config / "config.json"
    (own_docker_config / "config.json").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return uv_project(tmp_path_factory.mktemp("pushed"), "six==1.17.0", config='arch = "9.0"\nptxas = "bundled"')


@pytest.fixture(scope="module")
def tiny(derive):
    return derive("scratch", f"COPY Dockerfile /{uuid.uuid4().hex}\nLABEL imgtool.arch=9.0")


@contextlib.contextmanager
def trusted(registry, settings, folder):
    """Over plain HTTP, Docker tries TLS after any refusal, and reports only that this failed."""
    files = certificate(folder)
    with guarding(registry, files) as rules:
        (certificates := settings.parent / "certs.d" / rules.address).mkdir(parents=True)
        shutil.copy(files[0], certificates)
        yield rules


def log_in(settings, address, user):
    login = base64.b64encode(f"{user}:open-sesame".encode()).decode()
    settings.write_text(json.dumps({"auths": {address: {"auth": login}}}))


def pushed(image, tag):
    with connect() as daemon:
        finding = publish.push(Registry(print), tag, [publish.Upload(AMD64, daemon, daemon.find_image(image), None)])
    docker("rmi", tag)
    print(finding.message)
    return finding


@pytest.mark.essential
def test_a_private_authority_in_certs_d_is_trusted(registry, tiny, settings, tmp_path):
    files = certificate(tmp_path)
    with guarding(registry, files) as rules:
        repository = f"{rules.address}/private"
        reference = pushed(tiny, f"{repository}:v1").evidence["reference"]
        # A Docker daemon counts every registry on loopback among its insecure ones.
        assert promote(tmp_path, reference, f"{repository}:insecure").status == 0
        no_daemon = {"DOCKER_HOST": f"unix://{tmp_path}/none"}
        promote(tmp_path, reference, f"{repository}:stable", env=no_daemon).refused(3, "not trusted", "certs.d")
        (folder := settings.parent / "certs.d" / rules.address).mkdir(parents=True)
        shutil.copy(files[0], folder)
        assert promote(tmp_path, reference, f"{repository}:stable", env=no_daemon).status == 0
    assert manifest(f"{registry}/private:stable")[0] == reference.partition("@")[2]


@pytest.mark.essential
def test_a_single_manifest_is_promoted_to_any_repository_as_the_digest_that_was_pushed(registry, tiny, tmp_path):
    reference = pushed(tiny, f"{registry}/single:v1").evidence["reference"]
    assert "layers" in manifest(reference)[1]
    with servers.registry() as (other, _):
        tags = f"{registry}/single:stable", f"{registry}/released:stable", f"{other}/far:stable"
        assert promote(tmp_path, reference, *tags).status == 0
        assert {manifest(tag)[0] for tag in tags} == {reference.partition("@")[2]}


def test_a_login_that_cannot_push_is_found_before_the_build(registry, project, settings):
    with guarding(registry) as rules:
        rules.needs_login, rules.absent_repositories = True, {"absent"}

        def refused(repository, *words):
            result = imgtool("build", "-C", project, "--push", "--tag", f"{rules.address}/{repository}:v1")
            result.refused(3, *words)
            assert "Building" not in result.stderr

        refused("app", "refused the login", "docker login")
        log_in(settings, rules.address, "reader")
        refused("app", "refused the login", "who may write")
        settings.write_text(json.dumps({"credHelpers": {rules.address: "absent"}}))
        refused("app", "credential helper", "docker-credential-absent")
        log_in(settings, rules.address, "writer")
        refused("absent", "has no repository", "Create it")
        Registry(print).require_write_access(f"{rules.address}/app:v1")


def test_a_token_that_expires_is_renewed_and_a_login_that_has_expired_is_named(registry, tiny, settings, tmp_path):
    with trusted(registry, settings, tmp_path) as rules:
        log_in(settings, rules.address, "writer")
        rules.needs_login, rules.expiries = True, 3
        assert pushed(tiny, f"{rules.address}/expiring:v1").status == "pass"
        rules.expiries = 1000
        finding = pushed(tiny, f"{rules.address}/expiring:v2")
    assert (finding.status, "expired" in finding.message, "again" in finding.remedy) == ("fail", True, True), finding


def test_a_refused_tag_moves_no_local_tag_and_promote_says_which_moved(
    registry, project, tiny, made_tags, settings, tmp_path
):
    with trusted(registry, settings, tmp_path) as rules:
        repository, rules.fixed_tags = f"{rules.address}/fixed", {"v1"}
        docker("tag", tiny, f"{repository}:v1")
        made_tags.append(f"{repository}:v1")
        result = imgtool("build", "-C", project, "--push", "--tag", f"{repository}:v1", "--json")
        assert "Use a tag that is new" in result.finding("check.push", status="fail")["remedy"], result.finding(
            "check.push"
        )
        assert inspect(f"{repository}:v1")["Id"] == inspect(tiny)["Id"]
        run("docker", "rmi", result.finding("check.build", status="skip")["evidence"]["image"])

        reference = pushed(tiny, f"{repository}:new").evidence["reference"]
        rules.absent_repositories = {"absent"}
        promote(tmp_path, reference, f"{repository}:a", f"{rules.address}/absent:b").refused(3, "has no repository")
        assert manifest(f"{registry}/fixed:a") is None
        result = promote(tmp_path, reference, f"{repository}:a", f"{repository}:v1", f"{repository}:c")
    evidence = result.finding("check.push", status="fail")["evidence"]
    assert evidence == {"moved": [f"{repository}:a"], "not_moved": [f"{repository}:v1", f"{repository}:c"]}
