import os
from pathlib import Path

import pytest
from hypothesis import settings

from imgprobe import masking

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

WORKERS = 2


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the large builds, Slurm, QEMU and further daemons")
    parser.addoption("--full", action="store_true", help="run every test, with the megatron stack")
    parser.addoption("--update-golden", action="store_true", help="rewrite the expected text of rendered files")


def pytest_xdist_auto_num_workers(config):
    """Whole folders are shared between workers. Files and tests that are named run in pytest's own process."""
    return WORKERS if all(Path(argument).is_dir() for argument in config.args) else 0


def pytest_collection_modifyitems(config, items):
    items.sort(key=_place_in_the_run)
    for item in items:
        if config.getoption("--full"):
            break
        if item.get_closest_marker("full"):
            item.add_marker(pytest.mark.skip(reason="the megatron stack is built only with --full"))
        elif item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="runs only with --slow"))


def _place_in_the_run(item):
    """One worker starts on the image that engine tests share, while the other takes the tests that need no engine."""
    if item.get_closest_marker("full"):
        return 4
    if item.path.name == "test_image.py":
        return 0
    return {"unit": 1, "venvs": 2}.get(item.path.parent.name, 3)


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory, worker_id):
    """A folder that the workers of this run have in common."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    """Nothing of the user's settings reaches a test, apart from how tools/dev reaches the engine."""
    with pytest.MonkeyPatch.context() as patch:
        kept = ("IMGTOOL_BASE", "IMGTOOL_NETWORK", "IMGTOOL_CA_BUNDLE", "IMGTOOL_DEV_HOME")
        dropped = ("IMGTOOL_", "TRITON_", "CUDA_HOME", "CUDA_PATH", "GITHUB_", "CI_")
        for name in list(os.environ):
            if name.startswith(dropped) and name not in kept:
                patch.delenv(name)
        patch.setenv("IMGTOOL_CACHE_DIR", str(tmp_path_factory.mktemp("imgtool-cache")))
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield


@pytest.fixture(autouse=True)
def _no_secrets_of_other_tests(monkeypatch):
    monkeypatch.setattr(masking, "_registered", set())
