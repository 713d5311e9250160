"""The launchers' command lines. Stand-ins record them and run the command here; real Slurm is in the engine tests."""

import json
import os
import sys

import pytest
import yaml

from helpers import IMGTOOL, imgtool, run, wait_until, write_files
from imgtool.launchers import clusters

DIGEST = "sha256:" + "ab" * 32
IMAGE = f"registry.example.com/team/train@{DIGEST}"
STAND_IN = f"""#!{sys.executable}
import json, os, sys
start = sys.argv.index("/bin/sh")
json.dump([sys.argv[1:start], os.environ.get("APPTAINERENV_CUDA_VISIBLE_DEVICES")], open(sys.argv[0] + ".json", "w"))
print("the cluster's prologue", flush=True)
if os.environ.get("REFUSE"):
    sys.exit("srun: error: invalid partition specified: " + os.environ["REFUSE"])
os.execv("/bin/sh", sys.argv[start:])
"""


@pytest.fixture
def launch(tmp_path):
    config = """commands.text = { run = ["/usr/bin/test", "a 'b' $(c) $$", "=", "a 'b' $(c) $$"] }"""
    write_files(tmp_path, {"srun": STAND_IN, "apptainer": STAND_IN, "imgtool.toml": config})
    for name in ("srun", "apptainer"):
        (tmp_path / name).chmod(0o755)

    def start(launcher, *flags, **env):
        arguments = [f"--launcher={launcher}", "--arch=b300", "--probe=commands", "--json", *flags]
        return imgtool("verify", *arguments, cwd=tmp_path, env={"PATH": f"{tmp_path}:{sys.prefix}/bin", **env})

    return start


@pytest.mark.parametrize(
    ("name", "pyxis", "apptainer"),
    [
        ("train", "train:latest", "train:latest"),
        ("docker.io/team/train:v1", "team/train:v1", "docker.io/team/train:v1"),
        ("localhost:5000/train", "localhost:5000#train:latest", "localhost:5000/train:latest"),
        ("docker://r.example.com#a/b:v1", "r.example.com#a/b:v1", "r.example.com/a/b:v1"),
        (f"r.example.com/a:v1@{DIGEST}", f"r.example.com#a:{DIGEST}", f"r.example.com/a@{DIGEST}"),
    ],
)
def test_each_launcher_gets_the_name_in_its_own_form(name, pyxis, apptainer):
    assert clusters.for_pyxis(clusters.checked_name(name)) == pyxis
    assert clusters.for_apptainer(clusters.checked_name(name)) == f"docker://{apptainer}"


def test_srun_is_given_the_image_for_pyxis_and_the_report_is_tied_to_it(launch, tmp_path):
    result = launch("srun", IMAGE, "--launcher-arg=--comment=a b; c", CC="/sw/cc", PYTHONPATH="/sw", NCCL_DEBUG="WARN")
    words = json.loads((tmp_path / "srun.json").read_text())[0]
    exported = words.pop(-2).removeprefix("--export=").split(",")
    assert {"CC", "PYTHONPATH", "NCCL_DEBUG"} & set(exported) == {"NCCL_DEBUG"}
    assert words == [
        "--nodes=1",
        "--ntasks=1",
        "--job-name=imgtool-verify",
        f"--container-image=registry.example.com#team/train:{DIGEST}",
        "--no-container-mount-home",
        "--comment=a b; c",
    ]
    assert result.finding("check.image", status="pass")["evidence"]["digests"] == [DIGEST]
    assert result.finding("commands.text")["status"] == "pass"


def test_apptainer_keeps_the_schedulers_gpus_and_a_file_has_no_digest(launch, tmp_path):
    result = launch("apptainer", "train.sif", CUDA_VISIBLE_DEVICES="2,3")
    words, visible = json.loads((tmp_path / "apptainer.json").read_text())
    assert (words[:3], words[-1], visible) == (["exec", "--nv", "--cleanenv"], str(tmp_path / "train.sif"), "2,3")
    assert (result.status, result.finding("check.image")["status"]) == (0, "skip")


def test_a_launcher_that_is_absent_or_refuses_is_explained(launch):
    launch("srun", IMAGE, REFUSE="nowhere").refused(3, "invalid partition specified: nowhere", "--launcher-arg")
    launch("srun", IMAGE, REFUSE="tar: This does not look like a tar archive").refused(3, "--compression gzip")
    launch("apptainer", IMAGE, PATH=sys.prefix).refused(3, "`apptainer` command is not on PATH")


def test_a_launcher_is_stopped_when_imgtool_is_killed(tmp_path):
    # imgtool reads more than a pipe can hold only once it has begun to follow the launcher.
    script = "trap 'kill $!; touch ended; exit' TERM\nhead -c 200000 /dev/zero >&2\nsleep 600 &\nkill -KILL $PPID\nwait"
    write_files(tmp_path, {"srun": f"#!/bin/sh\n{script}"}).joinpath("srun").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert run(*IMGTOOL, "verify", IMAGE, "--launcher=srun", cwd=tmp_path, env=env).status == -9
    wait_until((tmp_path / "ended").exists)


def test_the_kubernetes_job_asks_for_gpus_and_its_arguments_are_imgprobes(launch):
    job = yaml.safe_load(launch("kubernetes", IMAGE, "--gpus=8", "--runtime-class=nvidia").stdout)
    assert job["spec"]["template"]["spec"]["runtimeClassName"] == "nvidia"
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert (job["kind"], container["image"]) == ("Job", IMAGE)
    assert container["resources"] == {"limits": {"nvidia.com/gpu": 8}}
    assert {"--require-gpu", "--ranks=8"} <= set(container["args"])
    assert "$$(c) $$$$" in " ".join(container["args"])
    arguments = [word.replace("$$", "$") for word in container["args"] if word != "--require-gpu"]
    result = run(sys.executable, "-m", *container["command"], *arguments)
    assert (result.status, result.stderr, result.finding("commands.text")["status"]) == (0, "", "pass")
    assert result.finding("check.image")["evidence"]["digests"] == [DIGEST]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["slurm", IMAGE], "Unknown launcher"),
        (["srun"], "Name an image"),
        (["srun", "me:hunter2@registry.example.com/train"], "not an image's name"),
        (["srun", IMAGE, "--user=1"], "--user does not apply"),
        (["apptainer", IMAGE, "--nodes=2"], "--nodes does not apply"),
        (["apptainer", "--venv=."], "--venv does not apply"),
        (["apptainer", IMAGE, "--gpus=1"], "--gpus does not apply"),
        (["kubernetes", "/images/train.sqsh"], "not an image's name"),
        (["kubernetes", IMAGE, "--report=out"], "--report"),
    ],
)
def test_what_a_launcher_cannot_do_is_refused(launch, flags, said):
    result = launch(*flags)
    result.refused(2, said)
    assert "hunter2" not in result.stderr
