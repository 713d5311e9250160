"""The `imports` probe on small wheels, each with one real fault."""

import shutil

import pytest

from helpers import imgtool, run, tiny_wheel, write_files

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_ext", NULL, -1, NULL};
PyMODINIT_FUNC PyInit__ext(void) { return PyModule_Create(&module); }
"""
TORCH = "import types\nTensor = None\nversion = types.SimpleNamespace(cuda='13.0')\n"


@pytest.fixture
def venv(make_venv):
    return make_venv()


@pytest.fixture
def add(venv, uv, tmp_path):
    def install(name, source="", requires=(), version="1", needs=None, files=None):
        """With `needs`, the package has an extension `_ext` that is linked to those libraries."""
        files = {f"{name}/__init__.py": source} if files is None else files
        if needs is not None:
            folder = write_files(tmp_path / "c", {"ext.c": EXTENSION, "empty.c": ""})
            for library in needs:
                run("gcc", "-shared", f"-Wl,-soname,{library}", "empty.c", "-o", library, cwd=folder, check=True)
            include = run(venv / "bin/python", "-c", "import sysconfig; print(sysconfig.get_path('include'))").stdout
            flags = ["-shared", "-fPIC", f"-I{include.strip()}", "-Wl,--no-as-needed"]
            run("gcc", *flags, "ext.c", *needs, "-o", "_ext.so", cwd=folder, check=True)
            files[f"{name}/_ext.abi3.so"] = (folder / "_ext.so").read_bytes()
        wheel = tiny_wheel(tmp_path / "wheels", name, version, requires, files=files)
        uv("pip", "install", "--python", venv, "--no-deps", "--reinstall", wheel)

    return install


@pytest.fixture
def verify(venv, tmp_path):
    def run_probes(*flags):
        probes = ["--probe=imports", "--probe=audit"]
        return imgtool("verify", "--venv", venv, "-C", tmp_path, "--arch=9.0", *probes, "--json", *flags)

    return run_probes


def statuses(result, id="imports.package"):
    return {f["subject"]: f["status"] for f in result.findings(id)}


def test_an_error_an_abort_and_a_hang_are_each_one_finding(add, verify):
    add("healthy")
    add("raises", "raise RuntimeError('its cubins are of another release')")
    add("aborts", "import os; print('fatal: no good', flush=True); os.abort()")
    add("exits", "raise SystemExit(0)")
    add("hangs", "import time; time.sleep(600)")
    result = verify("--timeout=8")
    assert statuses(result) == {"healthy": "pass", **dict.fromkeys(["raises", "aborts", "exits", "hangs"], "fail")}
    for package, words in (("raises", "another release"), ("aborts", "(SIGABRT): fatal: no good"), ("hangs", "hung")):
        assert words in result.finding("imports.package", subject=package)["message"]


def test_a_missing_system_library_is_one_failure_that_names_its_apt_packages(add, verify):
    add("viewer", "from . import _ext", needs=["libavcodec.so.999", "libnuma.so.999"])
    result = verify()
    (failure,) = result.findings(status="fail")
    assert "FFmpeg" in failure["message"]
    assert 'apt = ["ffmpeg", "libnuma999"]' in failure["remedy"]
    assert [f["id"] for f in result.findings(status="warn")] == ["imports.installed"]
    add("viewer", "from . import _ext", needs=[])
    assert verify().status == 0


@pytest.mark.parametrize(
    "source",
    [
        "from . import _ext",
        "try:\n    from . import _ext\nexcept ImportError:\n    _ext = None\n"
        "if not _ext:\n    raise OSError('Could not load')",
        "raise RuntimeError('Found no NVIDIA driver on your system.')",
    ],
)
def test_a_package_that_only_needs_the_driver_is_a_skip(add, verify, source):
    add("encoder", source, needs=["libnvidia-absent.so.1"])
    result = verify()
    assert (result.status, statuses(result)) == (0, {"encoder": "skip"})


def test_a_deep_package_fails_only_through_a_package_that_imports_it(add, verify):
    add("deep", "from . import _ext", needs=["libcudart.so.999"])
    add("plain", "raise ValueError('never imported, since it is neither native nor direct')")
    add("app", "", requires=["deep", "plain"])
    result = verify()
    assert (result.status, statuses(result)) == (0, {"app": "pass", "deep": "warn"})
    add("app", "import deep", requires=["deep", "plain"])
    result = verify()
    assert statuses(result) == {"app": "fail", "deep": "skip"}
    assert "libcudart.so.999, which deep needs" in result.finding("imports.package", subject="app")["message"]


def test_packages_that_need_torch_are_imported_after_it_or_not_at_all(add, verify):
    add("torch", TORCH)
    add("layers", "import sys; sys.modules['torch']", requires=["torch"])
    add("app", requires=["layers"])
    add("clashes", "import os, sys\nif 'torch' in sys.modules:\n    os.abort()")
    assert statuses(verify()) == {"app": "pass", "layers": "pass", "clashes": "warn"}
    add("torch", "raise ImportError('broken')")
    result = verify()
    assert (result.failures(), statuses(result)["layers"]) == ({("imports.torch", None)}, "skip")


def test_running_settles_what_the_audit_could_not(add, verify, venv):
    add("fast", "try:\n    from . import _ext\nexcept ImportError:\n    pass", needs=["libabsent.so.1"])
    add("unused", "", needs=["libabsent.so.1"])
    read = imgtool("audit", venv, "--arch=9.0", "--json").findings("audit.libraries")
    assert [(f["status"], "`imgtool verify`" in f["message"]) for f in read] == [("warn", True)] * 2
    ran = {f["evidence"]["package"]: f["status"] for f in verify().findings("audit.libraries")}
    assert ran == {"fast": "warn", "unused": "skip"}


def test_a_cuda_library_that_only_an_unused_module_needs_is_a_warning(add, verify, venv):
    add("arrays", "from . import _ext", needs=[])
    add("other", needs=["libcudnn.so.8"])
    site = next(venv.glob("lib/*/site-packages"))
    files = {
        "arrays/_ext.abi3.so": (site / "arrays/_ext.abi3.so").read_bytes(),
        "arrays/dnn/_dnn.abi3.so": (site / "other/_ext.abi3.so").read_bytes(),
        "arrays/dnn/__init__.py": "from . import _dnn",
    }
    add("other")
    add("arrays", files={**files, "arrays/__init__.py": "from . import _ext"})
    assert verify().finding("audit.libraries")["status"] == "warn"
    add("arrays", files={**files, "arrays/__init__.py": "from . import _ext, dnn"})
    assert verify().finding("audit.libraries")["status"] == "fail"


def test_the_projects_own_package_and_its_also_and_skip(add, verify, venv, tmp_path):
    project = '[project]\nname = "trainer"\nversion = "1"\ndependencies = ["lib"]\n'
    files = {
        "trainer/__init__.py": "import absent_module",
        "train.py": "raise SystemExit('a script')",
        "extra.py": "1/0",
    }
    write_files(tmp_path, {"pyproject.toml": project, **files})
    add("trainer", requires=["lib"], files={"trainer.pth": f"{tmp_path}\n"})
    (next(venv.glob("lib/*/site-packages/trainer-1.dist-info")) / "direct_url.json").write_text(
        '{"url": "file:///", "dir_info": {"editable": true}}'
    )
    add("lib", "raise ValueError")
    add("leftover", "raise ValueError")
    result = verify()
    assert statuses(result) == {"trainer": "fail", "lib": "fail"}
    assert "`absent_module`" in result.finding("imports.package", subject="trainer")["remedy"]

    write_files(tmp_path, {"trainer/__init__.py": "", "imgtool.toml": '[imports]\nalso = ["extra"]\nskip = ["lib"]'})
    result = verify()
    assert statuses(result) == {"trainer": "pass", "lib": "skip"}
    assert statuses(result, "imports.module") == {"extra": "fail"}


def test_modules_are_found_in_namespaces_and_stray_ones_are_not_imported(add, verify):
    add("odd-name", files={"space/inner/__init__.py": "", "tests/__init__.py": "1/0", "setup.py": "1/0"})
    add("ring_a", "1/0", requires=["ring-b"])
    add("ring_b", requires=["ring-a"])
    result = verify()
    assert result.finding("imports.package", subject="odd-name")["evidence"]["modules"] == ["space.inner"]
    assert statuses(result) == {"odd-name": "pass", "ring-a": "fail", "ring-b": "pass"}


def test_an_unmet_requirement_fails_unless_the_project_overrides_it(add, verify, tmp_path):
    add("jit", requires=["arrays<2.3,>=1.24", "absent; sys_platform == 'win32'", "absent; extra == 'gpu'"])
    add("arrays", version="2.3.2")
    assert "jit 1 requires arrays<2.3,>=1.24" in verify().finding("imports.requirements", status="fail")["message"]
    write_files(tmp_path, {"pyproject.toml": '[tool.uv]\noverride-dependencies = ["arrays==2.3.2"]'})
    assert statuses(verify(), "imports.requirements") == {"arrays": "warn"}
    add("arrays", version="2.2.6")
    assert verify().finding("imports.requirements")["status"] == "pass"


def test_a_mismatch_among_a_bases_own_packages_is_only_a_warning(add, verify, venv, tmp_path):
    metadata = "Metadata-Version: 2.1\nName: vendor\nVersion: 1\nRequires-Dist: absent\n"
    base = write_files(tmp_path / "base", {"vendor-1.dist-info/METADATA": metadata})
    add("app", requires=["vendor"], files={"app.py": "", "base.pth": f"{base}\n"})
    assert statuses(verify(), "imports.requirements") == {"absent": "warn"}
