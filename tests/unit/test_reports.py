"""The project's own commands, and all that is told of a run: progress, logs, reports and the baseline."""

import json
import os
import pty
import subprocess
import sys
from dataclasses import replace

import pytest

from helpers import IMGTOOL, environment, imgtool, run, write_files
from imgprobe import known_errors
from imgprobe.findings import Finding
from imgprobe.report import baseline

VERIFY = ["verify", "--venv", sys.prefix, "--arch=10.3", "--probe=commands"]


def verify(folder, config, *flags, **options):
    return imgtool(*VERIFY, "-C", write_files(folder, {"imgtool.toml": config}), *flags, **options)


def test_a_command_that_fails_crashes_or_hangs_is_one_finding(tmp_path):
    config = """
    commands.fine = { run = 'test -f imgtool.toml; test "$A" = "$(echo a b)"', env = { A = "a b" } }
    commands.words.run = ["python", "-c", "import os, sys; sys.exit(sys.prefix != os.environ['VIRTUAL_ENV'])", "$(x)"]
    commands.fails.run = "echo early; echo the cause >/dev/stderr; exit 3"
    commands.detaches.run = "sleep 1000 &"
    commands.crashes.run = ["python", "-c", "import ctypes; ctypes.string_at(0)"]
    commands.hangs.run = "sleep 1000"
    commands.absent.run = ["no-such-program"]
    """
    result = verify(tmp_path, config, "--json", "--timeout=8")
    assert {f["id"]: f["message"] for f in result.findings() if f["id"].startswith("commands.")} == {
        "commands.fine": "It exited with 0.",
        "commands.detaches": "It exited with 0.",
        "commands.words": "It exited with 0.",
        "commands.fails": "It ended with exit status 3: the cause",
        "commands.crashes": "It ended with SIGSEGV: it printed nothing",
        "commands.hangs": "Running hangs was stopped after 8 s",
        "commands.absent": "Running absent failed: no-such-program cannot be run: No such file or directory",
    }
    assert verify(tmp_path, "", "--json").failures() == {("commands.configured", None)}


def test_the_whole_log_is_kept_and_no_secret_is_in_any_report(tmp_path):
    config = """
    secrets.mine.env = "PLAIN"
    [commands.leak]
    run = "echo first line; seq 5000; env; echo error: $HF_TOKEN $PLAIN $OWN_KEY https://me:hunter4@host/; false"
    env.OWN_KEY = "hunter3-own"
    """
    env = {"HF_TOKEN": "hunter1-token", "PLAIN": "hunter2-plain"}
    result = verify(tmp_path, config, "--report", tmp_path / "out", "--json", env=env)
    failed = result.finding("commands.leak", status="fail")
    assert failed["message"].endswith("error: **** **** **** https://****@host/")
    assert "first line\n1\n2\n" in (tmp_path / "out/logs" / failed["evidence"]["log_name"]).read_text()
    written = [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert len(written) == 5
    assert "hunter" not in "".join([result.stdout, result.stderr, *written])


@pytest.mark.parametrize(
    ("said", "name"),
    [
        ("RuntimeError: CUDA error: no kernel image is available for execution on the device", "no-kernel-image"),
        ("ptxas fatal   : Value 'sm_103a' is not defined for option 'gpu-name'", "unknown-gpu-name"),
        ("CUDA error: the provided PTX was compiled with an unsupported toolchain.", "unsupported-ptx"),
        ("ptxas a.ptx, line 5; fatal   : Unsupported .version 9.0; current version is '8.8'", "old-assembler"),
        ("Unexpected error from cudaGetDeviceCount(). Error 803: system has unsupported display", "driver-mismatch"),
        ("cuInit gave error 802: system not yet initialized", "fabric-not-ready"),
        ("step 803: loss 0.803, error 8030", None),
    ],
)
def test_a_well_known_error_is_recognised(said, name):
    assert getattr(known_errors.recognise(said), "name", None) == name


def test_a_well_known_error_far_up_a_log_gives_the_cause_and_remedy(tmp_path):
    config = "commands.train.run = 'echo no kernel image is available for execution; seq 5000; false'"
    failed = verify(tmp_path, config, "--json").finding("commands.train")
    assert failed["message"].endswith("A library contains no code that this GPU can load.")
    assert "`audit`" in failed["remedy"]


def test_a_run_is_held_against_the_report_that_it_replaces(tmp_path):
    out = tmp_path / "out"
    assert verify(tmp_path, "commands.a.run = 'true'\ncommands.b.run = 'true'", "--report", out).status == 0
    same = verify(tmp_path, "commands.a.run = 'true'\ncommands.b.run = 'true'", "--baseline", out)
    assert "Nothing has changed" in same.stdout
    worse = verify(tmp_path, "commands.a.run = 'false'", "--baseline", out / "report.json", "--report", out, "--json")
    changed, gone = worse.findings("check.baseline", status="warn")
    assert (changed["evidence"]["before"], changed["evidence"]["now"]) == ("pass", "fail")
    assert gone["evidence"]["ids"] == ["commands.b"]
    assert len(list(out.glob("logs/*.log"))) == 1
    verify(tmp_path, "", "--report", out, "--require-gpu", env={"CUDA_VISIBLE_DEVICES": ""}).refused(3, "GPU")
    assert not (out / "report.json").exists()


def test_the_baseline_tells_of_versions_losses_times_and_bandwidth():
    def report(version, last_loss, seconds, bandwidth):
        trained = {"losses": [5.0, last_loss], "step_seconds": [30.0, seconds, seconds]}
        return [
            Finding("imports.torch", "pass", None, "ran-on-cpu", "/v", "", None, {"version": version}),
            Finding("megatron.train", "pass", "10.3", "ran-on-gpu", "/v", "", None, trained),
            Finding("node.all-reduce", "pass", "10.3", "ran-on-gpu", "/v", "", None, {"bus_gb_per_second": bandwidth}),
        ]

    def changes(now):
        return [(f.status, f.message) for f in baseline.compare(report("2.15.0", 1.0, 0.01, 700), now)]

    assert changes(report("2.15.0", 1.05, 0.011, 650)) == [("pass", "Nothing has changed since the baseline.")]
    assert changes(report("2.16.0", 1.5, 0.005, 40)) == [
        ("pass", "Its value was 2.15.0, and is now 2.16.0."),
        ("warn", "Its last loss was 1.0, and is now 1.5."),
        ("pass", "Its step time was 10.0 ms, and is now 5.0 ms."),
        ("warn", "Its bus bandwidth was 700 GB/s, and is now 40 GB/s."),
    ]
    odd = [replace(f, evidence=dict.fromkeys(f.evidence, "?")) for f in report("", 0, 0, 0)]
    assert len(baseline.compare(odd, report("2.16.0", 1.5, 0.005, 40))) == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--baseline=absent.json"], ["absent.json", "cannot be read"]),
        (["--baseline=imgtool.toml"], ["not a report"]),
        (["--baseline=odd.json"], ["malformed"]),
        (["--report=imgtool.toml"], ["A report cannot be written"]),
        (["--report=."], ["contains other logs"]),
        (["--recipe=moe"], ["--probe megatron"]),
        (["--ranks=0"], ["1 to 16"]),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, flags, words):
    odd = {"id": "a", "status": "fine", "arch": None, "level": "read", "subject": "", "message": ""}
    write_files(tmp_path, {"odd.json": json.dumps({"findings": [odd]}), "logs/mine.log": ""})
    verify(tmp_path, "commands.a.run = 'touch ran'", *flags, cwd=tmp_path).refused(2, *words)
    assert not (tmp_path / "ran").exists()
    assert (tmp_path / "logs/mine.log").exists()


def test_imgprobe_ties_its_report_to_a_digest_and_to_nothing_less():
    def image(name):
        flags = ["--venv", sys.prefix, "--arch=10.3", "--probe=node", "--json", "--quiet", f"--image={name}"]
        result = run(sys.executable, "-m", "imgprobe", "verify", *flags)
        assert result.stderr == ""
        return result.finding("check.image")

    digest = "sha256:" + "ab" * 32
    assert image(f"example.com/train@{digest}")["evidence"]["digests"] == [digest]
    assert image("example.com/train:v1")["status"] == "skip"


def test_only_a_terminal_gets_the_line_that_changes(tmp_path):
    assert "\r" not in verify(tmp_path, "commands.a.run = 'true'").stderr
    ours, theirs = pty.openpty()
    subprocess.run([*IMGTOOL, *VERIFY, "-C", tmp_path], stderr=theirs, env=environment({"TERM": "xterm"}), check=True)
    os.close(theirs)
    assert b"\r\x1b[K  ....  Running a\r\x1b[K  pass  commands.a" in os.read(ours, 1 << 16)
    os.close(ours)
