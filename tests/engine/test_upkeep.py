"""`doctor`, `prune`, a full disk and a mirror that fails. Each has an engine of its own to ruin."""

import http.server
import json
import os
import threading

import pytest

import servers
from helpers import docker, imgtool, run, steps_that_ran, tiny_wheel, uv_project, write_files

pytestmark = pytest.mark.engine

CONFIG = 'arch = "9.0"\nptxas = "bundled"'


@pytest.mark.essential
def test_doctor_passes_here_and_says_what_a_machine_lacks(tmp_path):
    assert imgtool("doctor", "--json", check=True).finding("check.buildx")["status"] == "pass"
    lacking = imgtool("doctor", "--json", env={"DOCKER_HOST": f"unix://{tmp_path}/none", "PATH": tmp_path})
    assert (lacking.status, lacking.failures()) == (3, {("check.engine", None), ("check.buildx", None)})


@pytest.mark.slow
@pytest.mark.essential
def test_prune_takes_what_imgtool_made_and_nothing_else(second_engine, ready_base, tmp_path):
    env = {**second_engine, "IMGTOOL_BASE": ready_base, "IMGTOOL_CACHE_DIR": tmp_path / "cache"}
    folder = uv_project(tmp_path / "project", "six", config=CONFIG)

    def build(tag, note):
        result = imgtool(
            "build", "-C", write_files(folder, {"note": note}), "--no-verify", "-t", tag, "--json", env=env
        )
        return result.finding("check.build", status="pass")["evidence"]["image"]

    def by_hand(lines):
        write_files(tmp_path, {"own/Dockerfile": lines})
        flags = ["--network=none", "--provenance=false", "--metadata-file", tmp_path / "made.json"]
        docker("buildx", "build", *flags, tmp_path / "own", env=env)
        return json.loads((tmp_path / "made.json").read_text())["containerimage.digest"]

    def held(*ids):
        return [run("docker", "inspect", id, env=env).status == 0 for id in ids]

    replaced, current, wanted = build("app", "1"), build("app", "2"), build("kept:1", "3")
    docker("tag", "kept:1", "mine:1", env=env)
    theirs = by_hand("FROM kept:1\nRUN touch /derived"), by_hand(f"FROM {ready_base}\nRUN touch /unrelated")
    imgtool("prune", "--all", "--dry-run", env=env, check=True)
    assert all(held(current, wanted, *theirs))
    imgtool("prune", "--keep-cache", env=env, check=True)
    assert held(replaced, current, wanted, *theirs) == [False, True, True, True, True]
    assert "COPY tools/" in docker("buildx", "du", "--verbose", env=env)
    assert "wheels-" in docker("images", "localhost/imgtool-layers", env=env)

    imgtool("prune", "--all", env=env, check=True)
    assert held(current, wanted, *theirs) == [False, True, True, True]
    cache = docker("buildx", "du", "--verbose", env=env)
    assert ("COPY tools/" in cache, "touch /unrelated" in cache, "touch /derived" in cache) == (False, True, True)
    assert docker("images", "--quiet", "localhost/imgtool-layers", env=env) == ""


@pytest.mark.slow
def test_a_mirror_that_breaks_off_gives_a_clear_error_and_a_rerun_resumes(ready_base, new_tag, tmp_path):
    noise = {"noise.txt": os.urandom(1_500_000).hex()}
    wheels = {
        "/" + x.name: x.read_bytes() for x in (tiny_wheel(tmp_path, "big", files=noise), tiny_wheel(tmp_path, "small"))
    }
    state, asked = {"broken": False}, []

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(wheels[self.path])))
            self.end_headers()

        def do_GET(self):
            asked.append(self.path)
            self.do_HEAD()
            self.wfile.write(wheels[self.path][: 1_000_000 if state["broken"] else None])

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        big, small = (f"{path[1:].partition('-')[0]} @ http://127.0.0.1:{server.server_port}{path}" for path in wheels)
        command = ["build", "-C", tmp_path / "project", "--base", ready_base, "--no-verify", "-t", new_tag(), "--json"]
        uv_project(tmp_path / "project", small, config=CONFIG)
        imgtool(*command, check=True)
        uv_project(tmp_path / "project", big, small, config=CONFIG)
        state["broken"] = True
        assert "A download broke off" in imgtool(*command).finding("check.build", status="fail")["remedy"]
        state["broken"], asked[:] = False, []
        imgtool(*command, check=True)
        server.shutdown()
    assert set(asked) == {next(iter(wheels))}


@pytest.mark.slow
def test_a_full_disk_gives_a_clear_error_and_a_rerun_resumes(ready_base, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if run("mount", "-t", "tmpfs", "-o", "size=1500m", "none", disk).status:
        pytest.skip("a small disk needs root")
    folder = uv_project(tmp_path / "project", "six", config=f'{CONFIG}\nsetup = ["fill.sh"]')
    write_files(folder, {"fill.sh": "head -c 1G /dev/zero >/big"})
    try:
        with servers.engine(disk) as host:
            command, env = ["build", "-C", folder, "--base", ready_base, "--no-verify", "--json"], {"DOCKER_HOST": host}
            imgtool(*command, env=env).refused(3, "is free", "imgtool prune")
            full = imgtool(*command, "--min-free-gb=0", env=env)
            assert "Free some disk" in full.finding("check.build", status="fail")["remedy"]
            run("mount", "-o", "remount,size=5g", disk, check=True)
            assert not [x for x in steps_that_ran(imgtool(*command, env=env, check=True)) if "install_wheels" in x]
    finally:
        run("umount", "--lazy", disk)


@pytest.mark.slow
def test_the_classic_image_store_builds_and_pushes_and_says_what_it_lacks(ready_base, registry, tmp_path):
    folder, tag = uv_project(tmp_path / "project", "six", config=CONFIG), f"{registry}/classic:v1"
    with servers.engine(tmp_path, containerd_store=False) as host:
        command, env = ["build", "-C", folder, "--base", ready_base, "--push", "-t", tag], {"DOCKER_HOST": host}
        assert imgtool("doctor", "--json", env=env).finding("check.image-store")["status"] == "warn"
        imgtool(*command, "--cache-to", tmp_path / "cache", env=env).refused(3, "classic image store")
        result = imgtool(*command, "--json", env=env, check=True)
        digests = json.loads(docker("inspect", "--format={{json .RepoDigests}}", tag, env=env))
    assert digests == [result.finding("check.push")["evidence"]["reference"]]
    assert digests[0].endswith(servers.manifest(tag)[0])
