"""Today's imgtool works on an earlier release's image, and writes all that the earlier release wrote."""

import json
import shutil

import pytest

import releases
from helpers import ALL, docker, imgtool, inside, inspect, write_files
from servers import manifest

pytestmark = pytest.mark.engine

TARGETS = set(ALL.split(","))
# The keys of a finding's evidence that the docs show. The others may change.
DOCUMENTED = {
    "any": "cell platform seconds log_name",
    "audit.device-code": "verdict",
    "check.build": "image tag verified",
    "check.image": "image digests",
    "triton.matmul": "ptxas ptxas_version",
}
OLD_IMAGE = """
FROM {parent}
RUN /opt/imgtool/python -m venv --without-pip /opt/venv
ENV PATH=/opt/venv/bin:$PATH VIRTUAL_ENV=/opt/venv
COPY docker/imgprobe /opt/imgtool/lib/imgprobe
COPY --chmod=755 docker/runtime/imgprobe /usr/local/bin/
COPY etc /etc/imgtool
"""


@pytest.fixture(scope="module")
def old_image(build_stage, new_tag, tmp_path_factory):
    """It has the release's labels, manifest, commands and imgprobe, and an empty venv."""
    folder, tag = tmp_path_factory.mktemp("old-image"), new_tag()
    releases.extract_code(folder)
    shutil.copytree(releases.FILES / "etc", folder / "etc")
    write_files(folder, {"Dockerfile": OLD_IMAGE.format(parent=build_stage("python", new_tag()))})
    labels = [f"--label={name}={value}" for name, value in releases.read_json("labels.json").items()]
    docker("buildx", "build", "--network=none", "--provenance=false", "--load", *labels, "--tag", tag, folder)
    return tag


def test_an_old_image_is_verified_for_its_own_targets_with_its_own_commands(old_image, tmp_path):
    write_files(tmp_path, {"imgtool.toml": 'commands.train = { run = "true", gpu = true }'})
    result = imgtool("verify", old_image, "-C", tmp_path, "--json", check=True)
    assert result.finding("commands.hello")["status"] == "pass"
    assert {f["arch"] for f in result.findings("commands.train")} == TARGETS


def test_promote_reads_an_old_report_and_takes_the_targets_from_old_labels(old_image, registry, new_tag, tmp_path):
    tag = new_tag(f"{registry}/old")
    docker("tag", old_image, tag)
    docker("push", tag)
    digest = manifest(tag)[0]
    report = releases.read_json("verify-report.json")
    (image,) = [f for f in report["findings"] if f["id"] == "check.image"]
    image["evidence"]["digests"] = [digest]
    # The report was made with no GPU, so this stands in for a run on an H100.
    (on_h100,) = [f for f in report["findings"] if (f["id"], f["arch"]) == ("triton.run", "9.0")]
    on_h100.update(status="pass", level="ran-on-gpu")
    write_files(tmp_path, {"report.json": json.dumps(report)})
    flags = [f"--tag={registry}/old:stable", "--report", tmp_path / "report.json", "--json"]
    result = imgtool("promote", f"{registry}/old@{digest}", *flags)
    assert result.failures() == {("check.report", "10.0"), ("check.report", "10.3")}
    assert result.finding("check.report", arch="9.0")["status"] == "pass"


def test_a_new_image_has_the_old_labels_and_manifest(triton_image, base):
    old, new = releases.read_json("labels.json"), inspect(triton_image)["Config"]["Labels"]
    # The stack's pins move on, and the base is this machine's.
    assert len(new["imgtool.lock-sha256"]) == len(old.pop("imgtool.lock-sha256"))
    assert {**old, "org.opencontainers.image.base.name": base}.items() <= new.items()
    written = json.loads(inside(triton_image, "cat /etc/imgtool/manifest.json").stdout)
    assert releases.read_json("etc/manifest.json").items() <= written.items()


def test_a_new_report_has_the_old_findings_with_their_fields_and_documented_evidence(triton_build):
    def fields(findings):
        def documented(finding):
            return finding["evidence"].keys() & f"{DOCUMENTED['any']} {DOCUMENTED.get(finding['id'], '')}".split()

        return {(f["id"], f["arch"], name) for f in findings for name in [*f, *documented(f)]}

    old = releases.read_json("build-report.json")["findings"] + releases.read_json("verify-report.json")["findings"]
    # The config of the old build had a command, and this one has none.
    old = [f for f in old if f["id"] != "commands.hello"]
    assert DOCUMENTED.keys() - {"any"} <= {f["id"] for f in old}
    assert fields(old) - fields(triton_build[2].findings()) == set()
