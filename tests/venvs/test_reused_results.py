"""Which results of a verification still stand after a change. A venv on this machine stands in for the image."""

import json
import shutil
import sys

import pytest

from helpers import CHECKOUT, tiny_wheel, write_files
from imgprobe.audit.survey import Survey
from imgprobe.audit.tree import Tree
from imgprobe.declarations import Declarations
from imgprobe.harness import reuse
from imgprobe.harness.runner import Runner, Task
from imgprobe.harness.verification import Request, verify
from imgprobe.report.progress import Watcher
from imgprobe.system import venvs
from imgprobe.system.devices import Devices
from imgtool.render import STARTUP

USES = "import plain\ntry:\n    import optional\nexcept ImportError:\n    pass\n"
PROBE = """
from imgprobe.harness.steps import Outcome, Step
def steps(context):
    yield Step("toolchain.own", None, "ran", "Running", "Fix.", lambda: exec(context.options["code"]) or Outcome(""))
"""


class Image(Watcher):
    def __init__(self, folder, uv):
        self.folder, self.uv, self.project, self.venv = folder, uv, folder / "project", folder / "venv"
        uv("venv", "--python", sys.executable, self.venv)
        (self.site,) = self.venv.glob("lib/*/site-packages")
        write_files(self.project, {"trainer/__init__.py": "import uses", "trainer/random.py": "", "notes.md": ""})
        startup = STARTUP.replace("/opt/imgtool/lib", str(CHECKOUT / "docker/runtime"))
        # The project comes first on the path, as it does with PYTHONPATH.
        first = f"import sys; sys.path.insert(0, {str(self.project)!r})\n"
        write_files(self.site, {"imgtool.pth": startup + first, "own_probe.py": PROBE})
        self.earlier = write_files(folder, {"earlier.json": "{}"}) / "earlier.json"
        for name, text in {"plain": "", "other": "", "uses": USES}.items():
            self.install(name, files={f"{name}.py": text})

    def install(self, name, version="1", **options):
        wheel = tiny_wheel(self.folder / "wheels", name, version, **options)
        self.uv("pip", "install", "--python", self.venv, "--no-index", "--reinstall", "--no-cache", wheel)

    def log(self, name, text):
        if name == reuse.LOG_NAME:
            self.earlier.write_text(text)

    @property
    def changeable(self):
        packages = dict.fromkeys(("plain", "other", "uses", "optional"), "")
        return reuse.Changeable({str(self.site): packages}, [str(self.project)], str(self.earlier))

    def imports(self):
        """Return the status of each import that ran, and was not reused."""
        declared = Declarations(direct=("plain", "other", "uses"), also=("trainer",))
        request = Request((str(self.venv),), "9.0", ("imports",), declarations=declared, changeable=self.changeable)
        found = verify(request, None, Devices((), "there is none"), self)
        imports = [each for each in found if each.id in ("imports.package", "imports.module")]
        assert len(imports) == 4
        return {each.subject: each.status for each in imports if not each.details.reused}

    def runs(self, code):
        """Return whether a step with this code ran, and was not reused."""
        (self.folder / "results").mkdir()
        memory = reuse.Memory(self.changeable, self.folder / "results")
        task = Task("toolchain", "own_probe", "steps", venvs.inspect(str(self.venv)), (), options={"code": code})
        (finding,) = Runner(self.folder, 60, self).run(task)
        self.earlier.write_text(memory.close())
        shutil.rmtree(self.folder / "results")
        assert finding.status == "pass", finding
        return not finding.details.reused


@pytest.fixture
def image(tmp_path, uv):
    return Image(tmp_path, uv)


def test_only_the_imports_that_read_a_change_run_again(image):
    assert image.imports() == dict.fromkeys(("plain", "other", "uses", "trainer"), "pass")
    write_files(image.project, {"notes.md": "No step reads this."})
    assert image.imports() == {}
    write_files(image.project, {"trainer/random.py": "EDITED = True"})
    assert image.imports() == {"trainer": "pass"}
    image.install("plain", "2")
    assert image.imports() == dict.fromkeys(("plain", "uses", "trainer"), "pass")
    image.install("optional", files={"optional.py": "raise RuntimeError"})
    assert image.imports() == {"uses": "fail", "trainer": "skip"}
    assert image.imports() == {"uses": "fail", "trainer": "skip"}


@pytest.mark.parametrize("name", ["plain.py", "plain/__init__.py"])
def test_a_new_module_that_shadows_a_package_is_found(image, name):
    image.imports()
    write_files(image.project, {name: "raise RuntimeError"})
    assert image.imports() == {"plain": "fail", "uses": "skip", "trainer": "skip"}


ENTRY_POINT = {"other.py": "", "other-2.dist-info/entry_points.txt": "[torch.backends]\nother = other"}
CHILD = "import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', 'import other'], check=True)"
OWNER = "import plain; from imgprobe.simulation import activity; activity.package_of(plain.__file__ + '.absent')"
SCAN = "from importlib import metadata; "


@pytest.mark.parametrize(
    ("code", "name", "files", "runs_again"),
    [
        ("import plain", "other", None, False),
        (CHILD, "other", None, True),
        (SCAN + "metadata.version('Other')", "other", None, True),
        (SCAN + "metadata.entry_points()", "other", None, False),
        (SCAN + "metadata.entry_points()", "optional", None, False),
        (SCAN + "metadata.entry_points()", "other", ENTRY_POINT, True),
        (SCAN + "[each.version for each in metadata.distributions()]", "optional", None, True),
        (SCAN + "metadata.packages_distributions()", "other", None, False),
        (SCAN + "metadata.packages_distributions()", "other", {"other.py": "", "more.py": ""}, True),
        (SCAN + "metadata.packages_distributions()", "optional", None, True),
        (OWNER, "other", None, False),
        ("'optional' in context.venv.packages", "optional", None, True),
        ("import plain; open(plain.__file__.replace('plain', 'other'))", "other", None, True),
        ("import os, plain; os.listdir(os.path.dirname(plain.__file__))", "optional", None, True),
        ("pass", "other", {"other/include/other.h": ""}, True),
        ("pass", "other", {"other/libother.so.1": ""}, True),
        ("pass", "optional", {"optional.pth": ""}, True),
    ],
)
def test_a_step_runs_again_if_it_could_have_read_the_changed_package(image, code, name, files, runs_again):
    assert image.runs(code)
    assert not image.runs(code)
    image.install(name, "2", files=files)
    assert image.runs(code) == runs_again


def test_any_step_may_follow_a_search_path_into_the_project(image, monkeypatch):
    monkeypatch.setenv("CPATH", f"/usr/include:{image.project}/include")
    assert image.runs("pass")
    write_files(image.project, {"notes.md": "More."})
    assert not image.runs("pass")
    write_files(image.project, {"include/stdio.h": ""})
    assert image.runs("pass")


def test_nothing_is_kept_from_a_python_that_does_not_log_its_reads(image):
    (image.site / "imgtool.pth").unlink()
    assert image.runs("pass")
    assert json.loads(image.earlier.read_text()) == {}


@pytest.mark.parametrize(
    ("change", "runs_again"),
    [
        (lambda image: write_files(image.project, {"trainer/__init__.py": "EDITED = True"}), False),
        (lambda image: write_files(image.project, {"trainer/kernels.so": "Another build."}), True),
        (lambda image: write_files(image.project, {"trainer/new.py": ""}), True),
        (lambda image: (image.project / "trainer").chmod(0o700), True),
        (lambda image: image.install("other", "2"), True),
    ],
)
def test_the_audit_stands_while_the_names_and_the_files_that_it_opened_are_the_same(image, change, runs_again):
    write_files(image.project, {"trainer/kernels.so": "A build."})

    def runs():
        (image.folder / "results").mkdir()
        memory = reuse.Memory(image.changeable, image.folder / "results")
        if is_new := reuse.recall("audit") is None:
            survey = Survey(Tree())
            survey.add_folder(str(image.project))
            survey.add_folder(str(image.venv))
            reuse.keep_walk("audit", [], survey.tree.reached)
        image.earlier.write_text(memory.close())
        shutil.rmtree(image.folder / "results")
        return is_new

    assert (runs(), runs()) == (True, False)
    change(image)
    assert runs() == runs_again
