"""Real child processes that raise, crash and hang."""

import os
import sys

from helpers import write_files
from imgprobe import manifest
from imgprobe.findings import Finding
from imgprobe.harness import verification as probing
from imgprobe.harness.runner import Runner, Task
from imgprobe.report import summary
from imgprobe.report.progress import Watcher
from imgprobe.system.devices import Device, Devices
from imgprobe.system.venvs import Venv

PROBE = """
import ctypes, os, subprocess, sys, time
from imgprobe.harness.steps import Outcome, Step

def fine():
    print("noise that is no part of a report")
    return Outcome("fine")

def raises():
    raise ValueError("the cause\\nadvice")

def aborts():
    print("LLVM ERROR: cannot select", file=sys.stderr, flush=True)
    os.abort()

def hangs():
    open(os.environ["PID_FILE"], "w").write(str(subprocess.Popen(["sleep", "1000"]).pid))
    time.sleep(1000)

def steps(context):
    for name in os.environ["STEPS"].split():
        run = {"segfaults": lambda: ctypes.string_at(0), "exits": lambda: os._exit(0)}.get(name) or globals()[name]
        yield Step(f"demo.{name}", None, "compiled", "Trying", "Fix it.", run)
"""


def run(tmp_path, steps, limit=120):
    write_files(tmp_path, {"demo.py": PROBE})
    env = {"PYTHONPATH": str(tmp_path), "STEPS": steps, "PID_FILE": str(tmp_path / "pid")}
    task = Task("demo", "demo", "steps", Venv("/venv", sys.executable, {}, {}), (), env)
    return Runner(tmp_path, limit, Watcher()).run(task)


def test_each_way_of_dying_is_a_finding_and_the_next_step_still_runs(tmp_path):
    found = run(tmp_path, "fine raises aborts segfaults exits fine")
    assert [(f.status, f.message) for f in found] == [
        ("pass", "fine"),
        ("fail", "Trying failed: ValueError: the cause"),
        ("fail", "Trying aborted (SIGABRT): LLVM ERROR: cannot select"),
        ("fail", "Trying aborted (SIGSEGV): it printed nothing"),
        ("fail", "Trying aborted (exit status 0): it printed nothing"),
        ("pass", "fine"),
    ]
    assert "noise" not in found[1].evidence["log"]
    assert [f.remedy for f in found] == [None, *["Fix it."] * 4, None]


def test_a_hang_is_stopped_with_all_that_it_started(tmp_path):
    hung, following = run(tmp_path, "hangs fine", limit=5)
    assert (hung.message, following.status) == ("Trying was stopped after 5 s", "pass")
    stat = f"/proc/{(tmp_path / 'pid').read_text()}/stat"
    assert not os.path.exists(stat) or open(stat).read().split()[2] == "Z"  # noqa: SIM115


def test_a_probe_that_cannot_begin_is_one_failure(tmp_path):
    assert [(f.id, f.status) for f in run(tmp_path, "fine absent fine")] == [
        ("demo.fine", "pass"),
        ("demo.start", "fail"),
    ]


def test_a_gpu_that_the_image_was_not_built_for_is_said():
    request = probing.Request((sys.prefix,), probes=("imports",))
    devices = Devices((Device("NVIDIA B300", "10.3", "0"),))
    found = probing.verify(request, manifest.Manifest("9.0", ()), devices, Watcher())
    assert "built for 9.0, not for this NVIDIA B300 (10.3)" in " ".join(summary.render(found).split())


def test_the_summary_says_no_more_than_was_seen():
    found = [
        Finding("triton.matmul", "pass", "9.0", "compiled", "/v", "ok"),
        Finding("triton.run", "pass", "9.0", "ran-on-gpu", "/v", "ok"),
        Finding("triton.matmul", "pass", "10.0", "compiled", "/v", "ok"),
        Finding("triton.run", "skip", "10.0", "read", "/v", "no GPU"),
        Finding("triton.matmul", "fail", "10.3", "compiled", "/v", "It \x1b[2Jbroke.", "Fix it."),
    ]
    assert summary.render(found).splitlines() == [
        "         9.0 (H100)          10.0 (B200)         10.3 (B300)",
        "triton   pass: ran on GPU    pass: compiled      FAIL",
        "",
        "FAIL triton.matmul for 10.3: /v",
        "     It broke.",
        "     Remedy: Fix it.",
        "",
        "9.0 (H100, H200, GH200): triton ran on this GPU.",
        "10.0 (B200, GB200): triton compiled for it. Not yet run on this GPU: triton.",
        "10.3 (B300, GB300): not ready, since triton failed.",
    ]
