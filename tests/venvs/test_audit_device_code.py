"""The device-code audit, on what real compilers make and on public wheels."""

import re
import shutil
import struct
import sys
import urllib.request
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ALL, imgtool, run, tiny_wheel, uv_project, write_files
from imgprobe import arch
from imgprobe.audit import coverage, wheel
from imgprobe.audit.run import audit_image, audit_paths
from imgprobe.binaries import binary, fatbin
from imgprobe.binaries.elf import ByteSource, Corrupt
from imgtool.config import pyproject
from imgtool.config.platforms import AMD64
from imgtool.locks import Target
from imgtool.locks.uv_lock import Lockfile

pytestmark = pytest.mark.wheels

GPUS = arch.parse(ALL).gpus
KERNEL = "__global__ void NAME(float *x) { x[threadIdx.x] *= 2; }"
# What each kind of code gets on 9.0, 10.0 and 10.3.
TABLE = {
    "sm_90": ("native", "missing", "missing"),
    "sm_90a": ("native", "missing", "missing"),
    "sm_100": ("missing", "native", "compatible"),
    "sm_100a": ("missing", "native", "missing"),
    "sm_100f": ("missing", "native", "family"),
    "sm_103": ("missing", "missing", "native"),
    "sm_103a": ("missing", "missing", "native"),
    "compute_90": ("ptx-only", "ptx-only", "ptx-only"),
    "compute_100a": ("missing", "ptx-only", "missing"),
}


@pytest.fixture(scope="module")
def tools(uv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toolkit")
    wheels = ["cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.2.2", "triton==3.9.0"]
    uv("pip", "install", "--python", sys.executable, "--target", folder, *wheels)
    return folder / "nvidia/cu13/bin/nvcc", folder / "triton/backends/nvidia/bin/cuobjdump"


@pytest.fixture(scope="module")
def make(tools, tmp_path_factory):
    """A library with a fatbin for each text, which lists the codes that it holds."""
    folder, objects = tmp_path_factory.mktemp("made"), {}

    def compile_once(codes, flags, source):
        if (codes, flags, source) not in objects:
            stem = folder / f"k{len(objects)}"
            stem.with_suffix(".cu").write_text(source.replace("NAME", stem.name))
            targets = [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes.split()]
            run(tools[0], stem.with_suffix(".cu"), *targets, "-Xcompiler=-fPIC", *flags, "-o", stem, check=True)
            objects[codes, flags, source] = stem
        return objects[codes, flags, source]

    def library(*fatbins, flags=(), source=KERNEL):
        if "-cubin" in flags or "-fatbin" in flags:
            return compile_once(fatbins[0], flags, source)
        parts = [compile_once(codes, ("-c", *flags), source) for codes in fatbins]
        path = folder / f"lib{'-'.join(part.name for part in parts)}.so"
        run("gcc", "-shared", *parts, "-o", path, check=True)
        return path

    return library


def verdicts(path, driver=None):
    found = {f.arch: f for f in audit_paths([str(path)], GPUS, driver) if f.id == "audit.device-code"}
    return tuple(found[gpu.arch].evidence["verdict"] for gpu in GPUS)


def on_b300(path):
    (finding,) = [f for f in audit_paths([str(path)], GPUS[2:]) if f.id == "audit.device-code"]
    return finding.status, finding.evidence["verdict"]


def installed(folder, package, library, marker=None):
    files = {f"{package}-1.dist-info/RECORD": f"{package}/lib.so,,", f"{package}/__init__.py": ""}
    site = write_files(
        folder / "site-packages", {**files, **({f"{package}-1.dist-info/imgtool.json": marker} if marker else {})}
    )
    shutil.copy(library, site / package / "lib.so")
    return folder


@pytest.mark.parametrize("packing", ["--compress-mode=none", "-Xfatbin=-compress-all"])
@pytest.mark.parametrize("code", TABLE)
def test_the_compatibility_table_and_cuobjdumps_list(make, tools, code, packing):
    library = make(code, flags=(packing,))
    assert verdicts(library) == TABLE[code]
    listed = re.findall(r"(ELF|PTX) file.*sm_(\d+a?)", run(tools[1], "-lelf", "-lptx", library).stdout)
    (found,) = binary.read(str(library), library.name, False).fatbins
    # cuobjdump prints a family's code as plain.
    assert [("PTX" if c.ptx else "ELF", f"{c.capability}{c.variant.strip('f')}") for c in found.codes] == listed


@pytest.mark.parametrize(
    ("fatbins", "status", "verdict"),
    [
        (["sm_100", "sm_100a"], "fail", "stranded"),
        (["sm_100f", "sm_100a"], "warn", "stranded"),
        (["sm_100", "sm_90 sm_100a sm_103a"], "pass", "native"),
        (["sm_100", "sm_90 sm_103a", "sm_90a"], "pass", "native"),
        (["sm_103", "sm_90 sm_100a"], "fail", "hole"),
        (["sm_100 sm_100a"], "warn", "generic"),
    ],
)
def test_libraries_of_several_fatbins_on_b300(make, fatbins, status, verdict):
    assert on_b300(make(*fatbins)) == (status, verdict)


def test_every_fatbin_must_load_in_torch_te_and_what_imgtool_built(make, tmp_path):
    library = make("sm_100", "sm_90a")
    assert on_b300(installed(tmp_path / "a", "other", library)) == ("pass", "compatible")
    assert on_b300(installed(tmp_path / "b", "torch", library)) == ("fail", "partial")
    assert on_b300(installed(tmp_path / "c", "other", library, "{}")) == ("fail", "partial")
    assert on_b300(installed(tmp_path / "d", "torch", make("sm_100"))) == ("pass", "compatible")


def test_a_warning_that_is_expected_of_cublas_passes_and_a_failure_does_not(make, tmp_path):
    assert on_b300(installed(tmp_path / "a", "nvidia_cublas", make("sm_100f", "sm_100a"))) == ("pass", "stranded")
    assert on_b300(installed(tmp_path / "b", "nvidia_cublas", make("sm_100", "sm_100a"))) == ("fail", "stranded")


def test_a_source_build_that_ignored_the_targets_or_compiled_for_none(make, tmp_path):
    assert on_b300(installed(tmp_path / "a", "own", make("compute_90"), "{}")) == ("fail", "ptx-only")
    for library, expected in (("/bin/true", 1), (make("sm_103"), 0)):
        found = audit_paths([str(installed(tmp_path / f"b{expected}", "own", library, '{"cuda_sources": true}'))], GPUS)
        assert sum(finding.id == "audit.source-build" for finding in found) == expected


def test_ptx_newer_than_the_driver_does_not_load(make):
    assert verdicts(make("compute_90"), (575,)) == ("missing",) * 3
    assert verdicts(make("compute_90"), (595, 45)) == ("ptx-only",) * 3


@pytest.mark.parametrize("packing", ["--compress-mode=none", "--compress-mode=speed", "-Xfatbin=-compress-all"])
def test_a_library_with_no_kernel_is_a_skip(make, packing):
    assert on_b300(make("sm_90 compute_100a", flags=(packing,), source="int NAME;")) == ("skip", "empty")
    assert on_b300(make("sm_90 compute_100a", flags=(packing,))) == ("fail", "missing")


def test_bare_cubins_and_fatbins_in_data_sections(make, tools, tmp_path):
    for code in ("sm_90a", "sm_100", "sm_100a"):
        assert verdicts(make(code, flags=("-cubin",))) == TABLE[code]
    cache = tmp_path / "cache"
    cache.mkdir()
    assert on_b300(shutil.copy(make("sm_100a", flags=("-cubin",)), cache / "a.cubin")) == ("fail", "missing")
    assert on_b300(cache) == ("warn", "missing")
    shutil.copy(make("sm_100", flags=("-cubin",)), cache / "b.cubin")
    assert on_b300(cache) == ("pass", "compatible")
    # One lies across the boundary between two reads, and the magic number also stands alone before it.
    embedded = make("sm_100a", flags=("-fatbin",))
    source = f'.section .rodata\n.quad 0x00100001ba55ed50, 99\n.zero {2**18 - 20}\n.incbin "{embedded}"\n'
    run("gcc", "-shared", write_files(tmp_path, {"a.s": source}) / "a.s", "-o", tmp_path / "lib.so", check=True)
    assert verdicts(tmp_path / "lib.so") == TABLE["sm_100a"]
    assert "sm_100" not in run(tools[1], "-lelf", tmp_path / "lib.so").stdout


def test_a_file_with_many_names_is_read_and_reported_once(make, tmp_path, monkeypatch):
    library = shutil.copy(make("sm_90"), tmp_path / "lib.so.1")
    (tmp_path / "lib.so").symlink_to(library)
    (tmp_path / "hard.so").hardlink_to(library)
    reads, read = [], binary.read
    monkeypatch.setattr(binary, "read", lambda path, name, linking: reads.append(path) or read(path, name, linking))
    assert len(audit_paths([str(tmp_path)], GPUS[:1])) == 1
    assert len([path for path in reads if path.startswith(str(tmp_path))]) == 1


def test_the_table_for_people_a_waiver_and_finding_nothing(make, tmp_path):
    installed(installed(tmp_path, "good", make("sm_90 sm_100")), "bad", make("sm_90 sm_100a"))
    result = imgtool("audit", tmp_path, "--arch", ALL)
    assert result.status == 1
    assert [line.split("  ")[0] for line in result.stdout.splitlines()[1:3]] == ["bad", "1 other library"]
    assert "It contains sm_90, sm_100a." in result.stdout

    write_files(
        tmp_path, {"imgtool.toml": '[[waive]]\nid = "audit.device-code"\nsubject = "*/bad/*"\nreason = "Unused."'}
    )
    waived = imgtool("audit", ".", "--arch", ALL, cwd=tmp_path)
    assert (waived.status, "Unused." in waived.stdout) == (0, True)
    assert "No device code was found" in imgtool("audit", "/bin/true", "--arch=9.0").stdout


def test_bad_files_are_findings_and_the_audit_goes_on(make, tmp_path, monkeypatch):
    good = make("sm_90").read_bytes()
    size = good.index(fatbin.MAGIC) + 8
    bad = {
        "truncated.so": good[: len(good) // 2],
        "absurd.so": good[:size] + struct.pack("<Q", 2**63) + good[size + 8 :],
        "sections.so": good[:60] + b"\xff\xff" + good[62:],
        "empty.abi3.so": b"",
        "cut.fatbin": fatbin.MAGIC + b"\x40",
        "broken-1-py3-none-any.whl": b"PK\3\4 and no more",
    }
    for name, data in {**bad, "good.so": good}.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "loop.so").symlink_to("loop.so")
    (tmp_path / "folder").symlink_to(".")
    run("mkfifo", tmp_path / "pipe.so", check=True)
    (tmp_path / ("deep/" * 202)).mkdir(parents=True)
    inner = tiny_wheel(tmp_path, "inner", files={"cut.so": good[:99], "huge.so": good + bytes(99999), "good.so": good})
    monkeypatch.setattr(wheel, "LARGEST_MEMBER", len(good))

    found = audit_paths([str(tmp_path)], GPUS[:1])
    assert {f.subject for f in found if f.status == "pass"} == {f"{tmp_path}/good.so", f"{inner}/good.so"}
    unreadable = {f.subject.rpartition("/")[2] for f in found if (f.id, f.status) == ("audit.unreadable", "fail")}
    assert unreadable == {*bad, "loop.so", "deep", "cut.so", "huge.so"}


def peak_memory_kb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_any_damage_to_real_nvcc_output_is_read_or_refused(make):
    originals = [
        make("sm_90 compute_90", flags=(packing,), source="int NAME;").read_bytes()
        for packing in ("--compress-mode=speed", "-Xfatbin=-compress-all")
    ]
    originals.append(make("sm_100a", flags=("-cubin",)).read_bytes())
    # This resets the process's peak, so that an earlier test's cannot hide this one's.
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_memory_kb()

    @given(st.sampled_from(originals), st.data())
    def mutate(original, data):
        damaged = bytearray(original)
        # The headers are where a change matters.
        starts = [0, 700, max(original.find(fatbin.MAGIC), 0), struct.unpack_from("<Q", original, 40)[0]]
        for _ in range(data.draw(st.integers(1, 12))):
            at = data.draw(st.sampled_from(starts)) + data.draw(st.integers(0, 1500))
            value = data.draw(st.sampled_from([b"\xff" * 8, bytes(4)]) | st.binary(min_size=1, max_size=4))
            damaged[at : at + len(value)] = value
        try:
            read = binary.parse(ByteSource.of_bytes(bytes(damaged)), linking=True)
        except Corrupt:
            return
        assert coverage.judge(read.fatbins, GPUS[2]).loading <= len(read.fatbins)

    mutate()
    assert peak_memory_kb() - before < 200_000


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [
        (
            "torchaudio==2.8.0",
            {"libctc_prefix_decoder.so": "native native compatible", "libtorchaudio.so": "native native compatible"},
        ),
        (
            "torchvision==0.21.0",
            {"libnvjpeg.02b6d700.so.12": "native ptx-only ptx-only", "_C.so": "native ptx-only ptx-only"},
        ),
        (
            "torchao==0.13.0",
            {
                "_C.abi3.so": "missing missing missing",
                "_C_cutlass_100a.abi3.so": "missing native missing",
                "_C_cutlass_90a.abi3.so": "native missing missing",
                "mxfp8_cuda.cpython-39-x86_64-linux-gnu.so": "empty empty empty",
            },
        ),
    ],
)
def test_public_wheels(requirement, expected, tmp_path):
    packages, _ = Lockfile(pyproject.read(uv_project(tmp_path, requirement))).select((), Target("3.12", AMD64))
    (file, *_) = next(each for each in packages if requirement.startswith(f"{each.name}==")).wheels
    path, _ = urllib.request.urlretrieve(file.url, tmp_path / file.name)
    seen = {}
    for finding in (result := imgtool("audit", path, "--arch", ALL, "--json")).findings():
        seen.setdefault(finding["subject"].rpartition("/")[2], []).append(finding["evidence"]["verdict"])
    assert {name: " ".join(found) for name, found in seen.items()} == expected

    if "torchao" in requirement:
        # An alternative is a warning in its package, and a failure on its own.
        assert {f["subject"].rpartition("/")[2] for f in result.findings(status="fail")} == {"_C.abi3.so"}
        alone = zipfile.ZipFile(path).extract("torchao/_C_cutlass_90a.abi3.so", tmp_path)
        assert on_b300(alone) == ("fail", "missing")


def test_the_hosts_driver_and_profilers_in_an_image_are_not_judged(make, tmp_path):
    for path in ("usr/lib/libcuda.so.570.26", "opt/nvidia/nsight-compute/libx.so", "usr/lib/libown.so"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(make("sm_90"), tmp_path / path)
    failed = [f.subject for f in audit_image(str(tmp_path), None, GPUS[2:]) if f.status == "fail"]
    assert failed == ["/usr/lib/libown.so"]


def package_of(folder, source, libraries):
    record = "".join(f"pkg/{name},,\n" for name in ("__init__.py", *libraries))
    files = {
        "pkg-1.dist-info/RECORD": record,
        "pkg/__init__.py": source,
        "nvidia_cuda_runtime-13.0.96.dist-info/RECORD": "",
    }
    site = write_files(folder / "site-packages", files)
    for name, library in libraries.items():
        shutil.copy(library, site / "pkg" / name)
    found = audit_paths([str(folder)], GPUS[:1])
    return {f.subject.rpartition("/")[2]: f.status for f in found if f.id == "audit.device-code"}


def test_a_part_for_other_gpus_fails_only_if_the_package_cannot_do_without_it(make, tmp_path):
    hopper, blackwell = make("sm_90"), make("sm_100f")
    guarded = "try:\n    from . import _topk\nexcept ImportError:\n    pass"
    both = {"_C.so": hopper, "_topk.so": blackwell}
    assert package_of(tmp_path / "a", guarded, both)["_topk.so"] == "warn"
    assert package_of(tmp_path / "b", "from . import _topk", both)["_topk.so"] == "fail"
    assert package_of(tmp_path / "c", guarded, {"_topk.so": blackwell})["_topk.so"] == "fail"
    assert package_of(tmp_path / "d", "", {"_C.so": blackwell, "_topk.so": hopper})["_C.so"] == "fail"
    per_gpu = {"_ops_sm90.so": hopper, "_ops_sm100.so": blackwell}
    assert package_of(tmp_path / "e", "from . import _ops_sm90, _ops_sm100", per_gpu)["_ops_sm100.so"] == "warn"


def test_of_one_library_for_each_cuda_the_venvs_is_judged(make, tmp_path):
    good, bad = make("sm_90"), make("sm_100f")
    found = package_of(tmp_path / "a", "", {"libops_cuda128.so": bad, "libops_cuda130.so": good})
    assert found == {"libops_cuda128.so": "skip", "libops_cuda130.so": "pass"}
    found = package_of(tmp_path / "b", "", {"libops_cuda128.so": good, "libops_cuda130.so": bad})
    assert found == {"libops_cuda128.so": "pass", "libops_cuda130.so": "fail"}


def test_variants_that_are_all_for_another_cuda_are_one_failure(make, tmp_path):
    write_files(tmp_path, {"empty.c": ""})
    run("gcc", "-shared", "-Wl,-soname,libcudart.so.12", "empty.c", "-o", "runtime.so", cwd=tmp_path, check=True)
    kernels = make("sm_100f")
    kernels = kernels.with_name(kernels.stem.removeprefix("lib"))
    run("gcc", "-shared", kernels, "-Wl,--no-as-needed", "runtime.so", "-o", "ops.so", cwd=tmp_path, check=True)
    variants = dict.fromkeys(("libops_cuda126.so", "libops_cuda128.so"), tmp_path / "ops.so")
    assert set(package_of(tmp_path / "a", "", variants).values()) == {"skip"}
    (failure,) = [f for f in audit_paths([str(tmp_path / "a")], GPUS[:1]) if f.status == "fail"]
    assert "has libraries for CUDA 12.6, 12.8, and none for this venv's CUDA 13" in failure.message


@pytest.mark.parametrize(("condition", "expected"), [("==", [("warn", "10.3")]), (">=", [])])
def test_a_kernel_whose_body_was_compiled_away(make, condition, expected):
    body = "for (int i = 0; i < 16; i++) x[i + threadIdx.x] = sinf(x[i * 2]);"
    source = f"__global__ void NAME(float *x) {{\n#if __CUDA_ARCH__ {condition} 1000\n{body}\n#endif\n}}"
    found = audit_paths([str(make("sm_100a sm_103a", source=source))], GPUS)
    assert [(f.status, f.arch) for f in found if f.id == "audit.empty-kernel"] == expected


def test_a_package_that_ships_its_cuda_sources_compiles_them_at_run_time(tmp_path):
    files = {"jit-1.dist-info/imgtool.json": '{"cuda_sources": true}', "jit/op.cu": ""}
    for record, expected in (("jit/op.cu,,", 0), ("", 1)):
        write_files(tmp_path / "site-packages", {**files, "jit-1.dist-info/RECORD": record})
        assert sum(f.id == "audit.source-build" for f in audit_paths([str(tmp_path)], GPUS)) == expected
