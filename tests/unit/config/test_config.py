"""Configs and locks, on projects whose only index is a folder of tiny wheels."""

import json
import tomllib

import pytest

from helpers import CHECKOUT, imgtool, lock, tiny_wheel, uv_project, write_files
from imgprobe.errors import BadInput
from imgtool.access import indexes
from imgtool.config import config_file
from imgtool.config.schema import Config
from imgtool.project import cells

LOCAL = '[[tool.uv.index]]\nurl = "wheels"\nformat = "flat"\ndefault = true\n'
CONFIG = 'arch = ["9.0", 10.3]\napt = ["git"]\n[env]\nA = """one\ntwo"""\nB = 1\n[venvs.main]\nextras = ["x"]\n'


@pytest.fixture
def project(tmp_path):
    for name, version in (("triton", "3.5.0"), ("triton", "3.6.0"), ("triton", "4.2.0"), ("six", "1")):
        tiny_wheel(tmp_path / "wheels", name, version)

    def make(*dependencies, extra="", **options):
        return uv_project(tmp_path, *dependencies, extra=f"{extra}\n{LOCAL}", **options)

    return make


def check(folder, *flags, **options):
    return imgtool("check", "-C", folder, "--json", *flags, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-8"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    clean, _ = config_file.find(write_files(tmp_path, {"imgtool.toml": CONFIG}))
    assert (clean.arch, clean.env) == ("9.0,10.3", {"A": "one\ntwo", "B": "1"})
    (tmp_path / "imgtool.toml").write_bytes(CONFIG.replace("\n", ending).encode(encoding))
    assert config_file.find(tmp_path)[0] == clean


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('bsae = "x"', "`bsae` is not a key. Did you mean `base`?"),
        ('targets = ["9.0"]', "Did you mean `arch`?"),
        ("[build_env]", "Did you mean `build-env`?"),
        ('[venvs.a]\nextra = ["x"]', "`venvs.a.extra` is not a key. Did you mean `extras`?"),
        ('[venvs.a]\nbase = "x"', "Move `base` above"),
        ('[packages.a.arch-variables]\nX = { eahc = "x" }', "Did you mean `each`?"),
        ('[[waive]]\nid = "x"\nreasn = "y"', "`waive[0].reasn` is not a key. Did you mean `reason`?"),
        ('[[waive]]\nid = "x"', "`waive[0].reason` is missing"),
        ('[[waive]]\nid = "x"\nreason = " "', "is not a reason"),
        ("python = 3.10", "Put the value in quotes"),
        ('arch = "10.4"', "Did you mean 10.3?"),
        ('platforms = ["windows"]', "Unknown platform"),
        ('ptxas = "newest"', "'auto', 'toolkit' or 'bundled'"),
        ('apt = ["-o=x"]', "`apt[0]`"),
        ('base = "x\\nRUN y"', "is not an image name"),
        ('source = "relative"', "`source`"),
        ('[env]\n"A B" = "x"', "is not an environment variable's name"),
        ("[secrets.a]", "either `env` or `file`"),
        ('[secrets]\nca = { env = "X" }', "imgtool's own"),
        ("arch = ", "not valid TOML"),
    ],
)
def test_a_mistake_gets_the_file_the_key_and_a_next_step(tmp_path, text, said):
    with pytest.raises(BadInput) as error:
        config_file.find(write_files(tmp_path, {"imgtool.toml": text}))
    assert "imgtool.toml" in error.value.cause
    assert said in str(error.value)


def test_flags_beat_variables_which_beat_the_file(project):
    folder = project("triton==3.6.0", extra='[tool.imgtool]\narch = "9.0"')

    def targets(*flags, **env):
        return {finding["arch"] for finding in check(folder, *flags, env=env).findings("check.triton")}

    assert targets() == {"9.0"}
    assert targets(IMGTOOL_ARCH="10.0 10.3") == {"10.0", "10.3"}
    assert targets("--arch=b200", "--arch=h100", IMGTOOL_ARCH="10.3") == {"9.0", "10.0"}


def test_the_published_schema_is_current():
    assert json.loads((CHECKOUT / "docs/imgtool.schema.json").read_text()) == json.loads(imgtool("schema").stdout)


def test_init_gives_each_conflicting_extra_a_venv_and_check_needs_no_config_for_that(project):
    extras = """
    [project.optional-dependencies]
    old = ["triton==3.5.0"]
    new = ["triton==3.6.0"]
    [tool.uv]
    conflicts = [[{ extra = "old" }, { extra = "new" }]]
    """
    folder = project(extra=extras)
    bare = check(folder, "--arch=10.3")
    assert [f["subject"] for f in bare.findings(status="fail")] == ["/opt/venvs/old"]

    imgtool("init", "--arch=b300", cwd=folder, check=True)
    written = (folder / "imgtool.toml").read_text()
    assert tomllib.loads(written)["venvs"] == {"default": {}, "new": {"extras": ["new"]}, "old": {"extras": ["old"]}}
    assert check(folder).report == bare.report
    imgtool("init", cwd=folder).refused(2, "already contains")
    assert (folder / "imgtool.toml").read_text() == written

    (folder / "imgtool.toml").write_text('[venvs.a]\nextras = ["old", "new"]')
    check(folder, "--arch=9.0").refused(2, "venv a", "incompatible")
    (folder / "imgtool.toml").write_text('[venvs.a]\nextras = ["neww"]')
    check(folder, "--arch=9.0").refused(2, "Did you mean new?")
    (folder / "imgtool.toml").write_text('[venvs.a]\n[venvs.b]\npath = "/opt/venv/b"')
    check(folder, "--arch=9.0").refused(2, "overlap")


def test_init_for_a_stack(tmp_path):
    imgtool("init", "--stack=triton", cwd=tmp_path, check=True)
    assert config_file.find(tmp_path)[0].stack == "triton"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("triton==3.6.0", "triton==3.5.0", "to `triton==3.5`"),
        ('"triton==3.6.0"', '"triton==3.6.0", "six"', "six"),
        ('x = ["six"]', "x = []", "six"),
        ('dev = ["six"]', 'dev = ["six>=1"]', "group `dev`"),
        (">=3.11,", ">=3.10,", "Python requirement"),
        ("[[tool.uv.index]]", '[tool.uv]\nconstraint-dependencies = ["six<2"]\n[[tool.uv.index]]', "added: six<2"),
    ],
)
def test_a_stale_lock_is_refused_and_never_rewritten(project, old, new, said):
    folder = project(
        "triton==3.6.0", extra='[project.optional-dependencies]\nx = ["six"]\n[dependency-groups]\ndev = ["six"]'
    )
    pyproject, locked = folder / "pyproject.toml", (folder / "uv.lock").read_bytes()
    pyproject.write_text(pyproject.read_text().replace(old, new))
    check(folder, "--arch=9.0").refused(2, said, "uv lock")
    assert (folder / "uv.lock").read_bytes() == locked
    assert check(lock(folder), "--arch=9.0").status == 0


def test_a_broken_lock_is_refused_and_a_missing_one_is_not_written(project):
    folder = project("triton==3.6.0")
    (folder / "uv.lock").write_text("<<<<<<< HEAD")
    check(folder, "--arch=9.0").refused(2, "uv lock")
    (folder / "uv.lock").unlink()
    assert check(folder, "--arch=9.0").finding("check.pinned")["status"] == "pass"
    assert not (folder / "uv.lock").exists()


def test_versions_newer_than_the_tables_warn_and_do_not_block(project, tmp_path):
    tiny_wheel(tmp_path / "wheels", "torch", "3.0.0+cu140")
    result = check(project("triton==4.2.0", "torch"), "--arch=10.3", "--driver=700")
    assert result.status == 0
    assert {f["id"] for f in result.findings(status="warn")} == {"check.triton", "check.torch", "check.driver"}


def test_a_package_with_no_wheel_for_the_platform(project, tmp_path):
    tiny_wheel(tmp_path / "wheels", "only-x86", tag="py3-none-manylinux_2_28_x86_64")
    result = check(project("triton==3.6.0", "only-x86"), "--arch=9.0", "--platform=arm64,amd64")
    assert {f["evidence"]["platform"]: f["status"] for f in result.findings("check.wheels")} == {
        "linux/amd64": "pass",
        "linux/arm64": "fail",
    }


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["build", "--arch=10.4"], "Did you mean 10.3?"),
        (["build"], "--arch"),
        (["build", "--arch=9.0", "--stack=megatrn"], "Did you mean megatron?"),
        (["build", "--arch=9.0", "--tag=Not:a:tag"], "--tag"),
        (["build", "--arch=9.0", "--ca-bundle=/no/such/file"], "CA bundle"),
        (["check", "--arch=9.0", "--driver=new"], "driver"),
        (["verify", "--probe=tritn"], "Did you mean triton?"),
        (["verify", "--venv=/no/such/venv", "--arch=9.0"], "does not exist"),
        (["patch", "--arch=9.0"], "--venv"),
        (["patch", "image", "--arch=9.0"], "--tag"),
    ],
)
def test_bad_input_exits_2(arguments, said):
    imgtool(*arguments).refused(2, said)


def test_a_build_gets_only_the_logins_for_its_own_hosts(tmp_path, monkeypatch):
    write_files(tmp_path, {"netrc": "machine other.example login a password unrelated"})
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://me:p%40ss%20word@mirror.example.com/simple")
    access = indexes.access(None)
    assert (
        access.netrc(["https://mirror.example.com/a.whl"])
        == 'machine mirror.example.com login me password "p@ss word"\n'
    )
    assert access.redact("p@ss word, p%40ss%20word, https://x:y@z/") == "****, ****, https://****@z/"
    assert "word" not in repr(access) + indexes.fingerprint() + indexes.default(None)


@pytest.mark.parametrize(("named", "cpu"), [("h100,b200", "amd64"), ("9.0", "arm64"), ("gb200", "arm64")])
def test_the_gpus_names_choose_the_cpu_on_an_arm_laptop(named, cpu):
    config = Config().overridden({"arch": named})
    assert [each.name for each in cells.platforms_of(config, "arm64")] == [cpu]
