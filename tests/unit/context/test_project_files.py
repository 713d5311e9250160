"""Which files of a project go into a build, and that imgtool loses none of the user's."""

import io
import json
import os
import shutil
import sys
import tarfile

import pytest

from helpers import git_commit, imgtool, run, write_files
from imgprobe import manifest
from imgprobe.errors import BadInput
from imgtool import context
from imgtool.access import indexes
from imgtool.access.indexes import Access
from imgtool.context import file_tree, mount_points
from imgtool.context.file_tree import FileTree
from imgtool.engine.buildlog import Progress
from imgtool.engine.buildx import BuildFailed
from imgtool.project import git


def files_of(folder, *arguments):
    return {name for name in FileTree(folder, *arguments).names if (folder / name).is_file()} - {".dockerignore"}


@pytest.mark.parametrize(
    ("lines", "also"),
    [
        ("", []),
        ("*\n!src", []),
        ("*\n!src/**\n!**/*.json", []),
        ("!src/app/.env", ["src/app/.env"]),
        ("!**/.env*", ["src/app/.env", ".env.local"]),
        ("!.git/HEAD", [".git/HEAD"]),
        ("!.git", [".git/HEAD", ".git/config"]),
        ("!.git\n.git/config", [".git/HEAD"]),
        ("!**/*.so", ["src/a.cpython-313.so"]),
    ],
)
def test_only_a_line_that_spells_out_a_default_takes_it_back(tmp_path, lines, also):
    hidden = ["src/app/.env", ".env.local", ".git/HEAD", ".git/config", ".venv/a.json", "src/a.cpython-313.so"]
    kept = ["src/app/main.py", "src/.env.example"]
    write_files(tmp_path, {**dict.fromkeys(hidden + kept, ""), ".dockerignore": lines})
    assert files_of(tmp_path) == {*kept, *also}


def pem(kind, text="QUJD" * 16):
    return f"-----BEGIN {kind}-----\n{text}\n-----END {kind}-----\n"


RANDOM = "a1b2" * 10
SECRET_FILES = {
    **dict.fromkeys([".ssh/id_ed25519", "keys/deploy.pem", "server.key", "cluster_login"], pem("PRIVATE KEY")),
    **dict.fromkeys([".aws/credentials", ".cache/huggingface/token", ".docker/config.json", ".kube/config"], "x"),
    "_netrc": "machine a login b password c",
    "sub/.npmrc": "//localhost/:_authToken=hunter2",
    "secrets.env": "DB_PASS=hunter2",
    ".gitmodules": "url = https://me:hunter2@localhost/a.git",
    "Dockerfile": "ENV PGPASSWORD hunter2",
    "both.pem": pem("CERTIFICATE") + pem("RSA PRIVATE KEY"),
    "gcp.json": json.dumps({"private_key": pem("PRIVATE KEY")}),
    "run.sh": f"export WANDB_API_KEY={RANDOM}",
    "conf/hub.yaml": "login: hf" + f"_{RANDOM}",
}
ORDINARY_FILES = {
    "certs/ca.pem": pem("CERTIFICATE"),
    "secrets/bundle.pem": pem("CERTIFICATE") * 3000,
    ".ssh/id_ed25519.pub": "ssh-ed25519 AAAA",
    ".ssh/known_hosts": "localhost",
    "lib/.gitmodules": "url = ssh://git@localhost/a.git",
    "docker/Dockerfile": "ARG HF_TOKEN\nRUN wandb login $KEY && echo 'me ALL=(ALL) NOPASSWD:ALL'",
    "app/secrets/__init__.py": "token = read()",
    "app/token.py": f"COMMIT = '{RANDOM}'",
    "tokenizer.json": '{"pad_token": "[PAD]", "password": 17}',
    "usage.txt": "HF_TOKEN=hf" + "_" + "x" * 34,
}


@pytest.mark.parametrize("is_tracked", [False, True])
def test_secret_files_are_left_out_and_named(tmp_path, is_tracked):
    write_files(tmp_path, SECRET_FILES | ORDINARY_FILES)
    (tmp_path / "login.ps1").write_text(f"$env:NGC_API_KEY = '{RANDOM}'", "utf-16")
    if is_tracked:
        git_commit(tmp_path)
    assert FileTree(tmp_path).secrets == {*SECRET_FILES, "login.ps1"}
    assert files_of(tmp_path) == set(ORDINARY_FILES)


@pytest.mark.parametrize(
    ("lines", "asked"),
    [
        ("*\n!keys\n!**/*.json\n!*.sh\n!.cache", []),
        ("!keys/deploy.pem\n!run.sh", ["keys/deploy.pem", "run.sh"]),
        ("!**/*.pem", ["keys/deploy.pem", "both.pem"]),
        ("!.ssh\n!.docker/", [".ssh/id_ed25519", ".docker/config.json"]),
    ],
)
def test_a_secret_goes_in_only_if_a_line_asks_for_it(tmp_path, lines, asked):
    assert files_of(write_files(tmp_path, {**SECRET_FILES, ".dockerignore": lines})) == set(asked)


def test_what_git_tracks_on_purpose_is_kept_also_in_a_nested_repository(tmp_path):
    shared = {
        "vendor/x.cpython-313-x86_64-linux-gnu.so": "",
        "tests/old.egg-info/PKG-INFO": "",
        "tests/certs/server.key": pem("PRIVATE KEY"),
        ".azure/gpu.yml": "token: $(TOKEN)\npassword: {{ .Values.password }}",
        ".env": "DEBUG=1\nDB_PASS=changeme",
        ".npmrc": "//localhost/:_authToken=${NPM_TOKEN}",
    }
    assert FileTree(write_files(tmp_path, shared)).compiled == {"vendor/x.cpython-313-x86_64-linux-gnu.so"}
    git_commit(tmp_path)
    git_commit(write_files(tmp_path / "nested", shared))
    write_files(tmp_path, {f"local/{name}": text for name, text in shared.items()} | {"tests/old.egg-info/new": ""})
    assert files_of(tmp_path) == {*shared, *(f"nested/{name}" for name in shared)}


def test_the_dockerfiles_own_ignore_file_is_honoured(tmp_path):
    write_files(tmp_path, {"a": "", "b": "", "c": "", ".dockerignore": "a", "Dockerfile.dockerignore": "b\n*ignore"})
    assert files_of(tmp_path) == {"c"}
    assert files_of(tmp_path, set(), set(), "Dockerfile.dockerignore") == {"a", "c"}
    with pytest.raises(BadInput, match="`dockerignore` names gone"):
        FileTree(tmp_path, ignore_file="gone")


def test_wheels_exports_sboms_and_unfinished_files_stay_out(tmp_path):
    own = {
        "wheels/imgtool-wheels.json": json.dumps({"wheels": [{"file": "a.whl"}, {"file": "0123456789ab/a.whl"}]}),
        "wheels/a.whl": "",
        "wheels/0123456789ab/a.whl": "",
        "out/train.sqsh.old": "hsqs" + "imgtool-checksum sha256:".ljust(4096),
        "train.sif": '#!/usr/bin/env run-singularity\nSIF_MAGIC {"imgtool.source": "{}"}',
        "train.cdx.json": json.dumps({"tools": [{"type": "application", "name": "imgtool"}]}, indent=2),
        ".imgtool-ab_12cde/image.sqsh": "",
    }
    own["app/_version.py"] = mount_points._TEXT.decode()
    users = {"app/main.py": "", "wheels/mine.whl": "", "data.sqsh": "hsqs", "tool.sif": "SIF_MAGIC", "b.cdx.json": "{}"}
    assert FileTree(write_files(tmp_path, own | users)).names == {"app", "wheels", *users}


@pytest.mark.skipif(not shutil.which("mksquashfs"), reason="needs squashfs-tools")
def test_an_export_with_no_checksum_is_known_by_its_record(tmp_path):
    for name, path in {"train": manifest.SOURCE_PATH[1:], "data": "samples"}.items():
        write_files(tmp_path / name, {path: "{}"})
        run("mksquashfs", tmp_path / name, write_files(tmp_path / "project", {"a": ""}) / f"{name}.sqsh", check=True)
    assert files_of(tmp_path / "project") == {"a", "data.sqsh"}


@pytest.mark.parametrize("line", ["[z-a]", "[a", "[]", "[^]", "[a-]", "!", "a\\"])
def test_a_bad_pattern_is_refused_with_its_line(tmp_path, line):
    with pytest.raises(BadInput, match=r"Line 2 of .*\.dockerignore"):
        FileTree(write_files(tmp_path, {".dockerignore": f"fine\n{line}"}))


def test_too_many_files_or_too_deep_a_folder_is_refused_unless_ignored(tmp_path, monkeypatch):
    write_files(tmp_path, {"d/" * 110 + "x": "", **{f"data/{number}": "" for number in range(300)}})
    with pytest.raises(BadInput, match=r"100 deep.*\.dockerignore"):
        FileTree(tmp_path)
    monkeypatch.setattr(file_tree, "MOST_FILES", 200)
    with pytest.raises(BadInput, match=r"200 files.* in data.*\.dockerignore"):
        FileTree(write_files(tmp_path, {".dockerignore": "d"}))
    assert not files_of(write_files(tmp_path, {".dockerignore": "d\ndata\n!**/*.json"}))


def test_a_link_to_a_package_is_followed_and_no_other(tmp_path):
    write_files(tmp_path, {"common/lib/a.py": "", "common/other/b.py": "", "project/main.py": ""})
    for name, target in {"one": "../common/lib", "libs": "../common", "link": "../common"}.items():
        (tmp_path / "project" / name).symlink_to(target)
    names = FileTree(tmp_path / "project", set(), {"one", "libs/lib"}).names
    assert names == {"main.py", "link", "one", "one/a.py", "libs", "libs/lib", "libs/lib/a.py"}


def test_large_files_get_a_warning_and_too_many_bytes_are_refused(tmp_path):
    def check(*sizes):
        for number, size in enumerate(sizes):
            os.truncate(write_files(tmp_path, {f"runs/{number}.pt": ""}) / f"runs/{number}.pt", size)
        return context.check_size(tmp_path, {f"project/{x}": tmp_path / f"runs/{x}.pt" for x in range(len(sizes))})

    assert check(10**6) == []
    (warning,) = check(1, 3 * 10**8)
    assert "runs/1.pt (300.0 MB)" in warning.message
    assert ".dockerignore" in warning.remedy
    assert "runs/ (1.5 GB)" in check(*[5 * 10**7] * 30)[0].message
    with pytest.raises(BadInput, match=r"limit is 50.0 GB.*runs/0.pt.*\.dockerignore"):
        check(200 * 10**9)


@pytest.mark.parametrize("output", [".", "docker", "out/context"])
def test_a_rendered_context_is_left_out_and_the_files_beside_it_are_not(tmp_path, output):
    write_files(tmp_path, {"docker/entry.sh": "", "tools/own.py": ""})
    before = FileTree(tmp_path).names
    context.write({"Dockerfile": (b"", False), "tools/fetch": (b"", True), "project/empty": None}, tmp_path / output)
    assert FileTree(tmp_path).names == before


def test_a_context_is_not_written_over_hand_edits_or_into_the_users_folder(tmp_path):
    items = {"Dockerfile": (b"1", False), "project/a": (b"1", False)}
    context.write(items, tmp_path / "out")
    write_files(tmp_path, {"out/Dockerfile": "mine", "other/project/own": ""})
    with pytest.raises(BadInput, match=r"edited.*Dockerfile"):
        context.write(items, tmp_path / "out")
    assert (tmp_path / "out/Dockerfile").read_text() == "mine"
    (tmp_path / "out/Dockerfile").unlink()
    context.write(items, tmp_path / "out")
    with pytest.raises(BadInput, match="did not write"):
        context.write(items, tmp_path / "other")


def test_an_interrupted_context_is_replaced_and_nothing_outside_it(tmp_path):
    write_files(tmp_path, {"out/a/old": "", "mine": "", f"out/{context.LISTING}": '{"a/old": null, "../mine": null}'})
    context.write({"Dockerfile": (b"", False)}, tmp_path / "out")
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "mine", "Dockerfile", context.LISTING}


def test_a_local_repository_is_packed_as_it_is_checked_out(tmp_path):
    files = {".gitattributes": "data export-ignore\nv export-subst", "data": "x", "v": "$Format:%H$"}
    commit = run("git", "-C", git_commit(write_files(tmp_path, files)), "rev-parse", "HEAD").stdout.strip()
    packed = git.archive(tmp_path.as_uri(), commit)
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        found = {
            each.name.removeprefix("source/"): tar.extractfile(each).read().decode() for each in tar if each.isfile()
        }
    assert found == files
    assert git.archive(tmp_path.as_uri(), commit) == packed
    with pytest.raises(BadInput, match="git cannot read"):
        git.archive(tmp_path.as_uri(), "0" * 40)


def test_a_ca_bundle_adds_to_the_machines_authorities(tmp_path, monkeypatch):
    own = pem("CERTIFICATE", "mirror") + pem("PRIVATE KEY", "private")
    write_files(tmp_path, {"own": own, "machine": pem("CERTIFICATE", "machine"), "empty": ""})
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "machine"))
    text = indexes.extended_bundle(tmp_path / "own").read_text()
    assert text.startswith(pem("CERTIFICATE", "mirror") + pem("CERTIFICATE", "machine"))
    assert text.count("BEGIN CERTIFICATE") > 50
    assert "PRIVATE KEY" not in text
    with pytest.raises(BadInput, match="no PEM certificate"):
        indexes.extended_bundle(tmp_path / "empty")


def test_a_short_password_is_masked_and_does_not_garble_the_build_log():
    progress = Progress(redact=Access(other_secrets=("hunter2",), logins={"host": ("me", "1")}).redact)
    lines = ["#11 [a1 image 1/2] RUN echo hunter2", "#11 1.10 hunter2: 401 Unauthorized", "#11 ERROR: exit code: 2"]
    for line in lines:
        progress.feed(line)
    assert list(map(progress.masked_line, lines))[:2] == [
        "#11 [a1 image 1/2] RUN echo ****",
        "#11 1.10 ****: 40**** Unauthorized",
    ]
    failure = BuildFailed(progress, ["a1", "b"])
    assert (failure.target, failure.step) == ("a1", "[a1 image 1/2] RUN echo ****")
    assert "credentials" in failure.remedy
    assert "hunter2" not in failure.tail


def verify(folder, *flags):
    write_files(folder, {"imgtool.toml": "commands.a.run = 'echo ran'"})
    command = ["verify", "--venv", sys.prefix, "--arch=9.0", "--probe=commands", "-C", folder, *flags]
    return imgtool(*command, env={"IMGTOOL_CACHE_DIR": folder / "cache"})


def test_a_report_replaces_only_its_own_files_and_stays_out_of_the_image(tmp_path):
    out = write_files(tmp_path / "out", {"report.md": "mine"})
    verify(tmp_path, "--report", out).refused(2, "report.md")
    assert [path.read_text() for path in out.iterdir()] == ["mine"]
    (out / "report.md").unlink()
    assert verify(tmp_path, "--report", out).status == 0
    write_files(out, {"logs/train.log": "mine"})
    assert verify(tmp_path, "--report", out).status == 0
    assert files_of(out) == {"logs/train.log"}
    write_files(out, {"junit.xml": "mine"})
    verify(tmp_path, "--report", out).refused(2, "junit.xml")
    assert (out / "report.json").exists()


def test_of_the_kept_reports_neither_the_baseline_nor_the_users_own_is_removed(tmp_path):
    reports = write_files(tmp_path / "cache/reports", {"2001/notes.md": "mine"})
    assert verify(tmp_path, "--report", reports / "20010101-000000-abcdefgh").status == 0
    for number in range(1, 22):
        copy = reports / f"20010101-0000{number:02}-abcdefgh"
        shutil.copytree(reports / "20010101-000000-abcdefgh", copy)
    assert verify(tmp_path, "--baseline", reports / "20010101-000000-abcdefgh/report.json").status == 0
    left = sorted(path.name[:15] for path in reports.iterdir())
    assert left[:3] == ["2001", "20010101-000000", "20010101-000003"]
