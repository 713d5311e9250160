import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also build the megatron stack, which needs about 30 GB")
    parser.addoption("--update-golden", action="store_true", help="rewrite the expected text of rendered files")


def pytest_collection_modifyitems(config, items):
    # Quick tests first, and the full build last.
    order = ["unit", "venvs", "engine"]
    items.sort(key=lambda item: ("full" in item.keywords, order.index(item.path.parent.name)))
    for item in items:
        if "full" in item.keywords and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="the megatron stack is built only with --full"))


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
