import runpy
from pathlib import Path

from imgprobe import cuda_libraries
from imgprobe.masking import mask_secrets, secret_lines
from imgprobe.suggestions import did_you_mean


def test_the_build_step_knows_the_same_library_families():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docker/runtime/link_cuda.py"))
    assert script["FAMILY"].pattern == cuda_libraries.FAMILY.pattern


def test_a_family_is_found_by_file_name_or_by_soname():
    assert cuda_libraries.family_of("libcudnn_ops.so.9.10.2") == ("cudnn", "9")
    assert cuda_libraries.family_of_soname("libcublasLt.so.13") == ("cublas", "13")
    assert cuda_libraries.family_of_soname("libcudnn_ops.so.9.10.2") is None
    assert cuda_libraries.family_of("libnccl_ep.so.0") is None


def test_a_suggestion_is_made_only_for_a_close_word():
    assert did_you_mean("tritn", ["audit", "triton"]) == "Did you mean triton? "
    assert did_you_mean("xyz", ["audit", "triton"]) == ""


def test_the_longest_secret_is_masked_first():
    secrets = secret_lines(["abcd\n abcdefgh \nxy"], 4)
    assert mask_secrets("abcdefgh xy https://me:pw@localhost/", secrets) == "**** xy https://****@localhost/"
