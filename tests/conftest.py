import os
from pathlib import Path

import pytest
from hypothesis import settings

from imgprobe import masking

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

LONGEST = {
    "venvs": "simulation_torch simulation_torch_releases",
    "engine": "pipeline packed_layers example platforms bases daily_loop image patch_image upkeep project clusters",
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the large builds, Slurm, QEMU and further daemons")
    parser.addoption("--full", action="store_true", help="run every test, with the megatron stack")
    parser.addoption("--update-golden", action="store_true", help="rewrite the expected text of rendered files")


def pytest_xdist_auto_num_workers(config):
    """Whole folders are shared between workers. Files and tests that are named run in pytest's own process."""
    if not all(Path(argument).is_dir() for argument in config.args):
        return 0
    # Slow tests often wait for a download, the disk or a container, so two of them leave two cores partly idle.
    return 3 if config.getoption("--slow") else 2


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
    """The longest files start first, and the unit tests fill the end.

    The tests that need the engine alone come before all other engine tests, so that no worker waits for them. Meanwhile
    the other workers test venvs.
    """
    folder, name = item.path.parent.name, item.path.stem.removeprefix("test_")
    if item.get_closest_marker("full"):
        return 5, 0
    stage = {("engine", "failures"): 0, ("engine", "audit"): 2}.get((folder, name))
    if stage is None:
        stage = {"venvs": 1, "engine": 3}.get(folder, 4)
    longest = LONGEST.get(folder, "").split()
    return stage, longest.index(name) if name in longest else len(longest)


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
