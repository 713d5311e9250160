"""What a package really loads decides how the audit judges its libraries."""

import base64
import hashlib
import shutil

import pytest

from helpers import imgtool
from imgprobe.audit.settlement import settle
from imgprobe.findings import Finding
from small_image import EXTENSION, SITE

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

NEEDS_WANTED = "int wanted(void); int PyInit_ext(void) { return wanted(); }"
WANTED = "int wanted(void) { return 1; }"


def install(image, name, files, version="1"):
    """Writes the files as an installer would, over whatever is there."""
    rows = []
    for path, text in files.items():
        image.write(f"{SITE}/{path}", text)
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        rows.append(f"{path},sha256={digest},{len(text)}")
    image.package(name, *rows, version=version)


@pytest.fixture
def torch(image):
    shutil.rmtree(image / f"{SITE}/torch-1.dist-info")
    image.package("torch", "torch/lib/libtorch_cpu.so", version="2.11.0")
    return image.library(f"{SITE}/torch/lib/libtorch_cpu.so", WANTED)


def test_of_one_library_for_each_torch_only_the_matching_one_counts(image, torch):
    def addon(version, symbol):
        image.library(
            f"{SITE}/pkg/libaddon_torch{version}.so", f"int {symbol}(); int f() {{ return {symbol}(); }}", [torch]
        )

    image.package("pkg", *(f"pkg/libaddon_torch{version}.so" for version in (28, 29, 211)))
    addon(28, "gone")
    addon(29, "gone")
    assert image.faults() == {"symbols": "warn"}
    assert "`imgtool verify`" in image.findings()[0].message
    addon(211, "wanted")
    assert image.faults() == {}
    addon(29, "wanted")
    addon(211, "gone")
    assert image.faults() == {"symbols": "fail"}


@pytest.mark.parametrize(("pages", "warns"), [(1, True), (4, True), (16, False)])
def test_an_arm_jemalloc_must_accept_pages_of_64_kb(image, pages, warns):
    # mov w0, #30; bl sysconf; cmn x0, #1; cmp x0, #PAGES, lsl #12
    words = ", ".join(map(str, (0x528003C0, 0x94000000, 0xB100041F, 0xF140001F | pages << 10)))
    source = f'const char said[] = "<jemalloc>: Unsupported system page size"; __asm__(".text; .long {words}");'
    library = image / image.library(f"{SITE}/pkg/ext.so", source)
    content = library.read_bytes()
    library.write_bytes(content[:18] + (183).to_bytes(2, "little") + content[20:])
    image.package("pkg", "pkg/ext.so")
    assert image.faults().get("page-size") == ("warn" if warns else None)


def test_an_extension_may_use_what_python_has_loaded(image):
    image.library(f"{SITE}/pkg/ext.so", NEEDS_WANTED)
    assert image.faults() == {"symbols": "fail"}
    image.library("/usr/lib/libm.so.6", WANTED)
    assert image.faults() == {}


def test_the_venvs_torch_is_loaded_before_another_on_the_library_path(image, torch):
    image.library(f"{SITE}/pkg/ext.so", NEEDS_WANTED, [torch])
    image.library("/opt/base/libtorch_cpu.so")
    image.env["LD_LIBRARY_PATH"] = "/opt/base"
    assert image.faults() == {}
    image.library(torch)
    assert image.faults() == {"symbols": "fail"}


@pytest.mark.parametrize(
    ("name", "source", "status"),
    [
        ("_extra", "from . import _extra", "fail"),
        ("_extra", "try:\n    from . import _extra\nexcept ImportError:\n    pass", "warn"),
        ("_extra", "", "warn"),
        ("_C", "try:\n    from . import _C\nexcept ImportError:\n    pass", "fail"),
    ],
    ids=["always imported", "guarded", "never named", "the main library"],
)
def test_a_broken_library_fails_unless_it_is_an_optional_part(image, name, source, status):
    image.library(f"{SITE}/pkg/_core.so")
    image.library(f"{SITE}/pkg/{name}.so", EXTENSION, ["libcudart.so.12"])
    image.write(f"{SITE}/pkg/__init__.py", source)
    image.package("pkg", "pkg/__init__.py", "pkg/_core.so", f"pkg/{name}.so")
    assert image.faults() == {"libraries": status}


@pytest.mark.parametrize(
    ("file", "source", "status"),
    [
        ("_extra.cpython-313-x86_64-linux-gnu.so", "def feature():\n    import torch._extra", "warn"),
        ("_extra.abi3.so", "try:\n    import torch._extra\nexcept ImportError:\n    pass", "warn"),
        ("_extra.abi3.so", "import torch._extra", "fail"),
        ("lib/libextra.so", "def feature():\n    load('libextra.so')", "fail"),
    ],
    ids=["imported by a function", "guarded", "always imported", "not a module"],
)
def test_only_a_side_module_of_torch_may_lack_a_cuda_library(image, file, source, status):
    image.library(f"{SITE}/torch/_C.abi3.so")
    image.library(f"{SITE}/torch/{file}", EXTENSION, ["libnccl_extra.so.0"])
    image.write(f"{SITE}/torch/feature.py", source)
    image.package("torch", "torch/feature.py", "torch/_C.abi3.so", f"torch/{file}")
    assert image.faults() == {"libraries": status}
    for venv, imported, settled in (
        ("/opt/venv", "pass", "skip" if status == "warn" else "fail"),
        ("/opt/venv", "fail", status),
        ("/opt/other", "pass", status),
    ):
        step = Finding("imports.torch", imported, None, "ran", venv, "Importing torch.", "Reinstall it.")
        assert settle([*image.findings(), step])[0].status == settled
    image.library(f"{SITE}/torch/_C.abi3.so", EXTENSION, ["libcudart.so.13"])
    assert any(f.status == "fail" and "/_C." in f.subject for f in image.findings())


def test_an_nvidia_wheels_guarded_module_fails_if_it_has_no_other_main_library(image):
    image.library(f"{SITE}/pkg/libhelper.so")
    image.library(f"{SITE}/pkg/_compiled.abi3.so", EXTENSION, ["libcudart.so.12"])
    image.write(f"{SITE}/pkg/__init__.py", "import_module('._compiled', __name__)")
    image.package("nvidia_pkg", "pkg/__init__.py", "pkg/libhelper.so", "pkg/_compiled.abi3.so")
    assert image.faults() == {"libraries": "fail"}


def test_an_optional_library_does_not_hide_a_missing_cuda_library(image):
    image.library(f"{SITE}/pkg/ext.so", EXTENSION, ["libmlx5.so.1", "libcudart.so.12"])
    assert image.faults() == {"libraries": "fail"}


def test_one_missing_system_package_is_one_warning(image):
    names = [f"pkg/libdecoder{major}.so" for major in (4, 5, 6)]
    for major, name in enumerate(names, 58):
        image.library(f"{SITE}/{name}", needs=[f"libavcodec.so.{major}"])
    image.package("pkg", *names)
    (finding,) = image.findings()
    assert (finding.status, "FFmpeg" in finding.message, "ffmpeg" in finding.remedy) == ("warn", True, True)
    image.library("/usr/lib/libavcodec.so.60")
    assert image.faults() == {}


def test_a_missing_symbol_names_the_library_that_should_have_it_and_who_pins_that(image):
    nccl = image.library(f"{SITE}/nvidia/nccl/lib/libnccl.so.2")
    image.library("/usr/lib/libibverbs.so.1")
    image.package("nvidia_nccl_cu13", "nvidia/nccl/lib/libnccl.so.2", version="2.27.7")
    pin = "Requires-Dist: nvidia-nccl-cu13==2.27.7"
    image.write(f"{SITE}/torch-1.dist-info/METADATA", f"Requires-Dist: nvidia-nccl-cu13<2; extra == 'tests'\n{pin}\n")
    image.library(f"{SITE}/pkg/ext.so", NEEDS_WANTED.replace("wanted", "ncclDevCommCreate"), [nccl])
    (finding,) = image.findings()
    assert "libnccl.so.2 should define it" in finding.message
    assert "torch 1 pins it (nvidia-nccl-cu13==2.27.7)" in finding.remedy


def test_a_stray_file_that_two_wheels_ship_is_no_fault_unless_it_is_imported(image):
    for name in ("one", "two"):
        install(image, name, {f"{name}/__init__.py": "", "build_backend.py": name, "helpers.py": name, "LICENSE": name})
    assert image.faults() == {}
    install(image, "one", {"one/__init__.py": "import helpers", "helpers.py": "one"})
    assert image.faults() == {"overwrite": "warn"}


def test_overlapping_wheels_are_judged_by_the_bytes_on_disk(image):
    image.package("nvidia_cuda_runtime", version="13.0.96")
    files = ("dsl/a.py", "dsl/b.py")
    install(image, "dsl_base", dict.fromkeys(files, "base"))
    install(image, "dsl_cu13", dict.fromkeys(files, "cu13"))
    assert image.faults() == {}
    image.write(f"{SITE}/dsl/a.py", "base")
    assert image.faults() == {"overwrite": "fail"}
    image.write(f"{SITE}/dsl/b.py", "base")
    assert image.faults() == {"overwrite": "warn"}
    shutil.rmtree(image / f"{SITE}/dsl_base-1.dist-info")
    install(image, "dsl_cu12", dict.fromkeys(files, "cu12"))
    assert image.faults() == {"overwrite": "fail"}


def test_nccl_without_the_infiniband_library(image):
    image.library(f"{SITE}/nvidia/nccl/lib/libnccl.so.2")
    assert image.faults() == {"opened": "warn"}
    assert "libibverbs1" in image.findings()[0].remedy
    image.library("/usr/lib/libibverbs.so.1")
    assert image.faults() == {}


def test_a_system_nccl_matters_only_if_torch_would_load_it(image):
    nccl = image.library(f"{SITE}/nvidia/nccl/lib/libnccl.so.2")
    flags = ["-Wl,--enable-new-dtags,-rpath,$ORIGIN/../../nvidia/nccl/lib"]
    image.library(f"{SITE}/torch/lib/libtorch_cuda.so", needs=[nccl], flags=flags)
    image.library("/usr/lib/libnccl.so.2")
    image.library("/usr/lib/libibverbs.so.1")
    assert image.faults() == {}
    image.env["LD_LIBRARY_PATH"] = "/usr/lib"
    assert image.faults() == {"mixed": "fail"}


def test_a_part_that_the_wheels_cudnn_lacks_and_the_systems_supplies(image):
    engine = "libcudnn_engines_tensor_ir.so"
    flags = ["-Wl,--enable-new-dtags,-rpath,$ORIGIN"]
    image.library(f"{SITE}/nvidia/cudnn/lib/libcudnn.so.9", f'const char *part = "{engine}";', flags=flags)
    image.library("/usr/lib/libcudnn_never_opened.so.9")
    assert image.faults() == {}
    image.library(f"/usr/lib/{engine}.9")
    assert image.faults() == {"mixed": "fail"}
    image.library(f"{SITE}/nvidia/cudnn/lib/{engine}.9")
    assert image.faults() == {}


def test_cuda_libraries_that_are_opened_by_name(image):
    def opens(*names):
        calls = "".join(f'dlopen("{name}", 2);' for name in names)
        image.library(f"{SITE}/pkg/ext.so", f"void *dlopen(const char *, int); void f(void) {{ {calls} }}")

    image.library("/usr/lib/libc.so.6", "void dlopen(void) {}")
    image.library(f"{SITE}/nvidia/cu13/lib/libcudart.so.13")
    image.env["LD_LIBRARY_PATH"] = f"{SITE}/nvidia/cu13/lib"
    opens("libcudart.so.12")
    assert "the venv has libcudart.so.13" in image.findings()[0].message
    opens("libcudart.so.")
    assert image.faults() == {}
    opens("libcudart.so.12", "libcudart.so.13")
    assert image.faults() == {}
    image.library("/usr/lib/libcudart.so.12")
    assert image.faults() == {"opened": "warn"}


def test_a_folder_of_arm_packages_suits_a_grace_system(image):
    path = image / image.library("/wheel/pkg/ext.so", EXTENSION, ["libstdc++.so.6"])
    image.write("/wheel/pkg-1.dist-info/RECORD", "pkg/ext.so,,")

    def failures(machine, target):
        path.write_bytes(path.read_bytes()[:18] + bytes([machine]) + path.read_bytes()[19:])
        return imgtool("audit", image / "wheel", "--arch", target, "--json").failures()

    assert failures(183, "gh200") == set()
    assert failures(62, "gh200") == {("audit.cpu", None)}


def test_a_cpu_variant_is_no_substitute_and_another_vendors_is_no_fault(image):
    image.package("pkg", *(f"pkg/_ops_{kind}.so" for kind in ("cpu", "cuda", "rocm")))
    image.library(f"{SITE}/pkg/_ops_cpu.so")
    image.library(f"{SITE}/pkg/_ops_rocm.so", needs=["libamdhip64.so.6"])
    image.library(f"{SITE}/pkg/_ops_cuda.so", needs=["libcudart.so.12"])
    assert image.faults() == {"libraries": "fail"}
    image.library(f"{SITE}/pkg/_ops_cuda.so")
    assert image.faults() == {}
