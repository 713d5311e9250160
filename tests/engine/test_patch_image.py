"""Images that a plain Dockerfile built."""

import pytest

from helpers import ALL, docker, imgtool, inside, inspect, run
from servers import manifest

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.usefixtures("frees_its_disk")]


@pytest.fixture(scope="module")
def foreign(with_python, derive, triton_image):
    def make(triton, lines=""):
        return derive(
            with_python,
            f"""
            COPY --from={triton_image} /usr/local/bin/uv /usr/local/bin/
            RUN --mount=type=secret,id=ca export SSL_CERT_FILE=$(ls /run/secrets/ca 2>/dev/null) UV_CACHE_DIR=/var/uv \\
                && for venv in /srv/main /data/ray/venvs/deep/worker; do \\
                uv venv $venv && uv pip install --python $venv --link-mode symlink triton=={triton} || exit; done
            {lines}
            """,
            only_gzip=True,
        )

    return make


def patch(image, tag):
    return imgtool("patch", image, "--tag", tag, "--arch", ALL, "--json")


def test_triton_351_in_two_symlinked_venvs_fails_for_b300_and_passes_once_patched(foreign, new_tag):
    image, tag = foreign("3.5.1", 'USER nobody:nogroup\nENTRYPOINT ["env", "A=b c"]\nCMD ["true"]'), new_tag()
    before = imgtool("verify", image, "--arch", ALL, "--json")
    assert {f["subject"] for f in before.findings("triton.matmul", status="fail", arch="10.3")} == {
        "/srv/main",
        "/data/ray/venvs/deep/worker",
    }

    result = patch(image, tag)
    assert result.status == 0, result
    after = imgtool("verify", tag, "--json")
    assert after.status == 0, after
    assert len(after.findings("triton.matmul", status="pass")) == 6

    old, new = inspect(image), inspect(tag)
    assert new["RootFS"]["Layers"][:-1] == old["RootFS"]["Layers"]
    assert new["Size"] - old["Size"] < 60 * 2**20
    for key in ("User", "Entrypoint", "Cmd"):
        assert new["Config"][key] == old["Config"][key]
    env = set(new["Config"]["Env"])
    assert {"TORCH_CUDA_ARCH_LIST=9.0 10.0 10.3", "TRITON_PTXAS_PATH=/opt/imgtool/cuda-12.9/bin/ptxas"} <= env
    assert "V12.8.93" in inside(tag, "$(find /var/uv -name ptxas) --version").stdout


def test_a_patched_image_with_zstd_layers_is_pushed_under_media_types_that_allow_them(
    base, triton_image, registry, new_tag
):
    if "containerd" not in docker("info", "--format={{.DriverStatus}}"):
        pytest.skip("the classic image store compresses with gzip as it pushes")
    tag = new_tag(f"{registry}/patched")
    imgtool("patch", triton_image, "--tag", tag, "--arch=10.3", "--no-verify", check=True)
    docker("push", tag)
    pushed = manifest(tag)[1]
    assert pushed["mediaType"] == "application/vnd.oci.image.manifest.v1+json"
    inherited = pushed["layers"][: len(inspect(triton_image)["RootFS"]["Layers"])]
    # The base's own layers keep the compression that they came with.
    of_base = len(inspect(base)["RootFS"]["Layers"])
    assert {layer["mediaType"] for layer in inherited[of_base:]} == {"application/vnd.oci.image.layer.v1.tar+zstd"}
    assert all(layer["mediaType"].startswith("application/vnd.oci.") for layer in inherited)
    assert not [x for x in pushed["layers"] if "docker" in x["mediaType"] and "zstd" in x["mediaType"]]


def test_an_inherited_pin_that_would_break_a_target_is_undone(foreign, new_tag):
    old = "/srv/main/lib/python3.13/site-packages/triton/backends/nvidia/bin/ptxas"
    image, tag = foreign("3.6.0", f"ENV TRITON_PTXAS_BLACKWELL_PATH={old}"), new_tag()
    assert ("triton.matmul", "10.3") in imgtool("verify", image, "--arch=10.3", "--probe=triton", "--json").failures()
    result = patch(image, tag)
    assert result.status == 0, result
    assert not result.findings(status="warn")
    assert inside(tag, "test ! -e /opt/imgtool").status == 0


def test_what_no_assembler_can_fix_gets_no_tag(foreign, new_tag):
    tag = new_tag()
    result = patch(foreign("3.5.0"), tag)
    assert result.status == 1
    assert "Triton 3.5.1" in result.findings(status="fail", arch="10.3")[0]["remedy"]
    assert run("docker", "image", "inspect", tag).status != 0
