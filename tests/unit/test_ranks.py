"""Real ranks that wait for each other, of which one raises, dies or hangs."""

import os

import pytest

from helpers import write_files
from imgprobe.harness import ranks
from imgprobe.harness.steps import Context, StepFailed, Unsupported

WORK = """
import ctypes, os, time
from pathlib import Path
from imgprobe.harness.steps import Unsupported

def work(place, fault):
    Path(os.environ["PIDS"], str(os.getpid())).touch()
    for step in (1, 2):
        place.mark(f"computing step {step}", step)
        if step == 2 and place.rank == 1:
            exec(fault)
        place.mark(f"waiting in step {step}")
        Path(place.shared, f"{step}-{place.rank}").touch()
        while len(list(Path(place.shared).glob(f"{step}-*"))) < place.count:
            time.sleep(0.01)
    return place.rank
"""


@pytest.fixture
def launch(tmp_path):
    write_files(tmp_path, {"demo.py": WORK, "pids/.keep": ""})
    env = {"PYTHONPATH": str(tmp_path), "PIDS": str(tmp_path / "pids")}

    def run(fault, limit=120):
        return ranks.launch(Context(None, (), tmp_path, {}, limit, lambda text: None), "demo:work", fault, 3, env)

    yield run
    started = [path.name for path in (tmp_path / "pids").glob("[0-9]*")]
    assert len(started) == 3
    assert not [pid for pid in started if os.path.exists(f"/proc/{pid}")]


def test_each_rank_gives_its_result(launch):
    assert launch("pass") == [0, 1, 2]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("raise ValueError('the cause')", "rank 1 of 3, while computing step 2: ValueError: the cause"),
        ("ctypes.string_at(0)", "rank 1 of 3 died (SIGSEGV) while computing step 2."),
        ("print('bye'); os._exit(0)", "rank 1 of 3 died (exit status 0) while computing step 2. It last said: bye"),
    ],
)
def test_the_rank_that_fails_is_named_and_the_others_are_ended(launch, fault, said):
    with pytest.raises(StepFailed) as caught:
        launch(fault)
    assert str(caught.value) == said


def test_the_rank_that_hangs_is_named_and_not_those_that_wait_for_it(launch, capsys):
    with pytest.raises(StepFailed) as caught:
        launch("time.sleep(1000)", limit=5)
    assert str(caught.value) == "rank 1 of 3 hung while computing step 2, and was killed after 5 s"
    assert '"<string>", line 1' in capsys.readouterr().out.partition("-- rank 1 of 3")[2]


def test_what_a_rank_lacks_stays_a_skip(launch):
    with pytest.raises(Unsupported, match="no such option"):
        launch("raise Unsupported('no such option')")
