"""What a simulation says of a command that fails, is stopped, or reaches outside itself."""

import os
import sys

import pytest

from helpers import run, wait_until, write_files
from imgprobe.simulation.execution import SimulationRequest, run_and_judge
from simulated_driver import PRELUDE

# The program reads a made-up float, as a job reads its loss.
READ_LOSS = """
def read_loss():
    cuda.imgtool_note_made_up_read(False)
    return 0.7
launch()
loss = read_loss()
"""
IN_CHILD = """
import multiprocessing
def work():
    {}
child = multiprocessing.get_context("fork").Process(target=work)
child.start(), child.join()
raise RuntimeError("The engine failed. See above.")
"""
IN_POOL = """
import concurrent.futures, multiprocessing
def work():
    {}
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    pool.submit(work).result()
"""


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("launch(); raise KeyError('typo')", "fail", "KeyError: 'typo'"),
        ("read_device(); launch(); sys.exit(3)", "fail", "status 3"),
        ("launch(); read_device(); raise ValueError('loss is 0')", "warn", "made up"),
        ("launch(); read_device(); allocate(1 << 40)", "warn", "made up"),
        ("launch(); read_device(); launch(target=b'sm_100a')", "fail", "no code"),
        ("launch(); read_device(); raise RuntimeError('Error building extension')", "fail", "building"),
        ("check(cuda.cuIpcGetMemHandle())", "warn", "cuIpcGetMemHandle, which is not simulated. It was called at"),
        ("cuda.cuIpcGetMemHandle()\nlaunch()\nraise ValueError('x is not supported')", "fail", "x is not supported"),
        ("cuda.cuNewFunction()", "warn", "cuNewFunction, which is not simulated"),
        ("launch(); ctypes.string_at(0)", "warn", "SIGSEGV"),
        ("import atexit; atexit.register(ctypes.string_at, 0)\nimport an_absent_module", "fail", "an_absent_module"),
        ("try: launch(target=b'sm_100a')\nexcept RuntimeError: launch()", "warn", "carried on"),
        ("try: allocate(1 << 40)\nexcept RuntimeError: launch()", "pass", "ran to its end"),
        ("try: allocate(1 << 40)\nexcept RuntimeError: launch()\nraise KeyError('typo')", "fail", "typo"),
        ("pass", "skip", "launched no kernel"),
    ],
)
def test_only_what_a_real_gpu_would_do_is_a_failure(simulate, source, status, words):
    _, (finding, *_) = simulate(source)
    assert finding.status == status
    assert words in finding.message


@pytest.mark.parametrize(
    "source",
    [
        "import fused_kernels",
        "assert loss; os.no_such_name",
        "open('/no/such/dataset')",
        "len(loss)",
        "{'loss': loss}['typo']",
        "mode = 'fast'\nif mode != 'slow': raise ValueError('unknown mode')",
        "raise RuntimeError('mat1 and mat2 shapes cannot be multiplied')",
        "import argparse; argparse.ArgumentParser().parse_args(['--typo'])",
        IN_POOL.format("read_loss()\n    import fused_kernels"),
    ],
)
def test_a_made_up_value_does_not_excuse_an_unrelated_error(simulate, source):
    _, (finding,) = simulate(READ_LOSS + source)
    assert finding.status == "fail", finding.message


@pytest.mark.parametrize(
    "source",
    [
        "assert loss < 0.1",
        "history = [loss, loss]\ndef finish(losses):\n    assert losses[-1] < losses[0]\nfinish(history)",
        "def fail(): raise RuntimeError('diverged')\nif read_loss() > 0.5:\n    fail()",
        "diverged = loss > 0.5\nif diverged:\n    sys.exit(1)",
        "1 / int(loss)",
        IN_POOL.format("assert read_loss() < 0.1"),
    ],
)
def test_an_error_that_a_made_up_value_explains_is_a_warning_with_the_line(simulate, source):
    _, (finding,) = simulate(READ_LOSS + source)
    assert finding.status == "warn", finding.message
    assert "That value was read at " in finding.message
    assert "(`cuda.imgtool_note_made_up_read(False)`)" in finding.message


@pytest.mark.parametrize(
    "source",
    [
        IN_CHILD.format("{}['cause']"),
        "try: {}['cause']\nexcept KeyError: sys.exit(1)",
        "import logging\ntry: {}['cause']\nexcept KeyError: logging.exception('oh')\nos._exit(1)",
        "import subprocess; subprocess.run([sys.executable, '-c', 'import absent'])\nlaunch()\n{}['cause']",
    ],
)
def test_the_exception_that_is_reported_is_the_one_that_ended_the_job(simulate, source):
    _, (finding,) = simulate(source)
    assert finding.status == "fail"
    assert "failed with KeyError: 'cause'" in finding.message


@pytest.mark.parametrize(
    ("complaint", "blames_the_gpu"),
    [
        ("/usr/bin/ld: cannot find -lcudart: No such file or directory", False),
        ("\x1b[31merror[E12]\x1b[0m: the layout has no rank", False),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_90'", True),
    ],
)
def test_the_compilers_own_line_is_taken_from_a_long_error(simulate, complaint, blames_the_gpu):
    output = "\n".join(["c++ -O3 a.cpp"] * 99 + [complaint, "collect2: error: ld returned 1"] + ["stopped"] * 99)
    _, (finding,) = simulate(f"raise RuntimeError('Error building extension: ' + {output!r})")
    assert complaint.split()[-1] in finding.message
    assert "\x1b" not in finding.message
    assert ("sm_90" in finding.remedy) == blames_the_gpu


def test_a_write_into_a_package_is_a_warning(simulate, tmp_path):
    package = tmp_path / "site-packages/kernels"
    (package / "__pycache__").mkdir(parents=True)
    harmless = f"launch(); os.makedirs('{package}', exist_ok=True); open('{package}/__pycache__/a.pyc', 'w')\n"
    assert [finding.id for finding in simulate(harmless)[1]] == ["simulate.run"]
    _, (_, warning) = simulate(harmless + f"open('{package}/a.cubin', 'w')")
    assert (warning.id, warning.status) == ("simulate.venv-write", "warn")
    assert f"{package}/a.cubin" in warning.message
    assert "train.py:" in warning.message


def test_looking_up_another_host_is_a_warning(simulate):
    # With this flag the resolver refuses the name without asking anyone.
    source = """
        import contextlib, socket
        launch()
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname())
        with contextlib.suppress(OSError):
            socket.getaddrinfo({}, 443, flags=socket.AI_NUMERICHOST)
    """
    assert [finding.id for finding in simulate(source.format("socket.gethostname()"))[1]] == ["simulate.run"]
    _, (_, warning) = simulate(source.format("'hub.invalid'"))
    assert (warning.id, warning.evidence) == ("simulate.network", {"hosts": ["hub.invalid"]})


def test_a_frameworks_own_use_of_the_network_is_placed_in_that_framework(simulate):
    source = """
        import atexit, contextlib, socket
        lookup = "socket.getaddrinfo('hub.invalid', 443, flags=socket.AI_NUMERICHOST)"
        client = compile(f"with contextlib.suppress(OSError): {lookup}", "/site-packages/urllib3/util.py", "exec")
        framework = compile("exec(client)", "/site-packages/framework/usage.py", "exec")
        launch()
        # No frame of the user's is on the stack, as in a framework's own process.
        atexit.register(exec, framework, globals())
    """
    _, (_, warning) = simulate(source)
    assert "framework/usage.py" in warning.message


def test_a_signal_gives_the_report_so_far_and_ends_the_whole_command(capfd):
    source = f"""
import signal, subprocess, time
launch()
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
os.kill({os.getpid()}, signal.SIGTERM)
time.sleep(600)
"""
    words = ["env", "A=1", "nice", "-n", "5", sys.executable, "-c", PRELUDE + source]
    (finding,) = run_and_judge(SimulationRequest("9.0", 1, words))
    assert (finding.status, finding.evidence["exit_status"]) == ("warn", 143)
    assert finding.subject == os.path.basename(sys.executable)
    assert sum(finding.evidence["kernels"].values()) == 1
    sleeper = capfd.readouterr().out.strip()
    wait_until(lambda: run("ps", "-o", "stat=", sleeper).stdout.strip()[:1] in ("", "Z"), 10)


EARLIER = ["out/model.pt", "out/latest", "out/checkpoint-5/state.json", "out/step-5/shards/a.distcp", "out/iter_7/a"]


@pytest.mark.parametrize(
    "action",
    [
        "for name in EARLIER: Path(name).write_text('made up'); assert Path(name).read_text() == 'made up'",
        "for name in EARLIER: Path('new').write_text('made up'); os.replace('new', name)",
        "for name in EARLIER: os.remove(name)",
        "shutil.rmtree('out'); os.mkdir('out'); Path('out/model.pt').write_text('made up')",
        "shutil.rmtree('out/checkpoint-5'); os.mkdir('new'); os.rename('new', 'out/checkpoint-5')",
        "subprocess.run('rm -r out/* && echo made up >out/model.pt', shell=True, check=True)",
    ],
)
def test_a_job_cannot_replace_or_delete_an_earlier_checkpoint(simulate, tmp_path, action):
    write_files(tmp_path, dict.fromkeys(EARLIER, "trained"))
    start = f"import shutil, subprocess; from pathlib import Path; launch(); os.chdir('{tmp_path}'); {EARLIER = }\n"
    _, (verdict, warning) = simulate(start + action)
    assert (verdict.status, warning.id) == ("pass", "simulate.checkpoint")
    assert [(tmp_path / name).read_text() for name in EARLIER] == ["trained"] * len(EARLIER)


def test_an_earlier_checkpoint_that_a_job_has_renamed_is_not_deleted(simulate, tmp_path):
    write_files(tmp_path, {"model.pt": "trained"})
    simulate(f"launch(); os.chdir('{tmp_path}'); os.rename('model.pt', 'model.pt.old'); os.remove('model.pt.old')")
    assert (tmp_path / "model.pt.old").read_text() == "trained"


def test_a_job_replaces_its_own_checkpoints_and_any_other_file(simulate, tmp_path):
    write_files(tmp_path, {"train.log": "old", "gone.txt": "old"})
    source = f"""
        from pathlib import Path
        launch(); os.chdir('{tmp_path}'); os.remove("gone.txt")
        for text in ("first", "second"):
            for name in ("train.log", "model.pt", "other.pt"): Path(name).write_text(text)
        os.remove("other.pt")
    """
    assert [finding.id for finding in simulate(source)[1]] == ["simulate.run"]
    assert [(tmp_path / name).read_text() for name in ("train.log", "model.pt")] == ["second", "second"]
    assert not any((tmp_path / name).exists() for name in ("gone.txt", "other.pt"))
