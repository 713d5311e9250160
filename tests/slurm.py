"""A real Slurm with two nodes, all in one container that has no network."""

import contextlib
import shutil

from helpers import CHECKOUT, docker, inside, run, uv, wait_until, write_files

IMGTOOL = "env PYTHONPATH=/site/tool python3 -m imgtool"
_PACKAGES = "iproute2 munge procps slurm-client slurmctld slurmd"


@contextlib.contextmanager
def cluster(parent, derive, work, in_venv=None):
    """Yields a function that runs a script on the login node, where `work` is /site and `in_venv` is in /site/venv."""
    install = "apt-get $trust update && apt-get $trust install --yes --no-install-recommends"
    trust = "trust=$([ ! -s /run/secrets/ca ] || echo -o Acquire::https::CaInfo=/run/secrets/ca)"
    image = derive(parent, f"RUN --mount=type=secret,id=ca,mode=0444 {trust} && {install} {_PACKAGES}")
    version = inside(image, "python3 -V").stdout.split()[1].rpartition(".")[0]
    write_files(work, {"slurm.sh": (CHECKOUT / "tests/engine/slurm.sh").read_text()})
    options = ["pip", "install", f"--python-version={version}", "--reinstall-package=gpu-imgtool", "--target"]
    uv(*options, work / "tool", CHECKOUT)
    if in_venv:
        uv(*options, work / f"venv/lib/python{version}/site-packages", in_venv)
    flags = ["--detach", "--init", "--network=none", "--cap-add=NET_ADMIN", "--hostname=localhost"]
    flags += ["--add-host=n1:127.0.0.1", f"--volume={work}:/site", "--env=PYTHONDONTWRITEBYTECODE=1"]
    container = docker("run", *flags, image, "sh", "/site/slurm.sh")

    def on_it(script):
        return run("docker", "exec", container, "sh", "-ec", script)

    try:
        assert on_it("python3 -m venv --without-pip /site/venv").status == 0
        wait_until(lambda: on_it("sinfo --noheader --format=%t").stdout.strip() == "idle")
        yield on_it
    finally:
        docker("rm", "--force", container)
        shutil.rmtree(work, ignore_errors=True)
