"""Engines, registries and proxies that tests start and stop. All listen on loopback, or on a socket of their own."""

import contextlib
import json
import os
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import pytest

from helpers import DEV_HOME, docker, environment, free_port, run, wait_until

USER, PASSWORD = "tester", "open-sesame"
_HTPASSWD = "tester:$2b$04$ACSjeFwFP508oKkhHbxrxOGki67ZOduYUZg05mjMNm68R73N5Hu6u"
_PROGRAMS = DEV_HOME / ("newest" if os.environ.get("IMGTOOL_DEV_DOCKER") == "newest" else "") / "programs/usr"
_TYPES = (
    "oci.image.index.v1",
    "oci.image.manifest.v1",
    "docker.distribution.manifest.list.v2",
    "docker.distribution.manifest.v2",
)


@contextlib.contextmanager
def engine(data, containerd_store=True):
    """Yields its address."""
    path = f"{_PROGRAMS}/sbin:{_PROGRAMS}/bin:{os.environ['PATH']}"
    if os.geteuid() or not (dockerd := shutil.which("dockerd", path=path)):
        pytest.skip("a second engine needs root, and dockerd")
    # A socket's path must be short, and containerd is strict about a namespace's name.
    (state := Path(f"/run/imgtool-test-{uuid.uuid4().hex[:8]}")).mkdir(0o700)
    host = f"unix://{state}/docker.sock"
    (state / "daemon.json").write_text(json.dumps({"features": {"containerd-snapshotter": containerd_store}}))
    command = [dockerd, f"--host={host}", f"--config-file={state}/daemon.json", f"--data-root={data}/data"]
    command += [f"--exec-root={state}/exec", f"--pidfile={state}/pid", f"--containerd-namespace={state.name}"]
    command += ["--group=root", "--bridge=none", "--iptables=false", "--ip6tables=false", "--ip-forward=false"]
    with (state / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment({"PATH": path}), stdout=log, stderr=log)
    try:
        wait_until(lambda: process.poll() is not None or run("docker", f"--host={host}", "version").status == 0)
        assert process.poll() is None, (state / "log").read_text()[-2000:]
        yield host
    finally:
        process.terminate()
        process.wait(120)
        for point in sorted(line.split()[1] for line in Path("/proc/mounts").read_text().splitlines())[::-1]:
            if point.startswith((f"{state}/", f"{data}/")):
                run("umount", "--lazy", point)
        shutil.rmtree(state)
        shutil.rmtree(data / "data", ignore_errors=True)


def answers(address):
    try:
        urllib.request.urlopen(f"http://{address}/v2/", timeout=5)
    except urllib.error.HTTPError as error:
        return error.code == 401
    except OSError:
        return False
    return True


@contextlib.contextmanager
def registry(locked=False):
    """Yields its address and its container."""
    address = f"127.0.0.1:{free_port()}"
    config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": "/srv"}}, "http": {"addr": address}}
    if locked:
        config["auth"] = {"htpasswd": {"realm": "test", "path": "/users"}}
    script = 'echo "$1" >/config.yml; echo "$2" >/users; exec docker-registry serve /config.yml'
    image = os.environ["REGISTRY_IMAGE"]
    container = docker("run", "-d", "--network=host", image, "sh", "-c", script, "-", json.dumps(config), _HTPASSWD)
    try:
        wait_until(lambda: answers(address))
        yield address, container
    finally:
        docker("rm", "--force", container)


def manifest(reference):
    """Its digest and content, straight from the registry. None if there is none."""
    name, _, version = reference.rpartition("@" if "@" in reference else ":")
    address, _, repository = name.partition("/")
    accept = {"Accept": ",".join(f"application/vnd.{each}+json" for each in _TYPES)}
    try:
        url = f"http://{address}/v2/{repository}/manifests/{version}"
        with urllib.request.urlopen(urllib.request.Request(url, headers=accept)) as response:
            return response.headers["Docker-Content-Digest"], json.load(response)
    except urllib.error.HTTPError as error:
        if error.code != 404:
            raise
    return None


def tags(repository):
    address, _, name = repository.partition("/")
    with urllib.request.urlopen(f"http://{address}/v2/{name}/tags/list") as response:
        return json.load(response)["tags"]


def images(reference):
    """The manifest of each platform of an index."""
    repository = reference.rpartition("@" if "@" in reference else ":")[0]
    listed = manifest(reference)[1]["manifests"]
    return {x["platform"]["architecture"]: manifest(f"{repository}@{x['digest']}")[1] for x in listed}


@contextlib.contextmanager
def serving_in_thread(server):
    server.daemon_threads = True
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def relay(address, interfere):
    """Passes TCP on. `interfere` sees what clients send, and what it returns is their answer in place of any other."""

    def back(upstream, client):
        with contextlib.suppress(OSError):
            while data := upstream.recv(2**16):
                client.sendall(data)
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            host, port = address.split(":")
            with contextlib.suppress(OSError), socket.create_connection((host, port)) as upstream:
                threading.Thread(target=back, args=(upstream, self.request), daemon=True).start()
                while data := self.request.recv(2**16):
                    if answer := interfere(data):
                        self.request.sendall(answer)
                    else:
                        upstream.sendall(data)

    with serving_in_thread(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)) as server:
        yield f"127.0.0.1:{server.server_address[1]}"


@contextlib.contextmanager
def buildkit_of(engine_env):
    """An engine's BuildKit on a socket, as buildx's remote driver takes a buildkitd. None is packaged on its own."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            ends = {"stdin": self.request, "stdout": self.request, "stderr": subprocess.DEVNULL}
            subprocess.run(["docker", "buildx", "dial-stdio", "--builder=default"], env=environment(engine_env), **ends)

    with (
        tempfile.TemporaryDirectory(dir="/run") as folder,
        serving_in_thread(socketserver.ThreadingUnixStreamServer(f"{folder}/buildkit.sock", Handler)),
    ):
        yield f"unix://{folder}/buildkit.sock"
