"""The project's own import statements, against a small package that loads its parts lazily."""

import shutil

import pytest

from helpers import imgtool, tiny_wheel, write_files

LAZY = """
import ctypes, os
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    if name == "aborts":
        os.abort()
    if name.startswith("gpu_"):
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise AttributeError(name) from None
        return name
    if name.startswith("good") or name in os.environ:
        return name
    raise ImportError(f"the part with {name} is broken")
"""
NEVER_RUN = "open(__file__ + '.ran', 'w')\n"
HARMLESS = {
    "train.py": f"""
import os, lazy, helper
from typing import TYPE_CHECKING
from lazy import good
from trainer import model
{NEVER_RUN}
try:
    from lazy import a
    import absent
except ImportError:
    from lazy import b
if TYPE_CHECKING:
    from lazy import c
if os.environ.get("FAST"):
    from trainer import fast
""",
    "helper.py": NEVER_RUN + "import enabler\nfrom lazy import ENABLED\n",
    "lazy/data.txt": "",
    "setup.py": "from lazy import d",
    "tool.py": "# /// script\n# dependencies = ['other']\n# ///\nfrom lazy import e",
    "old_syntax.py": "print 'a'",
    "trainer/__init__.py": "",
    "trainer/model.py": "from . import checked\nfrom lazy import good_too",
    "trainer/checked.py": "import sys\nif sys.platform == 'linux':\n    raise RuntimeError\nfrom lazy import f",
    "trainer/fast/__init__.py": "from lazy import g",
    "trainer/fast/kernels.py": "from lazy import h",
    "trainer/skipped.py": "from lazy import i",
    **{f"{folder}/a.py": "from lazy import j" for folder in ("tests", "docs", "scripts", "trainer/tests", "loose")},
    "imgtool.toml": 'imports.skip = ["trainer.skipped"]',
}


@pytest.fixture
def verify(make_venv, tmp_path):
    enabler = {"enabler.py": "import os; os.environ['ENABLED'] = '1'"}
    wheels = [tiny_wheel(tmp_path, "lazy", files={"lazy.py": LAZY}), tiny_wheel(tmp_path, "enabler", files=enabler)]
    venv = make_venv(*wheels)

    def run_probes(files, *flags):
        folder = write_files(tmp_path / "project", {"imgtool.toml": 'arch = "9.0"', **files})
        return imgtool("verify", "--venv", venv, "-C", folder, "--arch=9.0", "--probe=imports", "--json", *flags)

    return run_probes


def problems(result):
    found = [f for f in result.findings() if f["status"] in ("warn", "fail") and f["id"] != "imports.installed"]
    return {(f["subject"] if f["id"].endswith("statement") else f["id"]): f["status"] for f in found}


def test_what_is_guarded_or_for_another_environment_passes_and_no_script_is_run(verify, tmp_path):
    result = verify(HARMLESS)
    assert problems(result) == {}
    assert "5 of the project's 5" in result.finding("imports.project")["message"]
    assert not list(tmp_path.rglob("*.ran"))


def test_each_statement_that_does_not_import_is_found_at_its_line(verify):
    result = verify(
        {
            "train.py": "import pkg.data\nfrom lazy import good, Trainer",
            "src/pkg/__init__.py": "",
            "src/pkg/data.py": "import undeclared",
            "src/pkg/model.py": "from lazy import aborts\nfrom lazy import Model\ndef f():\n    from lazy import Rare",
            "src/pkg/jax_backend.py": "import jax\nfrom lazy import FlaxModel",
            "scripts/job.py": "from lazy import Job",
            "imgtool.toml": 'commands.job.run = "python scripts/job.py"',
        }
    )
    failing = ("train.py:2", "src/pkg/data.py:1", "src/pkg/model.py:1", "src/pkg/model.py:2", "scripts/job.py:1")
    warned = dict.fromkeys(("src/pkg/model.py:4", "imports.optional"), "warn")
    assert problems(result) == {**dict.fromkeys(failing, "fail"), **warned}
    message = result.finding("imports.statement", subject="train.py:2")["message"]
    assert "`from lazy import Trainer` fails: ImportError: the part with Trainer is broken" in message


@pytest.mark.skipif(not shutil.which("gcc") or shutil.which("nvidia-smi"), reason="needs gcc and no GPU")
def test_a_name_that_exists_only_with_a_gpu_is_settled_on_the_simulator(verify):
    result = verify({"train.py": "from lazy import gpu_kernel\nfrom lazy import Trainer"}, "--probe=simulate")
    assert problems(result) == {"train.py:2": "fail"}
    assert len(result.findings(status="fail")) == 1


def test_a_statement_need_only_work_in_one_venv(verify, make_venv):
    files = {"train.py": "from lazy import good\nimport undeclared", "model.py": "from lazy import Model"}
    result = verify(files, "--venv", make_venv(name="other"))
    assert problems(result) == {"train.py:2": "fail", "model.py:1": "fail"}
