"""Stand-ins for NVIDIA's base images: their layout and variables, filled with NVIDIA's wheels."""

import json
import shlex

import pytest

from helpers import ALL, CHECKOUT, imgtool, inside, uv_project, write_files

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.usefixtures("frees_its_disk")]

# uv comes from an image that imgtool built.
WHEELS = """RUN --mount=type=secret,id=ca --mount=from={tools},source=/usr/local/bin/uv,target=/uv \\
    SSL_CERT_FILE=$(ls /run/secrets/ca 2>/dev/null) /uv pip install -n --python python3 --break-system-packages"""
LAYOUT = """
RUN ln -s /usr/local/cuda-{release} /etc/alternatives/cuda && ln -s /etc/alternatives/cuda /usr/local/cuda
ENV PATH=/usr/local/cuda/bin:$PATH LD_LIBRARY_PATH=/usr/local/cuda/lib64 CUDA_VERSION=99.9
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh"]
"""


@pytest.fixture(scope="module")
def stand_in(with_compiler, with_python, derive, triton_image):
    def make(release, wheels, python=False, lines=""):
        gather = "mkdir /cuda && for part in /w/nvidia/*/; do cp -a $part. /cuda; done && ln -s lib /cuda/lib64"
        toolkit = derive(with_python, f"{WHEELS.format(tools=triton_image)} --target /w {wheels} && {gather}")
        copy = f"COPY --from={toolkit} /cuda /usr/local/cuda-{release}"
        return derive(with_python if python else with_compiler, copy + LAYOUT.format(release=release) + lines)

    return make


def test_a_cuda_13_base_with_no_python_lends_its_toolkit_to_triton_and_to_source_builds(stand_in, build, tmp_path):
    image = stand_in("13.0", "'cuda-toolkit[nvcc,cccl,crt,nvvm,cudart,nvrtc]==13.0.2'")
    setup = """
import subprocess, setuptools
open("made.py", "w").write("BY = %r" % subprocess.check_output(["nvcc", "--version"], text=True))
setuptools.setup(py_modules=["made"])
"""
    write_files(tmp_path, {"made/setup.py": setup, "made/pyproject.toml": '[project]\nname = "made"\nversion = "1"'})
    uv_project(tmp_path, "triton==3.5.1", "made", extra='[tool.uv.sources]\nmade = { path = "made" }')
    tag, result = build(tmp_path, "--arch", ALL, "--base", image)
    assert result.finding("triton.matmul", arch="10.3", status="pass")["evidence"]["ptxas_version"] == "13.0.88"
    assert len(result.findings("toolchain.nvcc", status="pass")) == 3
    assert (
        "13.0.88" in inside(tag, "test ! -e /opt/imgtool/cuda-12.9 && python -c 'import made; print(made.BY)'").stdout
    )


def test_triton_in_the_system_python_of_a_cuda_129_base_is_patched_and_verified(
    stand_in, build, triton_image, tmp_path
):
    wheels = "nvidia-cuda-nvcc-cu12==12.9.86 nvidia-cuda-nvrtc-cu12==12.9.86"
    image = stand_in("12.9", wheels, python=True, lines=f"{WHEELS.format(tools=triton_image)} --system triton==3.5.1")
    switched_off = "[tool.uv]\noverride-dependencies = [\"triton; sys_platform == 'never'\"]"
    uv_project(tmp_path, "triton", "six", extra=switched_off, config="")
    _, result = build(tmp_path, "--arch", ALL, "--base", image)
    assert result.finding("check.triton", arch="10.3")["status"] == "skip"
    used = {f["subject"]: f["evidence"] for f in result.findings("triton.matmul", arch="10.3", status="pass")}
    assert {root: e["ptxas_file"] for root, e in used.items()} == dict.fromkeys(
        ["/usr", "/opt/venv"], "/usr/local/cuda-12.9/bin/ptxas"
    )
    assert len(result.findings("toolchain.nvrtc", subject="/usr", status="pass")) == 3


def test_a_base_keeps_its_forward_compatibility_stubs_and_tools_beside_the_wheels_toolkit(triton_image):
    script = f"""
    mkdir -p /base/compat /base/lib64/stubs /base/bin
    touch /base/compat/libcuda.so.1 /base/lib64/stubs/libcuda.so /base/bin/cuobjdump /base/bin/nvcc
    wheels=$(readlink /usr/local/cuda) && ln -sfn /base /usr/local/cuda
    python -c {shlex.quote((CHECKOUT / "docker/runtime/link_cuda.py").read_text())} --toolkit "$wheels"
    cd /usr/local/cuda && ls compat/libcuda.so.1 lib64/stubs/libcuda.so bin/cuobjdump && nvcc --version
    """
    result = inside(triton_image, script)
    assert (result.status, "release 13.4" in result.stdout) == (0, True), result


def test_where_nothing_suits_imgtool_brings_an_assembler(build, tmp_path):
    _, result = build(uv_project(tmp_path, "triton==3.4.0"), "--arch", ALL)
    evidence = result.finding("triton.matmul", arch="10.3", status="pass")["evidence"]
    assert evidence["ptxas_file"] == "/opt/imgtool/cuda-12.9/bin/ptxas"


def test_a_toolkit_that_was_promised_must_be_in_the_base(tmp_path):
    result = imgtool("build", "-C", uv_project(tmp_path, config='toolkit = "base"'), "--arch=9.0", "--json")
    assert "a CUDA toolkit" in result.finding("check.build", status="fail")["remedy"]


def test_the_bases_cudnn_cublas_and_nccl_never_load_beside_the_wheels(with_python, derive, build, tmp_path):
    """The libraries are tiny ones under the real names. Each says whose it is."""
    names = {"cudnn": ["libcudnn.so.9", "libcudnn_ops.so.9"], "cu13": ["libcublas.so.13"], "nccl": ["libnccl.so.2"]}
    libraries = [library for group in names.values() for library in group]

    def compile_as(owner, library, path):
        source = shlex.quote(f'const char *owner(void) {{ return "{owner}"; }}')
        return f"mkdir -p $(dirname {path}) && echo {source} | gcc -xc -shared -Wl,-soname,{library} -o {path} -"

    system = [
        compile_as("system", x, f"/usr/local/cuda/lib64/{x}.1.0")
        for x in (*libraries, "libcudnn_extra.so.9", "libcublas.so.12")
    ]
    image = derive(
        with_python,
        f"RUN {' && '.join(system)} && ldconfig -n /usr/local/cuda/lib64\nENV LD_LIBRARY_PATH=/usr/local/cuda/lib64",
    )
    commands = [compile_as("wheel", x, f"nvidia/{folder}/lib/{x}") for folder, group in names.items() for x in group]
    setup = f"""
import os, setuptools
assert os.system({" && ".join(commands)!r}) == 0
setuptools.setup(packages=["nvidia"], package_data={{"nvidia": ["*/lib/*"]}})
"""
    write_files(tmp_path, {"libs/setup.py": setup, "libs/pyproject.toml": '[project]\nname = "libs"\nversion = "1"'})
    uv_project(tmp_path, "libs", extra='[tool.uv.sources]\nlibs = { path = "libs" }', config="")
    tag, _ = build(tmp_path, "--arch=9.0", "--base", image, "--no-verify")

    code = f"""
import ctypes, json
def owner(name):
    try:
        function = ctypes.CDLL(name).owner
    except OSError:
        return None
    function.restype = ctypes.c_char_p
    return function().decode()
print(json.dumps([owner(name) for name in {[*libraries, "libcudnn_extra.so.9", "libcublas.so.12"]}]))
"""
    assert json.loads(inside(image, f"python3 -c {shlex.quote(code)}").stdout) == ["system"] * 6
    # Another major is another library, and is left alone.
    assert json.loads(inside(tag, f"python -c {shlex.quote(code)}").stdout) == ["wheel"] * 4 + [None, "system"]
