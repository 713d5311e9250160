"""Times imgtool against a fair hand-written Dockerfile, on the megatron stack's wheels.

    tools/dev python benchmarks/build.py [imgtool] [imgtool-gzip] [baseline] [baseline-zstd]

It starts Docker and a registry of its own, so it needs root, about 35 GB, and 40 minutes for the
first three sides, which are the default. The base already has g++ and Python, which both sides would install
alike. Nothing is compiled or verified in a timed build.
"""

import contextlib
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import tomlkit
import tomllib

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import servers
from helpers import ALL, CHECKOUT, IMGTOOL, build_log, docker, lock, run, steps_that_ran, write_files

BASELINE = """\
FROM {base}
ENV UV_PROJECT_ENVIRONMENT=/opt/venv UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy PATH=/opt/venv/bin:$PATH
RUN {step}
WORKDIR /opt/project
COPY pyproject.toml uv.lock ./
RUN --mount=type=cache,target=/root/.cache/uv --mount=type=secret,id=ca \\
    [ ! -s /run/secrets/ca ] || export SSL_CERT_FILE=/run/secrets/ca; uv sync --frozen --no-install-project
COPY . .
RUN --mount=type=cache,target=/root/.cache/uv --mount=type=secret,id=ca \\
    [ ! -s /run/secrets/ca ] || export SSL_CERT_FILE=/run/secrets/ca; uv sync --frozen
"""
ZSTD = ",compression=zstd,compression-level=1,oci-mediatypes=true"
SYSTEM_STEP = "mkdir /opt/site && g++ --version >/opt/site/compiler"
SMALL = ("six==1.16.0", "six==1.17.0")
NETWORK, CA = os.environ.get("IMGTOOL_NETWORK"), os.environ.get("SSL_CERT_FILE")
REACH = [f"--network={NETWORK}"] if NETWORK else []
if CA:
    REACH.append(f"--secret=id=ca,src={CA}")


def write_project(folder, small):
    """The stack as a team's package, with what Transformer Engine's extension needs in place of the extension."""
    stack = CHECKOUT / "docker/stacks/megatron"
    document = tomllib.loads((stack / "pyproject.toml").read_text())
    (extension,) = document["tool"]["uv"].pop("dependency-metadata")
    wheels = [each for each in document["project"]["dependencies"] if not each.startswith(extension["name"])]
    document["project"].update(name="trainer", dependencies=[*wheels, *extension["requires-dist"], small])
    pins = re.findall(r"^[\w.-]+==\S+", (stack / "requirements.txt").read_text(), re.MULTILINE)
    document["tool"]["uv"]["constraint-dependencies"] = [each for each in pins if not each.startswith("six==")]
    document["build-system"] = {"requires": ["hatchling"], "build-backend": "hatchling.build"}
    del document["dependency-groups"]
    lock(write_files(folder, {"pyproject.toml": tomlkit.dumps(document), "src/trainer/__init__.py": ""}))


def show(side, measure, figure):
    print(f"{side:14} {measure:44} {figure}", flush=True)


def timed(side, measure, work, repeats=1):
    os.sync()
    times = []
    for _ in range(repeats):
        started = time.monotonic()
        result = work()
        times.append(time.monotonic() - started)
    show(side, measure, f"{statistics.median(times):.2f} s")
    return result


@contextlib.contextmanager
def peak_disk(side, folder):
    before, done, used = shutil.disk_usage(folder).used, threading.Event(), []

    def sample():
        while not done.wait(0.5):
            used.append(shutil.disk_usage(folder).used)

    threading.Thread(target=sample, daemon=True).start()
    yield
    done.set()
    show(side, "peak disk in the cold build", f"{(max(used) - before) / 1e9:.1f} GB")


def blobs(tag):
    docker("push", tag)
    found = servers.manifest(tag)[1]
    image = servers.images(tag)["amd64"] if "manifests" in found else found
    return {layer["digest"]: layer["size"] for layer in image["layers"]}


def wipe(base):
    docker("system", "prune", "--all", "--force")
    docker("buildx", "prune", "--all", "--force")
    docker("pull", base)


def compare(side, build, folder, base, tag):
    """What every side is measured on. Returns the cold build's result."""
    write_project(folder, SMALL[0])
    wipe(base)
    with peak_disk(side, folder):
        cold = timed(side, "cold build", build)
    first = timed(side, "its push", lambda: blobs(tag))
    size = int(docker("run", "--rm", "--network=none", tag, "du", "-sxB1", "/").split()[0])
    show(side, "the image", f"{size / 1e9:.1f} GB, {sum(first.values()) / 1e9:.2f} GB in {len(first)} layers")
    if side == "imgtool-gzip":
        return cold
    write_project(folder, SMALL[1])
    timed(side, "one small package changed", build)
    pushed = sum(size for digest, size in blobs(tag).items() if digest not in first)
    show(side, "pushed after that", f"{pushed / 1e6:.1f} MB")
    write_files(folder, {"src/trainer/__init__.py": "EDITED = True\n"})
    timed(side, "the source edited", build)
    timed(side, "nothing changed", build, repeats=5)
    return cold


def baseline(side, folder, base, tag):
    write_files(folder, {"Dockerfile": BASELINE.format(base=base, step=SYSTEM_STEP)})
    output = "type=docker" + ZSTD * side.endswith("zstd")
    compare(side, lambda: docker("buildx", "build", *REACH, "--output", output, "-t", tag, folder), folder, base, tag)


def ours(side, folder, base, tag):
    write_files(folder, {"imgtool.toml": f"steps.system = [{json.dumps(SYSTEM_STEP)}]\nrdma = false"})
    project = ["-C", folder, "--base", base]
    flags = ["-t", tag, "--no-verify", f"--compression={'gzip' if side.endswith('gzip') else 'zstd'}"]

    def build(arch=ALL):
        return imgtool("build", *project, "--arch", arch, *flags)

    log = build_log(compare(side, build, folder, base, tag))
    for phase in ("exporting layers", "unpacking to"):
        show(side, f"of the cold build, {phase}", re.findall(rf"{phase}.*? ([\d.]+)s done", log)[-1] + " s")
    if side == "imgtool-gzip":
        return
    timed(side, "check", lambda: imgtool("check", *project, "--arch", ALL), repeats=5)
    timed(side, "inspect, the first time", lambda: imgtool("inspect", tag))
    timed(side, "inspect", lambda: imgtool("inspect", tag), repeats=5)
    other = timed(side, "other targets", lambda: build("9.0"))
    show(side, "wheel layers rebuilt for them", sum("install_wheels" in step for step in steps_that_ran(other)))


def imgtool(*arguments):
    """Runs a process of its own, since starting Python is part of what a user waits for."""
    return run(*IMGTOOL, *arguments, check=True)


def main():
    sides = sys.argv[1:] or ["imgtool", "imgtool-gzip", "baseline"]
    scratch = Path(tempfile.mkdtemp(prefix="imgtool-benchmark-", dir=Path.home() / ".cache"))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch)
        os.environ["IMGTOOL_CACHE_DIR"] = str(scratch / "cache")
        # An installed imgtool has its bytecode.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(scratch / "bytecode"))
        imgtool("render", "--stack=triton", "--arch=9.0", "-o", scratch / "base")
        with (scratch / "base/Dockerfile").open("a") as file:
            file.write("FROM system AS registry\nRUN apt-get update && apt-get install --yes docker-registry\n")
        build = ["buildx", "build", *REACH, "--provenance=false", f"--output=type=docker{ZSTD}", scratch / "base"]
        os.environ["REGISTRY_IMAGE"] = "imgtool-benchmark-registry"
        docker(*build, "--target=registry", "--tag", os.environ["REGISTRY_IMAGE"])
        stack.callback(docker, "rmi", os.environ["REGISTRY_IMAGE"])
        outer = {"DOCKER_HOST": os.environ.get("DOCKER_HOST")}
        own = stack.enter_context(servers.engine(scratch))
        for side in sides:
            # A registry for each side, so that the disk needs room for only one side's pushes.
            with servers.registry() as (address, _), contextlib.ExitStack() as inner:
                base = f"{address}/base:1"
                docker(*build, "--target=python", "--tag", base)
                docker("push", base)
                docker("rmi", base)
                inner.callback(use, outer["DOCKER_HOST"])
                use(own)
                (ours if side.startswith("imgtool") else baseline)(side, scratch / side, base, f"{address}/{side}:1")
    timed("imgtool", "--help", lambda: imgtool("--help"), repeats=5)


def use(host):
    os.environ.pop("DOCKER_HOST", None)
    os.environ.update({"DOCKER_HOST": host} if host else {})


if __name__ == "__main__":
    main()
