"""`check` on locks of stand-in wheels, which uv makes with no network."""

import json
import shutil
import tarfile

import pytest

from helpers import ALL, git_commit, imgtool, serving, tiny_wheel, uv_project, write_files
from imgprobe import arch
from imgprobe.errors import BadInput
from imgtool.check import check
from imgtool.config import config_file
from imgtool.config.platforms import AMD64
from imgtool.plan import toolkits
from imgtool.project import load_project
from imgtool.project.resolve import resolve

COMPILED = "py3-none-manylinux_2_28_x86_64"
OTHER_BASE = 'base = "example/cuda:13"'
CUDA_12 = ["nvidia-cuda-runtime-cu12==12.8.90", "nvidia-cudnn-cu12==9.10.2", "nvidia-nccl-cu12==2.27.5"]
CUDA_13 = ["nvidia-cuda-runtime==13.0.96", "nvidia-cudnn-cu13==9.19.0", "nvidia-nccl-cu13==2.28.9"]
TOOLKIT = [f"{name}==13.0.96" for name in toolkits.PARTS]


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.wheels = folder / "wheels"
        self.wheels.mkdir()

    def publish(self, pin, *requires, tag=COMPILED):
        """Makes a stand-in wheel, and one for each exactly pinned requirement that has none yet."""
        for each in requires:
            name, _, version = each.partition("==")
            if version and not list(self.wheels.glob(f"{name.replace('-', '_')}-{version}-*")):
                self.publish(each)
        tiny_wheel(self.wheels, *pin.split("=="), requires=requires, tag=tag)
        return pin

    def lock(self, *dependencies, overrides=(), index=None, extra=""):
        self.publish("unused==1", *dependencies)
        (self.folder / "uv.lock").unlink(missing_ok=True)
        source = (
            f'index = [{{ url = "{index}", default = true }}]' if index else 'no-index = true\nfind-links = ["wheels"]'
        )
        settings = f"[tool.uv]\n{source}\noverride-dependencies = {json.dumps(overrides)}\n{extra}"
        uv_project(self.folder, *dependencies, extra=settings)
        return self

    def check(self, id, config="", targets=ALL, driver=None):
        (self.folder / "imgtool.toml").write_text(config)
        project = load_project(self.folder, *config_file.find(self.folder), None)
        findings = check(project.config, arch.parse(targets).gpus, resolve(project, AMD64), driver)
        return [each for each in findings if each.id.startswith(id)]

    def finding(self, id, config="", **options):
        (found,) = self.check(id, config, **options)
        return found

    def statuses(self, id, config="", **options):
        return {each.status for each in self.check(id, config, **options)}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "project").mkdir()
    made = Project(tmp_path / "project")
    made.publish("torch==2.10.0", *CUDA_12)
    made.publish("torch==2.11.0", *CUDA_13)
    return made


@pytest.mark.parametrize(
    ("package", "torch", "remedy"),
    [
        ("torchvision==0.25.0", "2.11.0", "torchvision==0.26.*"),
        ("torchvision==0.26.0", "2.11.0", None),
        ("torchvision==0.29.2", "2.11.0", "torchvision==0.26.*"),
        ("torchvision==0.29.2", "2.16.0", None),
        ("torchaudio==2.11.0", "2.10.0", "torchaudio==2.10.*"),
        ("torchaudio==2.11.0", "2.14.0", None),
    ],
)
def test_torchvision_and_torchaudio_must_be_for_the_locked_torch(project, package, torch, remedy):
    found = project.lock(package, f"torch=={torch}").finding("check.torch-build")
    assert (found.status, found.remedy is None) == (("fail", False) if remedy else ("pass", True))
    assert not remedy or remedy in found.remedy


@pytest.mark.parametrize(
    ("version", "status"),
    [
        ("2.8.3+cu12torch2.10cxx11abitrue", "pass"),
        ("2.1.2+pt210cu128", "pass"),
        ("0.4+torch2100", "pass"),
        ("0.4+torch291", "warn"),
        ("2.8.3+cu12torch2.11", "fail"),
    ],
)
def test_a_version_tag_names_the_torch_of_a_wheel(project, version, status):
    assert project.lock(f"kernels=={version}", "torch==2.10.0").finding("check.torch-build").status == status


def test_overridden_requirements_on_torch_are_found_with_the_index_gone(project):
    requirements = {
        "newer": "torch==2.11.0",
        "older": "torch==2.9.1",
        "ranged": "torch>=2.11,<3",
        "content": "torch>=2",
    }
    pins = [project.publish(f"{name}==1", torch, "helper==1") for name, torch in requirements.items()]
    project.publish("helper==2")
    for wheel in project.wheels.iterdir():
        page = project.folder.parent / "index" / wheel.name.partition("-")[0].replace("_", "-")
        page.mkdir(parents=True, exist_ok=True)
        shutil.copy(wheel, page)
    with serving(project.folder.parent / "index") as address:
        project.lock(*pins, overrides=["torch==2.10.0", "helper==2"], index=f"http://{address}")

    found = {each.evidence["package"]: each for each in project.check("check.torch-build")}
    assert {name: each.status for name, each in found.items()} == {"newer": "fail", "older": "warn", "ranged": "warn"}
    assert "compiled for torch 2.11" in found["newer"].message
    assert ">=2.11" in found["ranged"].message


def test_the_lock_records_what_a_wheel_given_by_path_requires_of_torch(project):
    wheel = tiny_wheel(project.folder / "vendor", "kernels", requires=["torch==2.11.0"], tag=COMPILED)
    sources = f'sources.kernels.path = "vendor/{wheel.name}"'
    assert project.lock("kernels", overrides=["torch==2.10.0"], extra=sources).statuses("check.torch-build") == {"fail"}
    assert project.lock("kernels", extra=sources).statuses("check.torch-build") == {"pass"}


def test_transformer_engine_needs_an_extra(project):
    engine = project.publish("transformer-engine==2.21.0", tag="py3-none-any")
    found = project.lock(engine, "torch==2.11.0").finding("check.meta-package")
    assert found.status == "fail"
    assert "transformer-engine[pytorch,core-cu13]==2.21.0" in found.remedy
    assert not project.lock(engine, "transformer-engine-cu13==2.21.0", "torch==2.11.0").check("check.meta-package")


@pytest.mark.parametrize(
    ("package", "advice"),
    [
        ("cupy-cuda12x==14.0", "cupy-cuda13x"),
        ("faiss-gpu-cu12==1.0", "faiss-gpu-cu13"),
        ("sparse-cu126==1.0", "a CUDA 13 build of sparse-cu126"),
        ("kernels==1.0+cu128", "a CUDA 13 build of kernels"),
    ],
)
def test_a_package_for_a_cuda_major_that_the_lock_lacks(project, package, advice):
    project.lock(package, "torch==2.11.0")
    assert project.statuses("check.cuda") == {"fail"}
    assert advice in project.finding("check.cuda").remedy
    assert project.statuses("check.cuda", OTHER_BASE) == {"skip"}
    assert project.lock(package, "torch==2.10.0").statuses("check.cuda") == {"pass"}


def test_a_build_for_another_cuda_major_is_no_failure_if_it_may_never_load(project):
    both = project.publish("transfer==1", "transfer-cu12==1", "transfer-cu13==1", "nvidia-dsl-cu12==1")
    assert project.lock(both, "torch==2.11.0").statuses("check.cuda") == {"pass"}
    assembler = project.publish("assembler==1", "cuda-toolkit==12.9.1")
    assert project.lock(assembler, "torch==2.11.0").statuses("check.cuda") == {"pass"}
    scheduler = project.publish("scheduler==1", "cupy-cuda12x==14.0")
    assert project.lock(scheduler, "torch==2.11.0").statuses("check.cuda") == {"warn"}


def test_a_cuda_major_that_a_package_needs_is_never_to_be_dropped(project):
    plugin = project.publish("jax-cuda13-plugin==0.11.0", *CUDA_13)
    found = project.lock(plugin, "torch==2.10.0").check("check.duplicates")
    assert [each.status for each in found] == ["fail", "fail"]
    assert all("Drop" not in each.remedy and "jax-cuda13-plugin" in each.remedy for each in found)
    assert project.statuses("check.driver", driver=(570, 0)) == {"fail"}

    for major in (12, 13):
        never = [f"nvidia-{name}-cu{major}; sys_platform == 'never'" for name in ("cudnn", "nccl")]
        assert project.lock(plugin, "torch==2.10.0", overrides=never).statuses("check.duplicates") == {"fail"}
    assert project.lock(plugin, "torch==2.11.0").statuses("check.duplicates") == {"pass"}


def test_a_library_for_a_cuda_major_that_nothing_needs_may_be_dropped(project):
    boost = project.publish("boost==1", "nvidia-nccl-cu12==2.27.5")
    assert "Drop nvidia-nccl-cu12" in project.lock(boost, "torch==2.11.0").finding("check.duplicates").remedy
    never = ["nvidia-nccl-cu12; sys_platform == 'never'"]
    assert project.lock(boost, "torch==2.11.0", overrides=never).statuses("check.duplicates") == {"pass"}


def test_the_remedy_for_a_recent_torch_with_an_old_nvrtc_names_the_index(project):
    torch = project.publish("torch==2.11.0+cu128", "nvidia-cuda-nvrtc-cu12==12.8.93")
    found = project.lock(torch).finding("check.nvrtc", targets="10.3")
    assert found.status == "fail"
    assert "torch 2.11.0 from PyTorch's cu130 index" in found.remedy


@pytest.mark.parametrize(
    ("nvcc", "crt", "nvvm", "runtime", "symptom"),
    [
        ("13.3", "13.3", "13.3", "13.0", "headers are incompatible"),
        ("13.0", "13.0", "13.0", "13.3", "headers are incompatible"),
        ("13.2", "13.2", "13.3", "13.2", "Unsupported .version"),
        ("13.0", "13.1", "13.0", "13.0", "__cudaLaunch"),
        ("13.1", "13.1", "13.0", "13.1", "__cudaLaunch"),
        ("13.3", "13.3", "13.1", "13.3", "invalid option"),
        ("13.2", "13.5", "13.1", "13.2", None),
        ("13.0", "13.0", "13.0", "13.0", None),
    ],
)
def test_only_the_mixtures_of_toolkit_parts_that_cannot_compile_fail(project, nvcc, crt, nvvm, runtime, symptom):
    pins = [f"{name}=={release}.1" for name, release in zip(toolkits.PARTS, (nvcc, crt, nvvm, runtime), strict=False)]
    found = project.lock(*pins).finding("check.toolkit")
    assert found.status == ("fail" if symptom else "pass")
    if symptom:
        assert symptom in found.message
        assert f'"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={runtime}.*"' in found.remedy


def test_a_mismatched_nvcc_that_the_project_did_not_ask_for_is_a_warning(project):
    kernels = project.publish("kernels==1", "nvidia-cuda-nvcc==13.3.1")
    assert project.lock(kernels, "torch==2.11.0").statuses("check.toolkit") == {"warn"}


def test_the_nvcc_parts_that_cutile_needs_are_not_judged_against_torchs_headers(project):
    parts = [f"{name}==13.3.1" for name in ("nvidia-cuda-tileiras", *toolkits.PARTS[:3])]
    project.lock(*parts, "torch==2.11.0", "deepspeed==0.15.4")
    assert project.statuses("check.toolkit") == {"pass"}
    assert "cuda-toolkit[" not in project.finding("check.run-time-nvcc").remedy


def test_a_package_that_runs_nvcc_when_it_is_used_needs_a_toolkit(project):
    project.lock("deepspeed==0.15.4", "flashinfer-python==0.6.8", "torch==2.11.0")
    deepspeed, flashinfer = project.check("check.run-time-nvcc")
    assert (deepspeed.status, flashinfer.status) == ("fail", "warn")
    assert '"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.0.*" to the dependencies' in deepspeed.remedy
    assert project.statuses("check.run-time-nvcc", OTHER_BASE) == {"skip"}
    assert project.lock("deepspeed==0.15.4", *TOOLKIT).statuses("check.run-time-nvcc") == {"pass"}
    assert "CUDA 12 toolkit" in project.lock("deepspeed==0.15.4", "torch==2.10.0").finding("check.run-time").remedy


def test_an_advisory_may_be_for_some_pythons_only(project):
    project.lock(project.publish("torch==2.9.1", "nvidia-cudnn-cu12==9.15.0"))
    for name in ("pyproject.toml", "uv.lock"):
        path = project.folder / name
        path.write_text(path.read_text().replace("<3.14", "<3.15"))
    assert project.statuses("check.advisory", 'python = "3.13"') == {"pass"}
    assert project.finding("check.advisory", 'python = "3.14"').id == "check.advisory.torch-2.9-python-3.14"


PYPROJECT = '[project]\nname = "fused"\nversion = "1"\n'
EXTENSION = "setup(ext_modules=[CUDAExtension('fused', ['kernel.cu'])])"
CMAKE = {"pyproject.toml": PYPROJECT + '[build-system]\nrequires = ["scikit-build-core"]'}
LOCAL = 'sources.fused.path = "fused"'


def fused(project, files):
    return write_files(project.folder / "fused", {"pyproject.toml": PYPROJECT, "kernel.cu": "", **files})


@pytest.mark.parametrize(
    ("files", "statuses"),
    [
        ({"setup.py": EXTENSION}, {"fail"}),
        ({"setup.py": f"if __name__ == '__main__':\n    {EXTENSION}"}, {"fail"}),
        ({"setup.py": "subprocess.run(['nvcc', '-c', 'kernel.cu'])"}, {"fail"}),
        ({**CMAKE, "CMakeLists.txt": "project(fused LANGUAGES CXX CUDA)"}, {"fail"}),
        ({"setup.py": f"if CUDA_HOME:\n    {EXTENSION}"}, {"warn"}),
        ({**CMAKE, "CMakeLists.txt": "if(GPU)\n  enable_language(CUDA)\nendif()"}, {"warn"}),
        ({"setup.py": f"if not SKIP_CUDA_BUILD:\n    {EXTENSION}"}, {"fail"}),
        ({"setup.py": "find_program(['nvcc', 'nvcc.exe'])"}, {"skip"}),
        ({"setup.py": "subprocess.run(['make'])"}, {"skip"}),
        (
            {"setup.py": EXTENSION, "pyproject.toml": PYPROJECT + "[build-system]\nrequires = ['cuda-toolkit']"},
            {"skip"},
        ),
        ({"setup.py": "setup(package_data={'': ['*.cu']})"}, set()),
        ({"CMakeLists.txt": "project(example CUDA)"}, set()),
    ],
)
def test_a_local_package_is_judged_by_its_build_scripts(project, files, statuses):
    fused(project, files)
    found = project.lock("fused", "torch==2.11.0", extra=LOCAL).check("check.nvcc")
    assert {each.status for each in found} == statuses
    assert all("fused" in each.message for each in found)


def test_nvcc_may_come_from_the_lock_or_from_another_base(project):
    fused(project, {"setup.py": EXTENSION})
    project.lock("fused", "torch==2.11.0", extra=LOCAL)
    assert "==13.0.*" in project.finding("check.nvcc").remedy
    assert project.statuses("check.nvcc", 'base = "imgtool-dev-base:13"') == {"fail"}
    found = project.finding("check.nvcc", OTHER_BASE)
    assert (found.status, "fused" in found.message) == ("skip", True)
    assert not project.lock("fused", "torch==2.11.0", *TOOLKIT, extra=LOCAL).check("check.nvcc")

    group = f'{LOCAL}\n[dependency-groups]\nbuild-fused = ["torch"]'
    assert "build-fused" in project.lock("fused", "torch==2.11.0", *TOOLKIT, extra=group).finding("check.nvcc").remedy


def sdist(project, name, setup):
    files = {"pyproject.toml": PYPROJECT.replace("fused", name), "setup.py": setup}
    with tarfile.open(project.wheels / f"{name.replace('-', '_')}-1.tar.gz", "w:gz") as archive:
        archive.add(write_files(project.folder.parent / name, files), f"{name}-1")
    return name


def test_archives_and_git_sources_are_judged_too(project):
    names = [
        sdist(project, "fused", EXTENSION),
        sdist(project, "flash-attn", ""),
        sdist(project, "deepspeed", EXTENSION),
    ]
    files = {"pyproject.toml": PYPROJECT.replace("fused", "cloned"), "setup.py": EXTENSION}
    repository = git_commit(write_files(project.folder.parent / "cloned", files))
    project.lock(*names, f"cloned @ git+{repository.as_uri()}")
    found = project.finding("check.nvcc")
    assert (found.status, found.evidence["packages"]) == ("fail", ["cloned", "flash-attn", "fused"])

    shutil.rmtree(project.folder.parent / "cache")
    without_cache = {each.status: each.evidence["packages"] for each in project.check("check.nvcc")}
    assert without_cache == {"fail": ["flash-attn", "fused"], "skip": ["cloned"]}


@pytest.mark.parametrize(
    ("id", "bad", "fixed"),
    [
        ("jax-0.9.2-nccl-2.27", "jax-cuda12-plugin==0.9.2 nvidia-nccl-cu12==2.27.5", "nvidia-nccl-cu12==2.28.9"),
        ("torch-2.9-conv3d", "torch==2.9.1+cu130 nvidia-cudnn-cu13==9.13.0.50", "nvidia-cudnn-cu13==9.15.0.57"),
        ("torch-2.9.0-conv3d", "nvidia-cudnn-cu12==9.15.0.57 torch==2.9.0", "torch==2.9.1"),
        ("fla-triton-hopper", "fla-core==0.5.0 triton==3.7.0", "triton==3.7.1"),
    ],
)
def test_the_built_in_advisories_warn_and_cite_a_source(project, id, bad, fixed):
    found = project.lock(*bad.split()).finding("check.advisory")
    assert (found.id, found.status) == (f"check.advisory.{id}", "warn")
    assert found.evidence["source"] in found.message
    assert project.lock(bad.split()[0], fixed).statuses("check.advisory") == {"pass"}


def test_an_advisory_is_limited_by_its_gpus_and_its_exceptions(project):
    project.lock("fla-core==0.5.0", "triton==3.6.0")
    assert project.finding("check.advisory").arch == "9.0"
    assert project.statuses("check.advisory", targets="10.0") == {"pass"}
    assert project.lock("fla-core==0.5.0", "triton==3.6.0", "tilelang==1").statuses("check.advisory") == {"pass"}


ADVISORY = """
[[advisory]]
id = "loader-leak"
packages = { Data_Loader = "<2", torch = "*" }
severity = "fail"
reason = "It leaks memory."
remedy = "Use data-loader 2."
source = "our own run"
"""
OWN = 'advisories = ["ci/known.toml"]\n'


def test_a_project_adds_advisories_and_waives_one_by_its_id(project):
    write_files(project.folder, {"ci/known.toml": ADVISORY, "imgtool.toml": OWN})
    project.lock("data-loader==1.5rc1", "torch==2.11.0")
    command = ("check", "-C", project.folder, "--arch=9.0", "--platform=amd64", "--json")
    result = imgtool(*command)
    assert (result.status, result.failures()) == (1, {("check.advisory.loader-leak", None)})
    write_files(
        project.folder, {"imgtool.toml": OWN + '[[waive]]\nid = "check.advisory.loader-leak"\nreason = "Brief."'}
    )
    assert imgtool(*command).status == 0
    assert project.lock("data-loader==2", "torch==2.11.0").statuses("check.advisory", OWN) == {"pass"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "is not a file"),
        ("[[advisory]\n", "not valid TOML"),
        (ADVISORY.replace("[[advisory]]", "[advisory]"), "Begin each entry"),
        (ADVISORY.replace("[[advisory]]", "[[advisories]]"), "`advisories` is not inside"),
        (ADVISORY.replace("remedy", "remdy"), "Did you mean `remedy`"),
        (ADVISORY.replace('source = "our own run"', ""), "`source` is missing"),
        (ADVISORY.replace('"<2"', '"2.0"'), "not a version range"),
        (ADVISORY.replace('"fail"', '"error"'), "'fail' or 'warn'"),
        (ADVISORY + 'arch = "H1000"', "Unknown architecture"),
        (ADVISORY * 2, "already used"),
    ],
)
def test_a_bad_advisory_file_is_named_with_its_fault(project, text, words):
    if text:
        write_files(project.folder, {"ci/known.toml": text})
    with pytest.raises(BadInput) as raised:
        project.lock("torch==2.11.0").check("check", OWN)
    assert "known.toml" in str(raised.value)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("target", "id", "too_old", "new_enough"),
    [
        ("10.7", "check.triton", "triton==3.7.1", "triton==3.8.0"),
        ("10.7", "check.arch-list", "torch==2.13.0", "torch==2.14.0"),
        ("11.0", "check.arch-list", "torch==2.8.0", "torch==2.9.0"),
        ("12.1", "check.nvrtc", "nvidia-cuda-nvrtc-cu12==12.8.93", "nvidia-cuda-nvrtc-cu12==12.9.86"),
    ],
)
def test_each_gpus_row_decides_the_oldest_release_that_passes(project, target, id, too_old, new_enough):
    assert project.lock(too_old).statuses(id, targets=target) == {"fail"}
    assert project.lock(new_enough).statuses(id, targets=target) == {"pass"}
