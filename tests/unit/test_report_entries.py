"""How a report groups and orders its findings, what it claims for each target, and the waivers that it offers."""

import tomllib
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from imgprobe.findings import Finding, ok
from imgprobe.gpus import BY_ARCH
from imgprobe.report import facts, formats, identity, progress, summary
from imgtool.config import waivers
from imgtool.config.schema import Config, Waiver
from imgtool.launchers import bootstrap

ARCHS = ("9.0", "10.0", "10.3")
SITE = "/opt/venv/lib/python3.13/site-packages"


def finding(id, status="pass", arch=None, level="read", subject="/opt/venv", message="It is so.", **evidence):
    remedy = "Fix it." if status in ("fail", "warn") else None
    return Finding(id, status, arch, level, subject, message, remedy, evidence)


def ptx_only(package):
    for arch in ARCHS:
        message = f"k.so of {package} has only PTX for {BY_ARCH[arch].sm}. It holds sm_80, compute_90."
        subject = f"{SITE}/{package}/k.so"
        each = finding("audit.device-code", "warn", arch, "read", subject, message, package=package, verdict="ptx-only")
        yield replace(each, remedy=f"Build it with TORCH_CUDA_ARCH_LIST={arch}.")


def missing(package, status):
    for number in range(12):
        message = f"core{number}.so needs libavcodec.so.{number}, which is nowhere to be found. " + "So it is. " * 8
        subject = f"{SITE}/{package}/core{number}.so"
        yield finding("audit.libraries", status, None, "read", subject, message, package=package, cause="ffmpeg")


def headings(text):
    return [line for line in text.splitlines() if line.startswith(("FAIL", "WARN", "**FAIL", "**WARN"))]


def test_entries_are_by_package_and_cause_with_the_most_useful_first():
    found = [
        *missing("video", "warn"),
        *ptx_only("attention"),
        finding("check.build", "fail", subject="app"),
        *missing("codec", "fail"),
        finding("imports.package", "fail", subject="codec", package="codec", cause="ffmpeg"),
    ]
    text = summary.render(found)
    assert headings(text) == [
        "FAIL audit.libraries, imports.package: codec (--json has 12 more like this)",
        "FAIL check.build: app",
        f"WARN audit.device-code for 9.0, 10.0, 10.3: attention, {SITE}/attention/k.so",
        "WARN audit.libraries: video (--json has 11 more like this)",
    ]
    assert "has only PTX for sm_90, sm_100 and sm_103. It holds sm_80, compute_90." in text
    assert "Remedy: (Shown for 10.3.) Build it with TORCH_CUDA_ARCH_LIST=10.3." in text
    assert [line.replace("**", "") for line in headings(formats.markdown(found))] == headings(text)


def test_findings_with_no_package_fold_only_if_nothing_but_the_target_differs():
    def failure(arch, version):
        return finding("triton.matmul", "fail", arch, message=f"Triton {version} aborts for {BY_ARCH[arch].sm}.")

    text = summary.render([failure("9.0", "3.9.0"), failure("10.0", "3.9.0"), failure("10.3", "3.10.0")])
    assert "Triton 3.9.0 aborts for sm_90 and sm_100." in text
    assert "Triton 3.10.0 aborts for sm_103." in text


def test_a_large_healthy_project_with_eight_warnings_fits_in_sixty_lines():
    packages = [finding("imports.package", level="ran-on-cpu", subject=f"p{n}", version="1") for n in range(140)]
    packages += [finding("imports.package", "skip", subject=f"driver-{n}") for n in range(10)]
    found = [identity.checked_image("app"), identity.known("app", ["sha256:" + "a" * 64], "x86_64"), *packages]
    for arch in ARCHS:
        found += [finding(f"check.rule-{number}", arch=arch) for number in range(8)]
        found += [finding("patch.assembler", arch=arch, message=f"Fork {name} has {arch}.") for name in "ab"]
        found += [finding(id, arch=arch, level="compiled") for id in ("toolchain.nvcc", "triton.matmul")]
        found.append(finding("triton.run", "skip", arch))
    found += [finding("node.gpus", "skip"), finding("te.installed", "skip"), finding("megatron.installed", "skip")]
    for number in range(4):
        found += [*missing(f"video{number}", "warn"), *ptx_only(f"attention{number}")]
    text = summary.render([*found, finding("check.build")])
    assert len(headings(text)) == 8
    assert len(text.splitlines()) <= 60
    assert "driver-0, driver-1, driver-2, driver-3, driver-4 and 5 more" in text

    shown = []
    for each in [*packages, finding("imports.package", "fail", subject="broken")]:
        progress.Lines(shown.append).finding(each)
    assert [line.split()[-1] for line in shown] == ["broken"]
    assert facts.gather(packages) == {}


def test_a_finding_with_no_target_proves_nothing_for_one():
    only_gcc = [finding("toolchain.cc", level="compiled"), finding("toolchain.nvcc", "skip", "10.3")]
    for text in (summary.render(only_gcc), formats.markdown(only_gcc)):
        assert "compiled" not in text
        assert "nothing is proven" in text
    assert "toolchain compiled for it" in summary.render([finding("toolchain.nvcc", "pass", "10.3", "compiled")])


def test_a_waived_failure_of_the_lock_is_said():
    waived = waivers.apply([finding("check.nvrtc", "fail", "10.3")], [Waiver(id="check.nvrtc", reason="Unused.")])
    assert "check.nvrtc failed, but that is waived" in summary.render(waived)
    assert "nothing in the lock" not in summary.render(waived)


@given(st.text(st.sampled_from("a/\"'\\*[]? \t\n\x7f`é😀"), min_size=1), st.sampled_from(["imgtool", "pyproject"]))
@example("/opt/[a]/b", "imgtool")
def test_the_printed_waiver_waives_that_failure_and_no_other(subject, name):
    failures = [finding("triton.matmul", "fail", arch, subject=subject) for arch in ("10.0", "10.3")]
    report = [identity.checked_image("app", f"/p/{name}.toml"), *waivers.apply(failures, [])]
    pasted = summary.render(report).partition(f"add this to /p/{name}.toml:\n")[2].partition("\n\n")[0]
    data = tomllib.loads(pasted)
    config = Config.model_validate(data["tool"]["imgtool"] if name == "pyproject" else data)
    assert ok(waivers.apply(failures, config.waive))
    assert not ok(waivers.apply([replace(failures[0], arch="9.0")], config.waive))
    assert "\n".join(map(str.strip, pasted.splitlines())) in formats.markdown(report)


def test_the_waiver_for_one_file_covers_it_in_any_venv_and_spares_the_rest_of_its_package():
    failure, sibling, *_ = missing("codec", "fail")
    pasted = summary.render(waivers.apply([failure], [])).partition("imgtool.toml:\n")[2]
    waive = Config.model_validate(tomllib.loads(pasted)).waive
    assert ok(waivers.apply([replace(failure, subject=failure.subject.replace("/opt/venv", "/p/.venv"))], waive))
    assert not ok(waivers.apply([sibling], waive))


def test_one_waiver_covers_a_packages_files_and_none_is_offered_where_none_is_applied():
    failures = list(missing("codec", "fail"))
    assert "waive" not in summary.render(failures)
    pasted = summary.render(waivers.apply(failures, [])).partition("imgtool.toml:\n")[2]
    (waiver,) = Config.model_validate(tomllib.loads(pasted)).waive
    assert ok(waivers.apply(failures, [waiver]))
    assert not ok(waivers.apply(missing("other", "fail"), [waiver]))


@pytest.mark.parametrize(
    ("waiver", "warns"),
    [
        ({"id": "triton.matmul"}, False),
        ({"id": "triton.matmull"}, True),
        ({"id": "triton.*"}, True),
        ({"id": "tritn.matmul"}, True),
        ({"id": "triton.matmul", "subject": "/elsewhere"}, True),
        ({"id": "triton.matmul", "arch": "9.0"}, False),
        ({"id": "check.nvrtc"}, False),
        ({"id": "audit.symbols"}, False),
        ({"id": "te.run"}, False),
        ({"id": "node.all-reduce"}, False),
    ],
)
def test_a_waiver_that_matches_nothing_warns_only_in_a_run_that_could_have_matched_it(waiver, warns):
    found = [finding("triton.matmul", "fail", "10.3"), finding("te.installed", "skip"), finding("node.gpus", "skip")]
    warnings = waivers.unmatched(found, [Waiver(reason="Why.", **waiver)])
    assert [(each.id, each.status) for each in warnings] == ([("check.waiver", "warn")] if warns else [])


def test_an_image_counts_as_probed_only_if_one_of_its_own_venvs_was():
    broken, other = finding("imports.python", "fail"), finding("toolchain.cc", level="compiled", subject="/usr")
    assert not bootstrap.probes_ran([broken, finding("audit.device-code")])
    assert not bootstrap.probes_ran([broken, other], ["/opt/venv"])
    assert bootstrap.probes_ran([broken, other], ["/usr"])
