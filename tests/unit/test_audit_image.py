"""Each fault is made in a small image's files with a real compiler, seen, fixed, and seen to go."""

import shutil

import pytest

from imgprobe import arch
from imgprobe.audit.run import audit_paths
from imgprobe.binaries import binary
from small_image import EXTENSION, SITE

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def test_two_wheels_that_write_different_bytes_to_one_path(image):
    image.package("nvidia_nccl_cu12", "nvidia/nccl/lib/libnccl.so.2,sha256=old,1")
    image.package("nvidia_nccl_cu13", "nvidia/nccl/lib/libnccl.so.2,sha256=new,1")
    assert image.faults() == {"overwrite": "fail"}
    assert "nvidia-nccl-cu12 1 and nvidia-nccl-cu13 1" in image.findings()[0].message
    image.package("nvidia_nccl_cu12", "nvidia/nccl/lib/libnccl.so.2,sha256=new,1")
    assert image.faults() == {}


def test_a_driver_too_old_for_the_toolkit(image):
    image.package("nvidia_cuda_runtime", version="13.0.96")
    assert image.faults((570, 26)) == {"driver": "fail"}
    assert image.faults((580, 65)) == {}


def test_a_library_that_needs_an_absent_cuda_major(image):
    image.library(f"{SITE}/nvidia/cuda_runtime/lib/libcudart.so.12")
    image.library(f"{SITE}/pkg/ext.so", EXTENSION, ["libcudart.so.13"])
    assert image.faults() == {"libraries": "fail"}
    assert "The venv has libcudart.so.12" in image.findings()[0].message
    image.library(f"{SITE}/pkg/ext.so", EXTENSION, ["libcudart.so.12"])
    assert image.faults() == {}


def test_libraries_are_found_by_runpath_by_the_library_path_and_through_the_images_own_links(image):
    image.library("/opt/vendor/real/libcudart.so.13")
    image.link("/opt/vendor/lib", "/opt/vendor/real")
    image.library(f"{SITE}/pkg/ext.so", EXTENSION, ["libcudart.so.13"])
    assert image.faults() == {"libraries": "fail"}
    image.env["LD_LIBRARY_PATH"] = "/opt/vendor/lib"
    assert image.faults() == {}
    del image.env["LD_LIBRARY_PATH"]
    image.library(
        f"{SITE}/pkg/ext.so", EXTENSION, ["libcudart.so.13"], ["-Wl,-rpath,$ORIGIN/../../../../../vendor/lib"]
    )
    assert image.faults() == {}


def test_an_undefined_symbol(image):
    torch = image.library(f"{SITE}/torch/lib/libtorch_cpu.so", "int other(void) { return 1; }")
    image.library(f"{SITE}/pkg/ext.so", "int wanted(void); int PyInit_ext(void) { return wanted(); }", [torch])
    assert image.faults() == {"symbols": "fail"}
    assert image.findings()[0].evidence == {"undefined": ["wanted"]}
    image.library(torch, "int wanted(void) { return 1; }")
    assert image.faults() == {}


def test_an_older_library_of_the_same_name_that_is_found_first(image):
    new = image.library(f"{SITE}/nvidia/cu13/lib/libcudart.so.13", "int wanted(void) { return 1; }")
    image.library(f"{SITE}/pkg/ext.so", "int wanted(void); int PyInit_ext(void) { return wanted(); }", [new])
    image.library("/usr/local/cuda/lib64/libcudart.so.13")
    assert image.faults() == {}
    image.env["LD_LIBRARY_PATH"] = "/usr/local/cuda/lib64"
    assert image.faults() == {"symbols": "fail"}


def test_a_wheel_for_a_newer_glibc(image):
    def libc(version):
        image.write("/versions", f"{version} {{ global: f; }};")
        return image.library(
            "/usr/lib/libc.so.6", "int f(void) { return 1; }", flags=[f"-Wl,--version-script={image / 'versions'}"]
        )

    image.library(f"{SITE}/pkg/ext.so", "int f(void); int PyInit_ext(void) { return f(); }", [libc("GLIBC_2.39")])
    libc("GLIBC_2.28")
    assert image.faults() == {"glibc": "fail"}
    libc("GLIBC_2.39")
    assert image.faults() == {}


def test_a_wheel_for_another_cpu(image):
    path = image / image.library(f"{SITE}/pkg/ext.so", EXTENSION)
    image.package("pkg", "pkg/ext.so", "pkg/own.so")
    path.write_bytes(path.read_bytes()[:18] + b"\x15" + path.read_bytes()[19:])
    assert image.faults() == {"cpu": "fail"}
    image.library(f"{SITE}/pkg/own.so")
    assert image.faults() == {}


def test_cudnn_half_from_the_wheel_and_half_from_the_system(image):
    for folder in (f"{SITE}/nvidia/cudnn/lib", "/usr/local/cuda/lib64"):
        for name in ("libcudnn.so.9", "libcudnn_ops.so.9"):
            image.library(f"{folder}/{name}", flags=["-Wl,--enable-new-dtags,-rpath,$ORIGIN"])
    image.env["LD_LIBRARY_PATH"] = "/usr/local/cuda/lib64"
    assert image.faults() == {"mixed": "fail"}
    image.env["LD_LIBRARY_PATH"] = f"{SITE}/nvidia/cudnn/lib:/usr/local/cuda/lib64"
    assert image.faults() == {}


def test_a_stub_or_empty_driver_on_the_search_path(image):
    image.library("/usr/local/cuda/lib64/stubs/libcuda.so")
    assert image.faults() == {}
    image.env["LD_LIBRARY_PATH"] = "/usr/local/cuda/lib64/stubs"
    assert image.faults() == {"driver-stub": "fail"}
    del image.env["LD_LIBRARY_PATH"]
    image.write("/usr/lib/libcuda.so.1", "")
    assert image.faults() == {"driver-stub": "fail"}
    (image / "/usr/lib/libcuda.so.1").unlink()
    assert image.faults() == {}


def test_cuda_compat_that_hides_a_newer_driver(image):
    image.link("/usr/local/cuda/compat/libcuda.so.1", image.library("/usr/local/cuda/compat/libcuda.so.575.57.08"))
    image.write("/etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf")
    image.write("/etc/ld.so.conf.d/00-compat.conf", "/usr/local/cuda/compat")
    assert [image.faults(driver) for driver in (None, (580,), (570,))] == [
        {"cuda-compat": "warn"},
        {"cuda-compat": "fail"},
        {},
    ]
    (image / "/etc/ld.so.conf.d/00-compat.conf").unlink()
    assert image.faults((580,)) == {}


def test_an_nccl_plugin_off_the_search_path(image):
    image.library("/opt/aws-ofi-nccl/lib/libnccl-net.so")
    assert image.faults() == {"nccl-plugin": "warn"}
    image.write("/etc/ld.so.conf", "/opt/aws-ofi-nccl/lib")
    assert image.faults() == {}


@pytest.mark.parametrize("link", ["/opt/venv/bin/python", f"{SITE}/torch/__init__.py"])
def test_a_venv_that_leads_under_root_or_nowhere(image, link):
    image.write("/root/.cache/uv/file", "")
    image.link(link, "/root/.cache/uv/file")
    assert image.faults() == {"root-only": "warn"}
    (image / "/root/.cache").rename(image / "/opt/cache")
    assert image.faults() == {"dangling": "fail"}
    image.link(link, "/opt/cache/uv/file")
    assert image.faults() == {}
    (image / "/opt/cache").chmod(0o700)
    assert image.faults() == {"root-only": "warn"}


def test_a_torchrun_of_another_python(image):
    image.write("/usr/bin/torchrun", "#!/usr/bin/python3\n")
    assert image.faults() == {"torchrun": "fail"}
    image.write("/opt/venv/bin/torchrun", "#!/opt/venv/bin/python\n")
    assert image.faults() == {}


@pytest.mark.parametrize("variable", ["NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"])
def test_variables_that_enroot_needs(image, variable):
    assert image.faults() == {}
    del image.env[variable]
    assert image.faults() == {"enroot": "warn"}


def test_set_up_that_lives_only_in_the_entrypoint(image):
    image.entrypoint = ["/entry.sh"]
    image.write("/entry.sh", '. /opt/venv/bin/activate\nexec "$@"')
    assert image.faults() == {"entrypoint": "warn"}
    image.write("/entry.sh", 'echo welcome\nexec "$@"')
    assert image.faults() == {}


def test_an_unreadable_file_is_a_finding(image, monkeypatch):
    image.library(f"{SITE}/pkg/ext.so")

    def refuse(path, name, linking):
        raise PermissionError(13, "Permission denied")

    # Root can read anything, so the refusal is staged.
    monkeypatch.setattr(binary, "read", refuse)
    assert f"{SITE}/pkg/ext.so" in [f.subject for f in image.findings() if f.id == "audit.unreadable"]


@pytest.mark.parametrize(
    ("needs", "source"),
    [
        (["libcuda.so.1"], "int cuInit(int); int PyInit_ext(void) { return cuInit(0); }"),
        (["libtorch_cpu.so"], "int at(void), PyErr_Clear(void); int PyInit_ext(void) { return at() + PyErr_Clear(); }"),
        (["libmpi.so.40", "libucp.so.0", "libibverbs.so.1"], "int MPI_Init(void); int f(void) { return MPI_Init(); }"),
    ],
    ids=["no driver", "torch not yet imported", "optional plugin"],
)
def test_false_alarms(image, needs, source):
    image.library(f"{SITE}/torch/lib/libtorch_cpu.so", "int at(void) { return 1; }")
    image.library(f"{SITE}/pkg/ext.so", source, needs)
    assert image.faults() == {}


def test_cu12_and_cu13_parts_side_by_side_are_no_alarm(image):
    image.library(f"{SITE}/nvidia/cu13/lib/libcudart.so.13")
    image.library(f"{SITE}/pkg/cu12/ext.so", EXTENSION, ["libcudart.so.12"])
    image.package("pkg", "pkg/cu12/ext.so", "pkg/cu13/ext.so")
    assert image.faults() == {"libraries": "fail"}
    image.library(f"{SITE}/pkg/cu13/ext.so", EXTENSION, ["libcudart.so.13"])
    assert image.faults() == {}


def test_a_linked_venv_is_judged_and_the_cache_behind_it_is_not(image):
    image.library(f"{SITE}/nvidia/cu13/lib/libcudart.so.13")
    for name, needs in (("used", "libcudart.so.13"), ("unused", "libcudart.so.12")):
        image.library(f"/opt/uv/archive-v0/{name}/pkg/ext.so", EXTENSION, [needs])
        image.write(f"/opt/uv/archive-v0/{name}/pkg-1.dist-info/RECORD", "pkg/ext.so,,")
    image.link(f"{SITE}/pkg/ext.so", "/opt/uv/archive-v0/used/pkg/ext.so")
    assert image.faults() == {}
    image.link(f"{SITE}/pkg/ext.so", "/opt/uv/archive-v0/unused/pkg/ext.so")
    assert image.faults() == {"libraries": "fail"}


def test_a_venv_of_this_machine_may_use_its_base_pythons_torch(image):
    image.library("/usr/lib/python3.13/site-packages/torch/lib/libtorch_cpu.so")
    image.write("/usr/lib/python3.13/site-packages/torch-1.dist-info/RECORD", "")
    image.library(f"{SITE}/pkg/ext.so", EXTENSION, ["libtorch_cpu.so"])
    for sees, expected in (("true", False), ("false", True)):
        image.write("/opt/venv/pyvenv.cfg", f"home = {image / 'usr/bin'}\ninclude-system-site-packages = {sees}")
        found = audit_paths([str(image / "opt/venv")], arch.parse("9.0").gpus)
        assert any(finding.id == "audit.libraries" for finding in found) == expected
