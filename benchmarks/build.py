"""Times imgtool against a fair hand-written Dockerfile, on the megatron stack's wheels, and prints the ratios.

    tools/dev python benchmarks/build.py [SIDE...]

The sides are floor, baseline-zstd, imgtool, baseline, imgtool-gzip and scale, and the default is all of them. It starts
Docker and a registry of its own, so it needs root, 35 GB and 40 minutes. The base already has g++ and Python, which
both sides would install alike.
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
from helpers import ALL, CHECKOUT, IMGTOOL, docker, lock, run, tiny_wheel, uv_project, write_files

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

FIGURES = {}
OURS, PEER = "imgtool", "baseline-zstd"
RATIOS = [
    ("cold build, times faster", "1.5", (PEER, "cold build"), (OURS, "cold build")),
    ("cold build, times the floor", "none", (OURS, "cold build"), ("floor", "cold build")),
    ("peak disk, times the image", "at most 1.5", (OURS, "peak disk"), (OURS, "image")),
    (
        "cold build and push with gzip, times faster",
        "3",
        *((x, "cold build and push") for x in ("baseline", "imgtool-gzip")),
    ),
    ("a fresh runner, times a pull", "at most 1.3", (OURS, "a fresh runner with the cache"), (OURS, "docker pull")),
    *(
        (f"{measure}, with verification, times faster", target, (PEER, measure), (OURS, f"{measure}, verified"))
        for measure, target in (("the source edited", "3"), ("one small package changed", "10"))
    ),
    ("nothing changed, times slower", "at most 1.5", (OURS, "nothing changed"), (PEER, "nothing changed")),
]


def write_project(folder, small, with_extension=False):
    """The stack as a team's package. Without Transformer Engine's extension, it has what that needs in its place."""
    stack = CHECKOUT / "docker/stacks/megatron"
    document = tomllib.loads((stack / "pyproject.toml").read_text())
    needs = document["project"]["dependencies"]
    if not with_extension:
        (extension,) = document["tool"]["uv"].pop("dependency-metadata")
        needs = [*(each for each in needs if not each.startswith(extension["name"])), *extension["requires-dist"]]
        del document["dependency-groups"]
    document["project"].update(name="trainer", dependencies=[*needs, small])
    pins = re.findall(r"^[\w.-]+==\S+", (stack / "requirements.txt").read_text(), re.MULTILINE)
    document["tool"]["uv"]["constraint-dependencies"] = [each for each in pins if not each.startswith("six==")]
    document["build-system"] = {"requires": ["hatchling"], "build-backend": "hatchling.build"}
    lock(write_files(folder, {"pyproject.toml": tomlkit.dumps(document)}))


def edit(folder, imports=""):
    write_files(folder, {"src/trainer/__init__.py": f"{imports}EDITED = {time.time()}\n"})


def show(side, measure, figure):
    print(f"{side:14} {measure:44} {figure}", flush=True)


def busy_seconds():
    user, nice, system, _, _, *others = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + sum(others)) / os.sysconf("SC_CLK_TCK")


def timed(side, measure, work, repeats=1, before=lambda: None):
    times, cpu = [], []
    for _ in range(repeats):
        before()
        os.sync()
        started, busy = time.monotonic(), busy_seconds()
        result = work()
        times.append(time.monotonic() - started)
        cpu.append(busy_seconds() - busy)
    FIGURES[side, measure] = statistics.median(times)
    show(side, measure, f"{statistics.median(times):.2f} s, with {statistics.median(cpu):.1f} s of CPU")
    return result


@contextlib.contextmanager
def peaks(side, folder):
    def memory():
        return 1024 * sum(map(int, re.findall(r"(?:AnonPages|Shmem): +(\d+)", Path("/proc/meminfo").read_text())))

    done, samples = threading.Event(), [(shutil.disk_usage(folder).used, memory())]

    def sample():
        while not done.wait(0.25):
            samples.append((shutil.disk_usage(folder).used, memory()))

    threading.Thread(target=sample, daemon=True).start()
    yield
    done.set()
    for measure, used in zip(("peak disk", "peak memory"), zip(*samples, strict=True), strict=True):
        FIGURES[side, measure] = max(used) - used[0]
        show(side, f"{measure} in the cold build", f"{FIGURES[side, measure] / 1e9:.1f} GB")


def blobs(tag):
    docker("push", tag)
    found = servers.manifest(tag)[1]
    image = servers.images(tag)["amd64"] if "manifests" in found else found
    return {layer["digest"]: layer["size"] for layer in image["layers"]}


def wipe(base):
    docker("system", "prune", "--all", "--force")
    docker("buildx", "prune", "--all", "--force")
    docker("pull", base)


def cold(side, build, folder, base, tag):
    """Returns the size of each layer that was pushed."""
    edit(folder)
    write_project(folder, SMALL[0])
    wipe(base)
    with peaks(side, folder):
        timed(side, "cold build", build)
    pushed = timed(side, "its push", lambda: blobs(tag))
    FIGURES[side, "cold build and push"] = FIGURES[side, "cold build"] + FIGURES[side, "its push"]
    size = FIGURES[side, "image"] = int(docker("run", "--rm", "--network=none", tag, "du", "-sxB1", "/").split()[0])
    show(side, "the image", f"{size / 1e9:.1f} GB, {sum(pushed.values()) / 1e9:.2f} GB in {len(pushed)} layers")
    return pushed


def changes(side, build, folder, tag, first):
    write_project(folder, SMALL[1])
    timed(side, "one small package changed", build)
    pushed = sum(size for digest, size in blobs(tag).items() if digest not in first)
    show(side, "pushed after that", f"{pushed / 1e6:.1f} MB")
    timed(side, "the source edited", build, repeats=3, before=lambda: edit(folder))
    timed(side, "nothing changed", build, repeats=5)


def floor(side, folder, base, tag):
    """This makes no image."""
    edit(folder)
    write_project(folder, SMALL[0])
    wipe(base)
    flags = [f"--network={NETWORK}"] * bool(NETWORK) + [f"--volume={CA}:/ca", "--env=SSL_CERT_FILE=/ca"] * bool(CA)
    flags += [f"--volume={folder}:/project", "--workdir=/project", "--env=UV_PROJECT_ENVIRONMENT=/opt/venv"]
    timed(side, "cold build", lambda: docker("run", *flags, base, "uv", "sync", "--frozen", "--compile-bytecode"))


def baseline(side, folder, base, tag):
    def build():
        docker("buildx", "build", *REACH, "--output", "type=docker" + ZSTD * side.endswith("zstd"), "-t", tag, folder)

    write_files(folder, {"Dockerfile": BASELINE.format(base=base, step=SYSTEM_STEP)})
    first = cold(side, build, folder, base, tag)
    if side.endswith("zstd"):
        changes(side, build, folder, tag, first)


def ours(side, folder, base, tag):
    write_files(folder, {"imgtool.toml": f"steps.system = [{json.dumps(SYSTEM_STEP)}]\nrdma = false"})
    project = ["-C", folder, "--base", base, "--arch", ALL]

    def verified(*flags):
        return imgtool("build", *project, "-t", tag, f"--compression={'gzip' if 'gzip' in side else 'zstd'}", *flags)

    def build(*flags):
        return verified("--no-verify", *flags)

    first = cold(side, build, folder, base, tag)
    if side.endswith("gzip"):
        return
    changes(side, build, folder, tag, first)
    timed(side, "check", lambda: imgtool("check", *project), repeats=5)
    timed(side, "inspect, the first time", lambda: imgtool("inspect", tag))
    timed(side, "inspect", lambda: imgtool("inspect", tag), repeats=5)
    timed(side, "other targets", lambda: build("--arch=9.0"))

    cache = tag.rpartition(":")[0]
    build("--cache-to", cache)
    docker("push", tag)
    timed(side, "docker pull", lambda: docker("pull", tag), 3, before=lambda: wipe(base))
    timed(side, "a fresh runner with the cache", lambda: build("--cache-from", cache), 3, before=lambda: wipe(base))

    write_project(folder, SMALL[0], with_extension=True)
    timed(side, "with TE's extension added, verified", verified)
    timed(side, "the source edited, verified", verified, repeats=3, before=lambda: edit(folder))
    write_project(folder, SMALL[1], with_extension=True)
    timed(side, "one small package changed, verified", verified)
    timed(side, "a source that imports torch edited, verified", verified, before=lambda: edit(folder, "import torch\n"))


def scale(side, folder, base, tag):
    def build(packages, megabytes):
        project, sources = folder / f"{packages}-{megabytes}", "[tool.uv]\nno-index = true\nfind-links = ['wheels']"
        names = [f"made-up-{packages}-{megabytes}-{number}" for number in range(packages)]
        for name in names:
            modules = {f"{name.replace('-', '_')}/m{each}.py": f"A = {each}\n" * 200 for each in range(20)}
            tiny_wheel(project / "wheels", name, files=modules)
        for number in range(megabytes // 10):
            (project / f"{number}.bin").write_bytes(os.urandom(10**7))
        uv_project(project, *names, extra=sources)
        command = ["build", "-C", project, "--base", base, "--arch", ALL, "-t", tag, "--no-verify"]
        timed(side, f"{packages} packages, {megabytes} MB of files", lambda: imgtool(*command))

    wipe(base)
    # The first build also prepares the base.
    for packages, megabytes in ((1, 0), (100, 0), (1000, 0), (1, 100), (1, 1000)):
        build(packages, megabytes)


def show_ratios():
    print()
    for title, target, above, below in RATIOS:
        if above in FIGURES and below in FIGURES:
            print(f"{title:66} {FIGURES[above] / FIGURES[below]:5.2f}   target: {target}")


def imgtool(*arguments):
    """Runs a process of its own, since starting Python is part of what a user waits for."""
    return run(*IMGTOOL, *arguments, check=True)


def main():
    known = {"floor": floor, PEER: baseline, OURS: ours, "baseline": baseline, "imgtool-gzip": ours, "scale": scale}
    sides = {name: known[name] for name in sys.argv[1:] or known}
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
        for side, measure in sides.items():
            # A registry for each side, so that the disk needs room for only one side's pushes.
            with servers.registry() as (address, _), contextlib.ExitStack() as inner:
                base = f"{address}/base:1"
                docker(*build, "--target=python", "--tag", base)
                docker("push", base)
                docker("rmi", base)
                inner.callback(use, outer["DOCKER_HOST"])
                use(own)
                try:
                    measure(side, scratch / side, base, f"{address}/{side}:1")
                except AssertionError as error:
                    # Docker 26 now and then loses a snapshot of the baseline's, and the other sides still count.
                    show(side, "failed", str(error).strip().splitlines()[-1])
    timed("imgtool", "--help", lambda: imgtool("--help"), repeats=5)
    show_ratios()


def use(host):
    os.environ.pop("DOCKER_HOST", None)
    os.environ.update({"DOCKER_HOST": host} if host else {})


if __name__ == "__main__":
    main()
