from hypothesis import given
from hypothesis import strategies as st

from imgprobe.assembler import releases, selection
from imgprobe.assembler.selection import Assembler, Slot
from imgprobe.cuda_libraries import cuda_major
from imgprobe.gpus import GPUS

VERSIONS = st.sampled_from([(12, 4, 99), (12, 8, 93), (12, 9, 86), (13, 0, 88), (13, 2, 86), (13, 5, 37)])


@given(
    st.sampled_from(releases.RELEASES),
    st.sampled_from(GPUS),
    st.lists(VERSIONS, max_size=3),
    st.sampled_from([None, 12, 13]),
)
def test_auto_gives_the_newest_that_is_accepted_knows_the_gpu_and_is_no_downgrade(release, gpu, offered, cuda):
    bundled = Assembler.predicted("bundled", release.bundled[release.slot(gpu)])
    toolkits = [Assembler.predicted(f"toolkit{index}", version) for index, version in enumerate(offered)]
    choice = selection.choose("auto", Slot((gpu,), bundled.version, bundled), toolkits, release.accepts, cuda)

    assert choice.version >= bundled.version
    assert release.accepts(choice.version)
    serving = [
        v for v in (bundled.version, *offered) if v >= max(bundled.version, gpu.first_cuda) and release.accepts(v)
    ]
    same_major = [version for version in serving if cuda == 12 and version < (13,)]
    if serving:
        assert choice.version == max(same_major or serving)

    linked = None if choice is bundled else choice
    assert (
        selection.choose("auto", Slot((gpu,), bundled.version, bundled, linked), toolkits, release.accepts, cuda)
        == choice
    )


def test_the_spare_is_taken_only_for_a_gpu_that_nothing_else_knows():
    bundled, spare = Assembler.predicted("bundled", (12, 8, 93)), Assembler.predicted("spare", (12, 9, 86))
    chosen = {
        gpu.arch: selection.choose("auto", Slot((gpu,), bundled.version, bundled), [], bool, 12, spare) for gpu in GPUS
    }
    assert [arch for arch, assembler in chosen.items() if assembler is spare] == ["10.3", "12.1"]


def test_a_venvs_cuda():
    assert cuda_major({"torch": "2.9.0+cu129", "nvidia-cuda-runtime": "13.0"}) == 12
    assert cuda_major({"torch": "2.11.0", "nvidia-cuda-runtime": "13.0.96"}) == 13
    assert cuda_major({"triton": "3.6.0"}) is None
