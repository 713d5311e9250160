"""A login node: Podman in place of Docker, with storage of its own, and then no engine at all."""

import json
import os
import resource
import shutil
import tempfile
import uuid

import pytest

import servers
from helpers import ALLOCATES_100_GIB, build_log, imgtool, run, tiny_wheel, uv_project, write_files

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not shutil.which("podman") or os.geteuid(), reason="needs Podman, and root for its storage"),
]

CONFIG = """
arch = "9.0"
tag = "{tag}"
secrets.word.env = "WORD"
steps.final = ["wc -c </run/secrets/word >/length"]
commands.own.run = "python -c 'import tiny'"
"""
NO_ENGINE = {"DOCKER_HOST": "unix:///absent", "IMGTOOL_ENGINE": "docker"}


@pytest.fixture(scope="module")
def podman(ready_base, tmp_path_factory):
    """The environment in which imgtool finds Podman and no Docker."""
    folder, state = tmp_path_factory.mktemp("podman"), tempfile.mkdtemp(prefix="imgtool-test-", dir="/run")
    # As root, Podman would raise these, which a machine that is itself a container may not allow.
    most = {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[1] for name in ("nofile", "nproc")}
    settings = f"containers.default_ulimits = {json.dumps([f'{name}={x}:{x}' for name, x in most.items()])}\n"
    files = {
        "storage.conf": f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/data"\nrunroot = "{state}/run"',
        "containers.conf": f'{settings}[engine]\ncgroup_manager = "cgroupfs"\ntmp_dir = "{state}/tmp"',
        ".config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
        "bin/docker": '#!/bin/sh\nexec podman "$@"',
    }
    (write_files(folder, files) / "bin/docker").chmod(0o755)
    env = {"CONTAINERS_STORAGE_CONF": folder / "storage.conf", "CONTAINERS_CONF": folder / "containers.conf"}
    env |= {"PATH": f"{folder}/bin:{os.environ['PATH']}", "DOCKER_HOST": None, "IMGTOOL_CACHE_DIR": folder / "cache"}
    yield env | {"HOME": folder, "IMGTOOL_BASE": ready_base, "WORD": "made-up-word"}
    run("podman", "rmi", "--all", "--force", env=env)
    run("umount", folder / "data/overlay")
    shutil.rmtree(state)


@pytest.fixture(scope="module")
def built(podman, registry, tmp_path_factory):
    folder, tag = tmp_path_factory.mktemp("project"), f"{registry}/podman:{uuid.uuid4().hex[:8]}"
    tiny_wheel(folder / "wheels", "tiny")
    uv_project(
        folder, "tiny", extra='[tool.uv]\nno-index = true\nfind-links = ["wheels"]', config=CONFIG.format(tag=tag)
    )
    return folder, tag, imgtool("build", "-C", folder, "--push", "--json", env=podman, check=True)


def test_it_builds_verifies_and_pushes(built, podman):
    _, tag, result = built
    assert result.finding("commands.own")["status"] == "pass"
    assert result.finding("check.push")["evidence"]["digest"] == servers.manifest(tag)[0]
    assert "made-up-word" not in build_log(result)
    assert run("docker", "image", "inspect", tag).status != 0
    assert imgtool("verify", tag, "--json", env=podman, check=True).finding("commands.own")["status"] == "pass"
    assert "Version 5" in imgtool("doctor", "--json", env=podman).finding("check.podman")["message"]


def test_it_runs_the_working_tree_on_a_simulated_gpu_too(built, podman):
    folder = write_files(built[0], {"new.py": ALLOCATES_100_GIB})
    assert imgtool("run", "-C", folder, "--", "sh", "-c", "cat /length; ls new.py", env=podman).stdout == "12\nnew.py\n"
    assert imgtool("run", "-C", folder, "--simulate=h100", "--", "python", "new.py", env=podman).status == 7


def test_a_failed_step_is_named_with_its_last_words(built, podman, tmp_path):
    folder = shutil.copytree(built[0], tmp_path / "project")
    write_files(folder, {"imgtool.toml": 'arch = "9.0"\nsteps.final = ["python -c \'import absent\'"]'})
    failure = imgtool("build", "-C", folder, "--json", env=podman).finding("check.build", status="fail")
    assert ("steps.final" in failure["message"], "No module named" in failure["evidence"]["log"]) == (True, True)
    imgtool("build", "-C", folder, "--cache-to=./cache", env=podman).refused(2, "Podman")


@pytest.mark.skipif(not shutil.which("mksquashfs"), reason="needs squashfs-tools")
def test_an_export_with_no_engine_has_the_files_of_one_with_an_engine(built, podman, tmp_path):
    _, tag, result = built

    def exported(name, env):
        finding = imgtool("export", tag, "-o", tmp_path / name, "--json", env=env, check=True).finding("check.export")
        assert env is podman or result.finding("check.push")["evidence"]["digest"] in finding["evidence"]["digests"]
        lines = map(str.split, run("unsquashfs", "-lln", tmp_path / name, check=True).stdout.splitlines())
        # The mode, the owner and the name, and the size of all but a folder.
        return {(*x[:2], x[2] * (x[0][0] != "d"), *x[5:]) for x in lines if "source.json" not in x[5]}

    direct = exported("registry.sqsh", NO_ENGINE)
    assert direct == exported("podman.sqsh", podman)
    assert any(entry[-1].endswith("/site-packages/tiny.py") for entry in direct)
    imgtool("export", f"{tag}-absent", "-o", tmp_path / "a.sqsh", env=NO_ENGINE).refused(3, "has no")
    imgtool("export", tag, "--platform=arm64", "-o", tmp_path / "a.sqsh", env=NO_ENGINE).refused(2, "linux/arm64")


def test_prune_takes_the_cache_and_keeps_the_last_image(built, podman):
    def images(*flags):
        return run("podman", "images", "--quiet", *flags, env=podman, check=True).stdout.split()

    assert len(images("--filter=dangling=true")) > 1
    imgtool("prune", env=podman, check=True)
    assert images("--filter=dangling=true") == []
    run("podman", "untag", built[1], env=podman, check=True)
    imgtool("prune", env=podman, check=True)
    assert imgtool("run", "-C", built[0], "--", "true", env=podman).status == 0
