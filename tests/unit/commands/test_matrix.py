"""Cells, their tags and caches, and the rules of promotion and of `doctor`."""

import json
import tomllib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from helpers import CHECKOUT, imgtool, run, write_files
from imgprobe import arch
from imgprobe.errors import BadInput
from imgprobe.findings import Finding, to_json
from imgtool import ci
from imgtool.commands import doctor, promote
from imgtool.config import matrix, references
from imgtool.config.platforms import ARM64
from imgtool.config.schema import Config
from imgtool.engine import buildcache, buildx
from imgtool.engine.bakefile import Caches
from imgtool.engine.buildlog import Progress
from imgtool.engine.buildx import BuildFailed
from imgtool.project.cells import platforms_of
from imgtool.registry import errors


def cells(text):
    return {cell.name: cell for cell in matrix.cells(Config.model_validate(tomllib.loads(text)))}


def test_axes_multiply_and_exclude_and_include_take_names_or_any_spelling():
    made = cells("""
    [matrix]
    platform = ["x86_64", "linux/arm64"]
    arch = { hopper = 90, blackwell = [100, 10.3] }
    exclude = [{ arch = "sm_90", platform = "aarch64" }]
    include = [{ arch = "hopper", python = "3.12" }, { arch = "gb300", name = "grace", tag = "a/b:{platform}" }]
    """)
    assert list(made) == ["hopper-amd64", "blackwell-amd64", "blackwell-arm64", "py312-hopper", "grace"]
    assert (made["blackwell-arm64"].config.arch, made["blackwell-arm64"].config.platforms) == (
        "10.0,10.3",
        ["linux/arm64"],
    )
    assert [matrix.tag(made[name], "p") for name in ("hopper-amd64", "grace")] == [
        "imgtool-p:hopper-amd64",
        "a/b:arm64",
    ]


def test_a_name_depends_on_no_other_cell():
    few = cells('[matrix]\narch = ["b300"]\nbase = ["r.example/nvidia/cuda:13.0.1-devel"]')
    more = cells('[matrix]\nbase = ["debian:13", "r.example/nvidia/cuda:13.0.1-devel"]\narch = ["gb300", "10.3"]')
    assert list(few) == ["cuda-13-0-1-devel-sm103"]
    assert few.keys() | {"debian-13-sm103-arm64"} < more.keys()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[matrix]", "no cells"),
        ('[matrix]\narch = ["9.0", "h100"]', "Two cells"),
        ('[matrix]\narch = ["9.1"]', "matrix.arch.*Did you mean 9.0"),
        ("arch = 9.0\n[matrix]\npython = [3.10]", "matrix.python"),
        ('[matrix]\nstack = ["triton"]', "no target GPUs"),
        ('[matrix]\narch = ["9.0"]\nexclude = [{ arch = "10.0" }]', "which no cell has"),
        ('[matrix]\narch = ["9.0"]\nexclude = [{ platform = "arm64" }]', "no axis `platform`"),
        ('[matrix]\narch = { "a b" = "9.0" }', "cannot name"),
        ('[matrix]\narch = ["9.0"]\ntag = "a:{nam}"', "contains {nam}"),
        ('[matrix]\narch = ["9.0"]\ntag = "a b:{name}"', "not an image name"),
    ],
)
def test_a_bad_matrix_says_why(text, said):
    with pytest.raises(BadInput, match=said):
        [matrix.tag(cell, "p") for cell in cells(text).values()]


@pytest.mark.parametrize(
    ("config", "flags", "wanted"),
    [
        ({"arch": "GB300"}, {}, ["arm64"]),
        ({"arch": ["gh200", "gb200"]}, {}, ["arm64"]),
        ({"arch": "h100,gb300"}, {}, ["amd64", "arm64"]),
        ({"arch": "gb300"}, {"arch": "b300"}, ["amd64"]),
        ({"arch": "b300"}, {"arch": "gb300"}, ["arm64"]),
        ({"arch": "gb300"}, {"base": "debian"}, ["arm64"]),
        ({"arch": "gb300"}, {"platforms": "amd64"}, ["amd64"]),
    ],
)
def test_a_grace_system_implies_arm_unless_told_otherwise(config, flags, wanted):
    chosen = platforms_of(Config.model_validate(config).overridden(flags), "x86_64")
    assert [each.name for each in chosen] == wanted


def test_a_branch_reads_its_own_cache_and_then_mains_and_writes_only_its_own():
    caches = Caches(["r.example:5000/cache", "type=gha"], ["/c"], "dev", "trunk")
    assert caches.sources("t") == [
        "type=registry,ref=r.example:5000/cache:dev.t",
        "type=gha",
        "type=registry,ref=r.example:5000/cache:trunk.t",
    ]
    assert [each.split(",")[:2] for each in caches.destinations("t")] == [["type=local", "dest=/c/dev.t"]]
    with pytest.raises(BadInput, match="not a cache"):
        Caches(["cache"])


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_branch_gives_a_valid_tag_of_its_own(first, second):
    Config.model_validate({"tag": f"a:{references.as_tag(first * 20)}"})
    assert (references.as_tag(first) == references.as_tag(second)) == (first == second)


def test_builders_by_platform():
    assert (
        buildx.parse_builders(["a", "linux/arm64=b"])
        == buildx.parse_builders(["a,aarch64=b"])
        == {None: "a", ARM64: "b"}
    )
    for flags in (["a", "b"], ["arm64="], ["riscv=a"], ["--x"]):
        with pytest.raises(BadInput):
            buildx.parse_builders(flags)


def test_a_failure_is_laid_to_its_own_target_and_not_to_an_absent_cache():
    progress = Progress()
    log = """#1 [a] importing cache manifest from r.example/c:main
#1 ERROR: not found
#2 [a image 1/2] RUN sleep 9
#2 ERROR: process did not complete successfully: context canceled
#3 [b image 1/2] RUN false
#3 ERROR: exit code: 1"""
    for line in log.splitlines():
        progress.feed(line)
    assert BuildFailed(progress, ["a", "b"]).target == "b"


def test_only_a_passing_error_is_tried_again():
    said = ("503 Service Unavailable", "write: broken pipe", "401 Unauthorized", "sha256:ab500c invalid", "denied: EOF")
    assert list(map(errors.is_temporary, said)) == [True, True, False, False, False]


def finding(id, status="pass", arch=None, level="read", **evidence):
    return Finding(id, status, arch, level, "it", "A, b:\n::error::100%", "Fix it.", evidence)


TIE = finding("check.image", digests=["sha256:a"], platform="linux/amd64")
RAN = finding("triton.run", arch="10.3", level="ran-on-gpu")


@pytest.mark.parametrize(
    ("report", "statuses"),
    [
        ([TIE, RAN], ["pass", "warn"]),
        ([RAN], ["fail", "fail"]),
        ([TIE, finding("check.image", digests=["sha256:b"]), RAN], ["fail", "fail"]),
        ([TIE, RAN, finding("te.run", "fail")], ["fail", "fail"]),
        ([TIE, finding("triton.matmul", arch="10.3", level="compiled")], ["fail", "warn"]),
        ([TIE, finding("node.compute", arch="10.3", level="ran-on-gpu")], ["fail", "warn"]),
        ([TIE, finding("triton.run", arch="10.0", level="ran-on-gpu")], ["fail", "warn"]),
    ],
)
def test_what_lets_a_digest_be_promoted(report, statuses):
    found = promote.judge("a/b@sha256:a", {"r": report}, arch.parse("b300").gpus, ["linux/amd64", "linux/arm64"])
    assert [each.status for each in found] == statuses


def judged(report, *accepted):
    return list(promote.judge("a/b@sha256:a", {"r": [TIE, *report]}, arch.parse("b300").gpus, [], accepted))


def test_a_command_is_proof_of_a_gpu_run_only_if_it_is_named():
    ran = [finding("commands.train", arch="10.3", level="ran-on-gpu")]
    (refused,) = judged(ran)
    assert (refused.status, "--accept-command train" in refused.remedy) == ("fail", True)
    assert [each.status for each in judged(ran, "train")] == ["pass"]


def test_promotion_shows_waived_failures_and_what_did_not_run():
    passed, waived = judged([RAN, finding("te.run", "warn", "10.3", "ran-on-gpu", waived_status="fail")])
    assert (passed.evidence["waived_failures"], passed.evidence["not_run"]) == (
        ["te.run"],
        ["megatron.train", "toolchain.torch-compile"],
    )
    assert (waived.status, "te.run failed, and is waived" in waived.message) == ("warn", True)


@pytest.mark.parametrize(("change", "said"), [({"ok": False}, "`ok`"), ({"schema": 2}, "schema is 2")])
def test_a_report_that_was_edited_or_is_of_another_schema_is_refused(tmp_path, change, said):
    (tmp_path / "report").write_text(json.dumps({**json.loads(to_json([TIE, RAN])), **change}))
    imgtool("promote", f"a/b@sha256:{'0' * 64}", "--tag=a/b:c", "--report", tmp_path / "report").refused(2, said)


def test_the_github_example_keeps_no_file_of_an_earlier_job(tmp_path):
    jobs = yaml.safe_load((CHECKOUT / "examples/ci/github.yml").read_text())["jobs"]
    (script,) = (step["run"] for step in jobs["build"]["steps"] if "imgtool build" in step.get("run", ""))
    write_files(tmp_path, {"out/reference": "the last job's"})
    assert run("bash", "-ec", f"imgtool() {{ return 1; }}\n{script}", env={"RUNNER_TEMP": tmp_path}).status == 1
    assert not (tmp_path / "out/reference").exists()
    assert jobs["verify"]["steps"][0]["uses"].startswith("actions/checkout")


def test_an_annotation_is_one_line_whatever_the_message(monkeypatch, capsys):
    ci.publish("", [finding("te.run", "fail")])
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    ci.publish("a,b", [finding("te.run", "fail"), RAN])
    assert capsys.readouterr().err == "::error title=a%2Cb te.run::it%0AA, b:%0A::error::100%25%0AFix it.\n"


@pytest.mark.parametrize(
    ("name", "said", "status"),
    [
        ("engine", "20.10.24+dfsg1", "fail"),
        ("engine", "26.1.5+dfsg1", "pass"),
        ("buildx", "v0.11.2", "fail"),
        ("buildx", "v0.34.1-desktop.1", "pass"),
        ("buildx", "v0.0.0+unknown", "warn"),
    ],
)
def test_doctor_knows_the_oldest_versions(name, said, status):
    assert doctor.judge_version(name, said).status == status
    assert doctor.judge_version(name, said, has_later_features=True).status == status.replace("warn", "pass")


def test_doctor_fails_a_gpu_that_containers_cannot_reach_and_a_full_disk():
    def statuses(names, routes, required=False):
        return [each.status for each in doctor.judge_gpus(names, "none", doctor.Engine(True, None, routes), required)]

    assert statuses(["B300"], ()) == ["pass", "fail"]
    assert statuses(["B300"], ("a CDI spec",)) == ["pass", "pass"]
    assert (statuses([], ()), statuses([], (), required=True)) == (["skip", "skip"], ["fail", "fail"])
    assert [each.status for each in doctor.judge_engine(doctor.Engine(False, ("/d", 10**9), ()))] == ["warn", "fail"]


def test_a_plain_step_is_imgtools_only_beside_one_of_its_own():
    def record(id, description, *parents):
        return {"ID": id, "Description": description, " Parents": parents, "InUse": False}

    records = [
        record("wheel", "[image 2/9] COPY --link --from=bucket-1 /imgtool-layer/ /"),
        record("files", "[image 9/9] COPY --link project/ /"),
        record("merge", "[image 9/9] LINK COPY --link project/ /", "wheel", "files"),
        record("on top", "mount / from exec /bin/sh -c make", "merge"),
        record("theirs", "[stage 2/2] COPY --link project/ /"),
    ]
    assert [each["ID"] for each in buildcache.own(records)] == ["wheel", "files", "merge"]
