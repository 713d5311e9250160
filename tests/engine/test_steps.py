"""A project as a team's Dockerfile has it: steps, a base for compiles, a user, and neighbours in a git repository."""

import pytest

from helpers import git_commit, imgtool, inside, inspect, lock, run, tiny_wheel, uv_project, write_files

pytestmark = [pytest.mark.engine, pytest.mark.slow]

PYPROJECT = """
[project]
name = "train"
dynamic = ["version"]
requires-python = ">=3.11"
dependencies = ["common", "small"]
[build-system]
requires = ["hatchling", "hatch-vcs"]
build-backend = "hatchling.build"
[tool.hatch.version]
source = "vcs"
raw-options = { root = "../.." }
[tool.uv.sources]
common = { path = "../../lib/common" }
small = { path = "wheels/small-1-py3-none-any.whl" }
"""
COMMON = """
[project]
name = "common"
dynamic = ["version"]
readme = "README.md"
[build-system]
requires = ["setuptools", "setuptools-scm"]
build-backend = "setuptools.build_meta"
[tool.setuptools_scm]
root = "../.."
"""
CONFIG = """
arch = "9.0"
user = "trainer"
entrypoint = "env STARTED=yes"
[env-prepend]
LD_LIBRARY_PATH = "/opt/kept/lib"
CPATH = ["/opt/it's here"]
[steps]
system = ["docker/set up.sh"]
build = [{ run = "mkdir /opt/kept; cp /etc/devel /etc/stepped /opt/kept", keep = ["/opt/kept"] }]
final = [{ run = "python -c 'import train, common' && echo $WORD >made", env = { WORD = "$final" } }]
[venvs.main]
path = "/.venv"
[packages.common]
patches = ["docker/fix.patch"]
"""
# What NVIDIA's images have that gets in a build's way.
BASE = """
RUN uv venv --python /opt/imgtool/python /opt/venv && touch /opt/venv/old
RUN printf 'small==0\\nsetuptools==1' >/pins.txt
ENV UV_CONSTRAINT=/pins.txt LD_LIBRARY_PATH=/usr/local/nvidia/lib
"""


@pytest.fixture(scope="module")
def nvidia_like(build_stage, derive, new_tag):
    return derive(build_stage("python", new_tag()), BASE)


@pytest.fixture(scope="module")
def built(build, derive, nvidia_like, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    folder, common = repository / "apps/train", repository / "lib/common"
    devel = derive(nvidia_like, "RUN echo devel >/etc/devel")
    write_files(common, {"pyproject.toml": COMMON, "common/__init__.py": "FIXED = False\n", "common/data.txt": "data"})
    files = {
        "README.md": "Shared.",
        "pyproject.toml": PYPROJECT,
        "imgtool.toml": f'build-base = "{devel}"{CONFIG}',
        "train/__init__.py": "",
        "docker/set up.sh": '\ufeffecho "$CPATH" >/etc/stepped\r\n',
        "docker/fix.patch": "--- a/common/__init__.py\n+++ b/common/__init__.py\n@@ -1 +1 @@\n"
        "-FIXED = False\n+FIXED = True",
    }
    write_files(folder, files)
    (common / "README.md").symlink_to("../../apps/train/README.md")
    tiny_wheel(folder / "wheels", "small")
    tiny_wheel(folder / "wheels", "later")
    run("git", "-C", git_commit(repository), "tag", "v1.2.3", check=True)
    return build(lock(folder), f"--base={nvidia_like}")[0], repository


def said(built, script):
    result = inside(built[0], script)
    assert result.status == 0, result
    return result.stdout.splitlines()


def test_the_bases_own_venv_is_never_replaced(nvidia_like, tmp_path):
    folder = uv_project(tmp_path, config='arch = "9.0"')
    result = imgtool("build", "-C", folder, f"--base={nvidia_like}", "--json")
    assert "[venvs.default]" in result.finding("check.build", status="fail")["remedy"]


def test_each_step_runs_in_its_place_and_the_build_base_stays_out(built):
    script = "test ! -e /etc/devel; cat /etc/stepped /opt/kept/stepped /opt/kept/devel made"
    assert said(built, script) == ["/opt/it's here", "/opt/it's here", "devel", "$final"]


def test_search_paths_keep_the_bases_value_and_gain_no_empty_entry(built):
    expected = ["/opt/kept/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64", "/opt/it's here", "yes"]
    assert said(built, "printenv LD_LIBRARY_PATH CPATH STARTED") == expected


def test_a_neighbour_is_patched_and_has_its_data_and_its_version_from_git(built):
    code = "import common, importlib.metadata as m; print(common.FIXED, m.version('common'), m.version('train'))"
    script = f'python -c "{code}"; pwd; test -L /lib; cat /.venv/lib/*/site-packages/common/data.txt'
    assert said(built, script) == ["True 1.2.3 1.2.3", "/opt/project/apps/train", "data"]
    commit = run("git", "-C", built[1], "rev-parse", "HEAD").stdout.strip()
    assert inspect(built[0])["Config"]["Labels"]["org.opencontainers.image.revision"] == commit


def test_the_user_can_change_the_project_and_the_venv(built):
    script = """
    test -e /opt/venv/old; test ! -w /opt; id -un; echo >>made; echo >>pyproject.toml; touch ../../lib/common/new
    uv pip uninstall small; uv pip install --no-deps wheels/later-*; python -c 'import later'
    """
    assert said(built, script) == ["trainer"]


def test_uv_add_installs_what_it_adds(built):
    script = "uv init --bare ~/new; cd ~/new; uv add /opt/project/apps/train/wheels/later-*; python -c 'import later'"
    said(built, script)
