"""`promote` and the check before a push, against registries in memory."""

import base64
import json
import os

import pytest

import stand_ins
from guarded_registry import certificate, guarding
from imgtool.registry import Registry, api
from imgtool.registry.errors import Refused, RegistryFailed
from stand_ins import digest_of, promote

IMAGE = "application/vnd.docker.distribution.manifest.v2+json"


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.delenv("DOCKER_AUTH_CONFIG", raising=False)
    return tmp_path / "config.json"


@pytest.fixture
def registry():
    with stand_ins.registry() as served:
        yield served


def add_image(held, cpu="amd64"):
    """Returns the digest of a manifest in the repository `app`, spaced as no JSON writer would space it."""
    config = json.dumps({"os": "linux", "architecture": cpu, "config": {"Labels": {"imgtool.arch": "9.0"}}}).encode()
    blobs = {digest_of(each): each for each in (config, os.urandom(200_000))}
    held.update({f"app/blobs/{digest}": each for digest, each in blobs.items()})
    first, layer = ({"digest": digest, "size": len(each)} for digest, each in blobs.items())
    raw = json.dumps({"mediaType": IMAGE, "config": first, "layers": [layer]}, indent=3).encode() + b"\r\n"
    held[f"app/manifests/{digest_of(raw)}"] = raw
    return digest_of(raw)


def test_promote_keeps_the_digest_of_a_single_manifest_and_of_an_index_wherever_the_tag_is(registry, tmp_path):
    address, held = registry
    single = add_image(held)
    index = Registry(print).name(
        f"{address}/app:both", [f"{address}/app@{x}" for x in (single, add_image(held, "arm64"))]
    )
    assert list(Registry(print).images(f"{address}/app:both").values()) == ["linux/amd64", "linux/arm64"]
    with stand_ins.registry() as (other, elsewhere):
        for digest in (single, index):
            tags = f"{address}/app:stable", f"{address}/team/released:stable", f"{other}/far"
            result = promote(tmp_path, f"{address}/app@{digest}", *tags)
            assert result.status == 0, result
            written = held["app/manifests/stable"], held["team/released/manifests/stable"]
            assert {digest_of(each) for each in (*written, elsewhere["far/manifests/latest"])} == {digest}


def test_a_manifest_that_is_not_the_digests_is_not_promoted(registry, tmp_path):
    address, held = registry
    digest = add_image(held)
    held[f"app/manifests/{digest}"] += b" "
    promote(tmp_path, f"{address}/app@{digest}", f"{address}/app:stable").refused(3, "is not the manifest")
    assert "app/manifests/stable" not in held


def test_a_login_is_taken_in_each_form_that_docker_takes(registry, settings, monkeypatch):
    def encoded(user):
        return {"auth": base64.b64encode(f"{user}:open:sesame".encode()).decode()}

    def may_write(variable, file):
        monkeypatch.setenv("DOCKER_AUTH_CONFIG", json.dumps({"auths": variable}) if variable != "broken" else "{")
        settings.write_text(json.dumps({"auths": file}), "utf-8-sig")
        try:
            Registry(print).require_write_access(f"{rules.address}/app:v1")
        except Refused:
            return False
        return True

    with guarding(registry[0]) as rules:
        rules.needs_login, host = True, rules.address
        assert may_write({host: encoded("writer")}, {})
        assert may_write({}, {f"https://{host}/v2/": {"auth": "", "username": "writer", "password": "open"}})
        assert may_write({host: encoded("reader")}, {host: encoded("writer")})
        assert may_write("broken", {host: encoded("writer")})
        assert not may_write({host: encoded("reader")}, {})
        assert not may_write({"other.example": encoded("writer")}, {"another.example": encoded("writer")})


@pytest.mark.parametrize("tls", [False, True])
def test_a_registry_is_insecure_only_if_the_daemon_says_so(registry, tls, tmp_path, monkeypatch):
    # Tests may listen only on loopback, which is otherwise allowed plain HTTP.
    monkeypatch.setattr(api.references, "is_loopback", lambda host: False)
    digest, listed = add_image(registry[1]), {}
    with (
        guarding(registry[0], certificate(tmp_path) if tls else None) as rules,
        stand_ins.engine({"GET /info": {"RegistryConfig": listed}}) as engine,
    ):
        monkeypatch.setenv("DOCKER_HOST", engine)
        reference = f"{rules.address}/app@{digest}"
        listed.update(IndexConfigs={rules.address: {"Secure": True}}, InsecureRegistryCIDRs=["10.0.0.0/8", "fd00::/8"])
        with pytest.raises(RegistryFailed) as refusal:
            Registry(print).manifest(reference)
        assert ("certs.d" if tls else "insecure-registries") in refusal.value.next_step
        for allowed in (
            {"IndexConfigs": {rules.address: {"Secure": False}}},
            {"InsecureRegistryCIDRs": ["127.0.0.0/8"]},
        ):
            listed.clear()
            listed.update(allowed)
            assert Registry(print).name(f"{rules.address}/app:v1", [reference]) == digest


def test_an_authority_in_certs_d_serves_with_no_docker_command(registry, tmp_path, monkeypatch):
    """Go's programs on macOS take no file of authorities, so `docker buildx imagetools` could not be given one."""
    files, digest = certificate(tmp_path), add_image(registry[1])
    monkeypatch.setenv("PATH", str(tmp_path))
    with guarding(registry[0], files) as rules:
        arguments = tmp_path, f"{rules.address}/app@{digest}", f"{rules.address}/app:stable"
        promote(*arguments).refused(3, "not trusted")
        (folder := tmp_path / "certs.d" / rules.address).mkdir(parents=True)
        files[0].rename(folder / "ca.crt")
        assert promote(*arguments).status == 0
