import pytest
from hypothesis import given
from hypothesis import strategies as st

from imgprobe import arch
from imgprobe.errors import BadInput
from imgprobe.gpus import GPUS
from imgtool.config.schema import ArchVariable
from imgtool.plan import sources


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("9.0 10.0 10.3", "9.0,10.0,10.3"),
        (" 10.3;9.0;;90\r\n", "9.0,10.3"),
        ("sm_103,SM90,compute_100", "9.0,10.0,10.3"),
        ("h100, B300, gb300", "9.0,10.3"),
        ("RTX PRO 6000, rtx-5090 l40s; DGX Spark", "8.9,12.0,12.1"),
        ("sm_107a,thor,A10", "8.6,10.7a,11.0"),
        ("sm_100a", "10.0a"),
        ("10.0, 10.0 + ptx", "10.0+PTX"),
        ('["9.0", "10.3"]', "9.0,10.3"),
        ("\ufeff9.0\uff0c\u00a010.3", "9.0,10.3"),
    ],
)
def test_what_people_type(typed, meant):
    assert str(arch.parse(typed)) == meant


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("10.4", "Did you mean 10.3?"),
        ("b3000", "Did you mean B300?"),
        ("10", "Did you mean 10.0?"),
        ("9", "Did you mean 9.0?"),
        ("blackwell", "Did you mean 10.0,10.3?"),
        ("10.0f", "torch refuses"),
        ("8.0a", "Use 8.0"),
        (" , ", "No target GPUs"),
    ],
)
def test_what_is_refused(typed, said):
    with pytest.raises(BadInput) as error:
        arch.parse(typed)
    assert said in str(error.value)


@given(st.lists(st.sampled_from(GPUS), min_size=1), st.data())
def test_spelling_order_and_repeats_never_matter(gpus, data):
    words = [data.draw(st.sampled_from([gpu.arch, gpu.sm, str(gpu.capability), *gpu.names])) for gpu in gpus]
    parsed = arch.parse(data.draw(st.sampled_from([",", " ", " ; ", "\t"])).join(words))
    assert parsed.gpus == tuple(sorted(set(gpus)))
    assert arch.parse(str(parsed)) == parsed


@given(st.text())
def test_any_text_is_read_or_refused(text):
    try:
        parsed = arch.parse(text)
    except BadInput:
        return
    assert parsed.gpus


def test_each_build_systems_own_syntax():
    targets = arch.parse("9.0a,10.0,10.3+PTX")
    assert dict(sources.arch_variables(targets)) == {
        "TORCH_CUDA_ARCH_LIST": "9.0a 10.0 10.3+PTX",
        "NVTE_CUDA_ARCHS": "90;100",
        "FLASH_ATTN_CUDA_ARCHS": "90;100",
        "FLASHINFER_CUDA_ARCH_LIST": "9.0a 10.0a 10.3a",
        "CUDAARCHS": "90a-real;100-real;103",
    }
    assert sources._for_older_te(targets) == "90;100;100a;103a"
    assert (
        sources._spell(ArchVariable(each="sm_{number}={arch}", join=" "), targets)
        == "sm_90=9.0 sm_100=10.0 sm_103=10.3"
    )


def test_a_gpu_that_is_not_first_of_its_generation_gets_each_build_systems_entry():
    spelt = dict(sources.arch_variables(arch.parse("8.6,8.9,10.7,11.0,12.1")))
    assert spelt["NVTE_CUDA_ARCHS"] == "80;89;100;110;120"
    assert spelt["FLASH_ATTN_CUDA_ARCHS"] == "80;100;110;120"
    assert spelt["FLASHINFER_CUDA_ARCH_LIST"] == "8.6 8.9 10.7a 11.0a 12.1a"
