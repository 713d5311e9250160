"""imgprobe's own reading of requirements agrees with the `packaging` library's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from imgprobe import requirements

RELEASES = st.sampled_from(["1.0", "1.0.0", "1.1", "1.1.2", "2.0", "1!0.5"])
SUFFIXES = st.sampled_from(["", "a1", "rc2", ".post1", ".post2", ".dev3", "rc2.dev1"])


@settings(max_examples=1000)
@given(
    RELEASES,
    SUFFIXES,
    st.sampled_from(["", "+cu130"]),
    st.sampled_from(["==", "!=", "<", "<=", ">", ">=", "~="]),
    RELEASES,
    SUFFIXES,
)
def test_comparisons(release, suffix, local, comparison, wanted, wanted_suffix):
    version, specifier = release + suffix + local, comparison + wanted + wanted_suffix
    expected = SpecifierSet(specifier).contains(version, prereleases=True)
    assert requirements.parse(f"x{specifier}").accepts(version) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Foo_Bar[a,B] (>=1.2, <3) ; python_version >= '3.9' and sys_platform == \"linux\"",
        "x==2.11.*; extra == 'Fast_IO'",
        "x==2.11.0+cu128; (os_name == 'nt' or python_version < '3.100') and 'darwin' not in sys_platform",
        "x!=2.*; platform_machine in 'x86_64 aarch64' or extra == 'other' and os_name == 'nt'",
        "x @ https://example.com/x.whl ; python_full_version < '3.8.1'",
    ],
)
@pytest.mark.parametrize("extra", ["", "fast-io"])
def test_whole_requirements(text, extra):
    ours, theirs = requirements.parse(text), Requirement(text)
    assert ours.applies(extra) == theirs.marker.evaluate({"extra": extra})
    for version in ("2.11.0", "2.11.0+cu128", "3.0"):
        assert ours.accepts(version) == theirs.specifier.contains(version)
