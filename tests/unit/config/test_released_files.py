"""Configs, reports and manifests of an earlier release keep their meaning."""

import json
import shutil
import sys

import yaml

import releases
from helpers import imgtool, run, write_files
from imgprobe import declarations, findings, manifest, stored_commands, waivers
from imgtool.config import config_file, matrix
from imgtool.layers import wheel_folder
from imgtool.plan import labels

LATER = releases.FILES.with_name("0.1.0-268d777")
VERIFY = ["verify", "--venv", sys.prefix, "--probe=commands", "--json"]


def test_a_config_gives_its_targets_commands_and_waivers_to_verify():
    result = imgtool(*VERIFY, "-C", releases.FILES / "every-key", env={"CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert {(f["id"], f["arch"], f["status"]) for f in result.findings() if f["id"].startswith("commands.")} == {
        ("commands.hello", None, "pass"),
        ("commands.fails", None, "warn"),
        ("commands.train", "9.0", "skip"),
        ("commands.train", "10.3", "skip"),
    }


def test_a_report_is_read_and_written_again_with_nothing_lost():
    for name in ("build-report.json", "verify-report.json", "etc/patch.json"):
        old = releases.read_json(name)
        new = json.loads(findings.to_json(findings.from_json((releases.FILES / name).read_text())))
        assert (new["schema"], new["ok"]) == (old["schema"], old["ok"])
        for before, after in zip(old["findings"], new["findings"], strict=True):
            assert before.items() <= after.items()


def test_a_report_serves_as_a_baseline():
    baseline = releases.FILES / "verify-report.json"
    result = imgtool(*VERIFY, "-C", releases.FILES / "every-key", "--baseline", baseline, check=True)
    (absent,) = [f for f in result.findings("check.baseline") if "ids" in f["evidence"]]
    assert {"audit.device-code", "toolchain.nvcc", "triton.matmul"} <= set(absent["evidence"]["ids"])


def test_a_manifest_gives_its_targets_and_venvs():
    found = manifest.read(releases.FILES / "etc/manifest.json")
    assert (found.arch, found.venvs) == ("9.0,10.0,10.3", ("/opt/venv",))


def test_the_imgprobe_of_an_earlier_image_runs_todays_kubernetes_job(tmp_path):
    image = "registry.example.com/train@sha256:" + "ab" * 32
    flags = ["--launcher=kubernetes", "--arch=b300", "--probe=commands", "--json"]
    printed = imgtool("verify", image, *flags, "-C", releases.FILES / "every-key", check=True)
    (container,) = yaml.safe_load(printed.stdout)["spec"]["template"]["spec"]["containers"]
    arguments = [word.replace("$$", "$") for word in container["args"] if word != "--require-gpu"]
    # With -S, today's imgprobe is not on the path.
    result = run(sys.executable, "-S", "-m", *container["command"], *arguments, cwd=releases.extract_code(tmp_path))
    assert result.stdout, result
    assert result.finding("commands.hello")["status"] == "pass"


def test_a_config_with_steps_and_chosen_venvs_is_read_as_its_release_read_it():
    config, _ = config_file.find(LATER / "new-keys")
    cells = {cell.name: list(cell.config.venvs) for cell in matrix.cells(config)}
    now = {"config": config.model_dump(mode="json", by_alias=True, exclude_unset=True), "cells": cells}
    assert now == json.loads((LATER / "new-keys/as-read.json").read_text())


def test_a_folder_of_wheels_opens_whole_and_survives_a_new_export(tmp_path):
    folder = shutil.copytree(LATER / "wheelhouse", tmp_path / "wheelhouse")
    stored = json.loads((folder / wheel_folder.LISTING).read_text())["wheels"]
    built = write_files(tmp_path / "built", {stored[0]["file"]: "new", "imgtool.json": '{"cuda_sources": false}'})
    wheel_folder.add(folder, "native", {"version": "1"}, built)
    wheels = wheel_folder.read(folder)
    assert [each.model_dump() for each in wheels.wheels[:-1]] == stored
    assert dict(wheels.context_files(wheels.wheels[0]))[stored[0]["file"]] == folder / stored[0]["file"]


def test_an_exported_images_own_files_and_labels_are_read_whole():
    etc = LATER / "image/etc"
    assert (
        manifest.source_digests(etc / "source.json") == json.loads((etc / "source.json").read_text())["digests"] != []
    )
    assert manifest.read(etc / "manifest.json") == manifest.Manifest("9.0,10.3", ("/opt/venv",))
    assert [(each.name, each.run, each.gpu) for each in stored_commands.stored(etc / "commands.json")] == [
        ("hello", ("/bin/sh", "-ec", "echo hello"), False),
        ("broken", ("/bin/sh", "-ec", "false"), False),
        ("train", ("python", "-c", "import small"), True),
    ]
    assert declarations.stored(etc / "imports.json") == declarations.Declarations(direct=("small",), also=("json",))
    assert waivers.stored(etc / "waivers.json") == [waivers.WaiverRule("commands.broken", "It is known.")]
    assert [(f.id, f.status) for f in findings.from_json((etc / "patch.json").read_text())] == [("patch.venv", "skip")]
    known = {value for name, value in vars(labels).items() if name.isupper()}
    assert json.loads((LATER / "image/labels.json").read_text()).keys() <= known
