"""What the triton stack's image is, and how it verifies."""

import json
import shlex
import urllib.request

import pytest

from helpers import ALL, docker, imgtool, inside, inspect, run, uv_project
from servers import manifest

pytestmark = pytest.mark.engine


def test_the_build_reports_the_assembler_the_probes_and_the_tag(triton_build):
    tag, _, result = triton_build
    assert set(result.report) == {"schema", "ok", "findings"}
    decision = result.finding("patch.assembler", arch="10.3")["evidence"]
    assert (decision["ptxas_version"], decision["toolkit_versions"]) == ("13.4.92", ["13.4.92"])
    assert {f["arch"] for f in result.findings("triton.matmul", status="pass")} == set(ALL.split(","))
    assert result.finding("imports.user", status="pass")["evidence"]["uid"] == 12345
    assert result.finding("check.build")["evidence"]["image"] == inspect(tag)["Id"]
    assert not result.findings(status="warn")
    assert "\x1b" not in result.stderr


def test_variables_and_labels(triton_image):
    config = inspect(triton_image)["Config"]
    env = dict(item.split("=", 1) for item in config["Env"])
    assert env["TORCH_CUDA_ARCH_LIST"] == "9.0 10.0 10.3"
    assert env["TRITON_PTXAS_PATH"] == "/usr/local/cuda/bin/ptxas"
    assert (env["CUDA_HOME"], env["NVIDIA_VISIBLE_DEVICES"]) == ("/usr/local/cuda", "all")
    assert env["PATH"].startswith("/opt/venv/bin:")
    assert config["Labels"]["imgtool.arch"] == ALL
    assert len(config["Labels"]["imgtool.lock-sha256"]) == 64
    assert not config["Entrypoint"]


def test_the_toolkit_is_the_wheels_own_and_links_programs(triton_image):
    script = """
    readlink -f /usr/local/cuda
    echo 'int main() { int v; cudaRuntimeGetVersion(&v); }' >/tmp/a.cu
    nvcc -cudart shared /tmp/a.cu -o /tmp/a && /tmp/a
    """
    result = inside(triton_image, script)
    assert result.status == 0, result
    assert result.stdout.strip() == "/opt/venv/lib/python3.13/site-packages/nvidia/cu13"


def test_bytecode_is_compiled_and_current(triton_image):
    result = inside(triton_image, "python -v -c 'import triton' 2>&1 | grep 'code object from.*/triton/'")
    assert len(result.stdout.splitlines()) > 20
    assert all(line.endswith(".pyc'") for line in result.stdout.splitlines())


def test_bare_verify_takes_the_last_image_and_its_targets(triton_build, tmp_path):
    result = imgtool("verify", "--probe=triton", "--json", cwd=triton_build[1])
    assert {f["arch"] for f in result.findings("triton.matmul", status="pass")} == set(ALL.split(","))
    imgtool("verify", cwd=tmp_path).refused(2, "No image has been built")


def test_imgprobe_in_the_image_passes_as_a_stranger_with_nothing_but_dev_shm_writable(triton_image):
    result = inside(triton_image, "imgprobe verify --json", "--user=12345", "--read-only")
    assert result.status == 0, result
    assert len(result.findings("triton.matmul", status="pass")) == 3


def test_a_strangers_triton_cache_works_only_because_the_image_provides_a_home(triton_image):
    script = "python -c \"from triton.runtime.cache import get_cache_manager as m; m('ab').put('x', 'y')\""
    assert inside(triton_image, script, "--user=12345").status == 0
    assert "PermissionError" in inside(triton_image, script, "--user=12345", "--env=IMGTOOL_KEEP_HOME=1").stderr


@pytest.mark.parametrize(
    ("damage", "probe", "failure"),
    [
        ("RUN rm /usr/include/python3.13/Python.h", "toolchain", "toolchain.cc"),
        ("RUN rm /opt/venv/lib/*/site-packages/triton/_C/libtriton*.so", "imports", "imports.triton"),
        ("RUN chmod 700 /opt/venv", "imports", "imports.python"),
    ],
)
def test_a_damaged_image_fails(triton_image, derive, damage, probe, failure):
    image = derive(triton_image, damage)
    result = imgtool("verify", image, "--probe", probe, "--arch=9.0", "--user=12345", "--read-only", "--json")
    assert result.status == 1
    assert result.failures() == {(failure, None)}


def test_a_foreign_image_is_given_the_probes_and_its_entrypoint_is_not_run(triton_image, derive):
    lines = """
    RUN rm -r /opt/imgtool /etc/imgtool /usr/local/bin/imgprobe /opt/venv/lib/*/site-packages/imgtool.pth
    LABEL imgtool.arch=""
    ENTRYPOINT ["false"]
    USER 12345
    """
    image = derive(triton_image, lines)
    result = imgtool("verify", image, "--arch=b300", "--probe=triton", "--probe=imports", "--json")
    assert result.finding("triton.matmul", status="pass")["subject"] == "/opt/venv"
    assert "has no name" in result.finding("imports.user", status="warn")["message"]
    imgtool("verify", image).refused(2, "--arch")


def test_an_image_with_no_python_is_a_finding(base):
    assert imgtool("verify", base, "--arch=9.0", "--json").failures() == {("imports.python", None)}


def test_a_rendered_context_builds_with_plain_buildx(triton_image, new_tag, tmp_path):
    rendered = imgtool("render", "--stack=triton", "--arch=10.3", "--ptxas-mode=toolkit", "-o", tmp_path / "a b")
    tag = new_tag()
    run(*shlex.split(rendered.stdout), "--load", "--tag", tag, check=True)
    result = imgtool("verify", tag, "--probe=triton", "--json")
    assert result.finding("triton.matmul", status="pass")["evidence"]["ptxas_version"] == "13.4.92"
    assert "TRITON_PTXAS_BLACKWELL_PATH=/usr/local/cuda/bin/ptxas" in inspect(tag)["Config"]["Env"]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "instruction"), [("12.0", "mma.sync"), ("10.7", "tcgen05")])
def test_the_stack_builds_and_verifies_for_further_gpus(triton_image, build, tmp_path, target, instruction):
    _, result = build(tmp_path, "--stack=triton", "--arch", target)
    assert result.finding("triton.matmul", arch=target, status="pass")["evidence"]["uses"] == instruction
    assert result.finding("toolchain.nvrtc", arch=target)["status"] == "pass"
    assert not result.findings(status="warn")


@pytest.mark.parametrize("compression", ["zstd", pytest.param("gzip", marks=pytest.mark.slow)])
def test_a_registry_gets_the_layers_in_the_compression_asked_for(
    triton_image, base, registry, new_tag, compression, tmp_path
):
    if "containerd" not in docker("info", "--format={{.DriverStatus}}"):
        pytest.skip("the classic image store compresses as it pushes")
    tag = new_tag(f"{registry}/triton")
    flags = ["--stack=triton"]
    if compression == "gzip":
        # Its lower layers are the stack's, which are cached as zstd. gzip would take minutes over the CUDA wheels.
        flags = ["-C", uv_project(tmp_path, "six==1.17.0", "idna==3.10", config=""), "--compression=gzip"]
    imgtool("build", "--arch", ALL, "--tag", tag, "--no-verify", *flags, check=True)
    docker("push", tag)
    accept = "application/vnd.oci.image.manifest.v1+json,application/vnd.docker.distribution.manifest.v2+json"
    url = f"http://{registry}/v2/triton/manifests/{tag.rpartition(':')[2]}"
    layers = json.load(urllib.request.urlopen(urllib.request.Request(url, headers={"Accept": accept})))["layers"]
    assert len(layers) > 10
    inherited = len(inspect(base)["RootFS"]["Layers"])
    assert {layer["mediaType"][-4:] for layer in layers[inherited:]} == {compression}
    # Nodes that have the base need not pull it again.
    docker("tag", base, pushed_base := new_tag(f"{registry}/triton"))
    docker("push", pushed_base)
    assert [each["digest"] for each in layers[:inherited]] == [
        each["digest"] for each in manifest(pushed_base)[1]["layers"]
    ]


def test_another_architecture_set_shares_every_wheel_layer(triton_layers, new_tag):
    tag = new_tag()
    imgtool("build", "--stack=triton", "--arch=9.0", "--ptxas-mode=bundled", "--tag", tag, "--no-verify", check=True)
    assert sum(a != b for a, b in zip(triton_layers, inspect(tag)["RootFS"]["Layers"], strict=True)) == 1
