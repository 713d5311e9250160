"""The decisions behind `run`, `inspect`, `diff`, `wheels` and a build's progress, with no Docker."""

import csv
import time
from types import SimpleNamespace

import pytest

from helpers import imgtool, write_files
from imgprobe import arch
from imgprobe.audit.contents import Contents, InstalledPackage
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgtool import console, inspection
from imgtool.build import reuse
from imgtool.build.progress import watch
from imgtool.engine import gpu_access
from imgtool.engine.buildlog import Progress
from imgtool.engine.daemon import Image
from imgtool.inspection import Description, presentation
from imgtool.launchers import user_container
from imgtool.layers import wheel_folder
from imgtool.store import history
from imgtool.store.image_inputs import ImageInputs


def test_a_rebuilt_layer_names_its_packages_and_a_cached_one_is_left_out():
    def inputs(base, **parts):
        return ImageInputs({"system": {"the base": base}, **parts}, {}, {}, {})

    old = inputs("a", **{"bucket-0": {"idna": "3.9", "six": "1"}, "wheel-torch-2.9": {"torch": "2.9"}, "bucket-1": {}})
    parts = {"bucket-0": {"idna": "3.10", "rich": "2"}, "wheel-torch-2.10": {"torch": "2.10"}, "bucket-1": {}}
    assert list(reuse.reasons(old, inputs("a", **parts), {"bucket-0", "wheel-torch-2.10"}, ())) == [
        "bucket-0: idna 3.9 to 3.10, rich 2 is new, six is gone",
        "wheel-torch-2.10: torch 2.9 to 2.10",
    ]
    assert list(reuse.reasons(old, inputs("b", **parts), {"bucket-1"}, ())) == ["bucket-1: the base a to b"]


def test_a_silent_build_says_what_runs_and_what_waits(monkeypatch, capsys):
    monkeypatch.setattr(console, "HEARTBEAT_SECONDS", 0.01)
    progress, said = Progress(), ""
    for line in ("#1 [a 1/1] RUN --mount=sharing=locked x", "#2 [b 1/1] RUN y", "#2 0.1 compiling"):
        progress.feed(line)
    with console.heartbeat(), watch(progress):
        for _ in range(3000):
            said += capsys.readouterr().err
            if "--jobs" in said:
                break
            time.sleep(0.01)
    assert "RUN y  compiling\n    [a 1/1] RUN x  It is waiting for its turn" in said


def test_gpu_code_that_is_lost_or_falls_back_to_ptx_is_shown_for_each_target():
    def described(serves):
        package = InstalledPackage("kernels", "1", "/opt/venv", 1, ["sm_90"], serves)
        return Description(Image("id", "name", {}, [], "", {}, "amd64", [], []), [], Contents([package], {}), [])

    old, new = described({"9.0": "native", "10.0": "native"}), described({"9.0": "ptx-only", "10.3": "native"})
    found = inspection.compare(old, new, arch.parse("9.0,10.0,10.3").gpus, [])
    (table,) = (each for each in presentation.of_comparison(found) if each.rows)
    assert [(row[0], row[-1]) for row in table.rows] == [("9.0", "changed"), ("10.0", "lost"), ("10.3", "gained")]


def test_a_verification_with_no_gpu_leaves_that_of_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("IMGTOOL_CACHE_DIR", str(tmp_path))
    on_gpu = Finding("triton.run", "pass", "9.0", "ran-on-gpu", "it", "")
    history.add_findings("id", [on_gpu])
    history.add_findings("id", [Finding("triton.run", "skip", "9.0", "read", "it", "")])
    assert history.latest_findings("id") == [on_gpu]
    history.add_findings("id", [failed := Finding("triton.run", "fail", "9.0", "ran-on-gpu", "it", "", "Fix it.")])
    assert history.latest_findings("id") == [failed]


@pytest.mark.parametrize(
    ("visible", "count", "cdi", "flags"),
    [
        (None, None, False, ["--gpus=all"]),
        (None, 2, False, ['--gpus="device=0,1"']),
        ("3,5", 1, False, ["--gpus=device=3"]),
        ("3,5", None, True, ["--device=nvidia.com/gpu=3", "--device=nvidia.com/gpu=5"]),
        ("", None, False, ["--env=NVIDIA_VISIBLE_DEVICES=void"]),
    ],
)
def test_run_gives_the_container_the_visible_gpus(monkeypatch, visible, count, cdi, flags):
    monkeypatch.setattr(gpu_access, "machine_has_driver", lambda: True)
    monkeypatch.setenv("PATH", "/no-nvidia-smi")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert user_container.gpu_flags(SimpleNamespace(has_only_cdi=lambda: cdi), count, print) == flags


@pytest.mark.parametrize("name", ["a, b", 'say "x"', "12:30", "ends:/below", "it's", "space "])
def test_a_mount_is_written_as_every_docker_client_reads_it(tmp_path, name):
    (folder := tmp_path / name).mkdir(parents=True)
    path = f"{folder}/" if name == "space " else str(folder)

    def fields(flag):
        return next(csv.reader([user_container.parse_volume(flag).flag().removeprefix("--mount=")]))

    assert fields(f"{folder}") == fields(f"{folder}:rw") == ["type=bind", f"source={path}", f"target={path}"]
    assert fields(f"{folder}:/a:b:ro") == ["type=bind", f"source={path}", "target=/a:b", "readonly"]


def test_what_run_cannot_do_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_access, "machine_has_driver", lambda: False)
    with pytest.raises(MachineLacks, match="--simulate"):
        user_container.gpu_flags(None, 2, print)
    with pytest.raises(BadInput, match="names nothing"):
        user_container.parse_volume(f"{tmp_path}/absent:/data")
    imgtool("run", "--report", tmp_path, "--", "true").refused(2, "--simulate")
    imgtool("run", "--steps=2", "--", "true").refused(2, "--steps", "--simulate")
    imgtool("run", "--venv", tmp_path, "--network=none", "--", "true").refused(2, "--network")
    imgtool("diff", "a", "b", "--json", "--markdown").refused(2, "together")


def test_wheels_of_one_name_for_other_targets_are_both_kept(tmp_path):
    folder, built = tmp_path / "out", tmp_path / "built"
    for targets in ("9.0", "10.0", "9.0"):
        write_files(built, {"a-1-py3-none-any.whl": targets, "imgtool.json": '{"cuda_sources": true}'})
        wheel_folder.add(folder, "a", {"targets": targets}, built)
    known = wheel_folder.read(folder)
    assert {x.inputs["targets"]: (folder / x.file).read_text() for x in known.wheels} == {"9.0": "9.0", "10.0": "10.0"}
    assert known.matching("a", {"targets": "10.3"}) is None
    listing = folder / wheel_folder.LISTING
    listing.write_text(listing.read_text().replace('"a-1', '"../a-1'))
    with pytest.raises(BadInput, match="damaged"):
        wheel_folder.read(folder)
