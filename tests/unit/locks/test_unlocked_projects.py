"""Projects with no uv.lock, whose only index is a folder of tiny wheels."""

import hashlib
import json
import os
import re
import shutil
import tomllib

import pytest
from packaging.pylock import Pylock

from helpers import CHECKOUT, imgtool, lock, run, serving, tiny_wheel, uv, write_files

LOCAL = "--no-index\n--find-links wheels\n"
UV_LOCAL = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
PROJECT = '[project]\nname = "demo"\nversion = "1"\n'
FOREIGN = "lock-version = '1.0'\ncreated-by = 'another'\n"
NO_BASE = {"IMGTOOL_BASE": None}
# This backend needs no download, and writes beside its sources as setuptools does.
BACKEND = """
import pathlib
def prepare_metadata_for_build_editable(folder, config_settings=None):
    pathlib.Path("written-by-the-backend").touch()
    (info := pathlib.Path(folder, "own-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: own\\nVersion: 1\\nRequires-Dist: layers\\n")
    return info.name
"""
OWN = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture
def folder(tmp_path):
    wheels = tmp_path / "trainer" / "wheels"
    for name, version in (("triton", "3.3.1"), ("triton", "3.6.0"), ("helper", "1"), ("helper", "2"), ("linter", "1")):
        tiny_wheel(wheels, name, version)
    tiny_wheel(wheels, "nvidia-cuda-nvrtc-cu12", "12.6.77")
    tiny_wheel(wheels, "torch", "2.7.1", requires=["triton==3.3.1", "nvidia-cuda-nvrtc-cu12"])
    tiny_wheel(wheels, "layers", requires=["torch", "helper"])
    return wheels.parent


def check(folder, *flags, arch="9.0"):
    return imgtool("check", f"--arch={arch}", "--json", *flags, cwd=folder, env=NO_BASE)


def recorded(folder, *flags, venv="default"):
    """The packages that a rendered image records, by name."""
    output = folder.parent / "context"
    imgtool("render", "--arch=9.0", "-o", output, *flags, cwd=folder, env=NO_BASE, check=True)
    record = tomllib.loads((output / f"declarations/etc/imgtool/pylock.{venv}.toml").read_text())
    Pylock.from_dict(record)
    return {each["name"]: each.get("version") for each in record["packages"]}


def entry(folder, keys="", name="helper", file="wheels/helper-1-py3-none-any.whl", algorithm="sha256", more=""):
    digest = hashlib.new(algorithm, (folder / file).read_bytes()).hexdigest()
    wheel = f"{{ {more} path = '{file}', hashes = {{ {algorithm} = '{digest}' }} }}"
    return f"[[packages]]\nname = '{name}'\n{keys}\nwheels = [{wheel}]\n"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_old_torch_in_requirements_fails_for_b300_and_unpinned_versions_are_named(folder):
    write_files(folder, {"requirements.txt": LOCAL + "torch==2.7.1"})
    before = contents(folder)
    result = check(folder, arch="h100,b300")
    assert result.status == 1
    assert result.failures() >= {("check.nvrtc", "10.3"), ("check.arch-list", "10.3")}
    assert all(arch == "10.3" for _, arch in result.failures())
    unpinned = result.finding("check.pinned", status="warn")
    assert unpinned["evidence"]["unpinned"] == {"triton": "3.3.1", "nvidia-cuda-nvrtc-cu12": "12.6.77"}
    assert "imgtool lock" in unpinned["remedy"]
    assert result.finding("check.project")["subject"] == "trainer"
    assert contents(folder) == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_requirements_are_read_as_windows_saves_them(folder, encoding):
    (folder / "requirements.txt").write_bytes((LOCAL + "helper==1  # why\n").replace("\n", "\r\n").encode(encoding))
    assert "pins every version" in check(folder).finding("check.pinned", status="pass")["message"]


def test_includes_constraints_and_editables_are_followed_and_nothing_is_written(folder):
    files = {"requirements.txt": LOCAL + "-r more/a.txt\n-e ./own", "more/a.txt": "linter\n-c b.txt"}
    write_files(folder, {**files, "more/b.txt": "helper<2", "own/pyproject.toml": OWN, "own/backend.py": BACKEND})
    before = contents(folder)
    found = recorded(folder)
    assert (found["helper"], found["linter"], found["own"], found["torch"]) == ("1", "1", None, "2.7.1")
    assert contents(folder) == before
    imports = json.loads((folder.parent / "context/declarations/etc/imgtool/imports.json").read_text())
    assert imports["direct"] == ["layers", "linter", "own"]


def test_a_pyproject_gives_each_venv_its_extras_and_groups(folder):
    tables = '[project.optional-dependencies]\ngpu = ["triton"]\n[dependency-groups]\ndev = ["linter"]\n'
    config = '[venvs.default]\n[venvs.gpu]\nextras = ["gpu"]\ngroups = []'
    pyproject = f'{PROJECT}dependencies = ["helper"]\n{tables}{UV_LOCAL}required-version = "<0.10"'
    write_files(folder, {"pyproject.toml": pyproject, "imgtool.toml": config})
    assert recorded(folder) == {"helper": "2", "linter": "1"}
    assert recorded(folder, venv="gpu") == {"helper": "2", "triton": "3.6.0"}
    write_files(folder, {"imgtool.toml": '[venvs.a]\nextras = ["gpuu"]'})
    check(folder).refused(2, "Did you mean gpu?")


def test_the_written_lock_is_used_keeps_its_versions_and_goes_stale(folder):
    write_files(folder, {"requirements.txt": LOCAL + "layers"})
    imgtool("lock", "--platform=amd64,arm64", cwd=folder, env=NO_BASE, check=True)
    assert Pylock.from_dict(tomllib.loads((folder / "pylock.toml").read_text())).packages
    tiny_wheel(folder / "wheels", "helper", "3")
    assert recorded(folder)["helper"] == "2"
    assert [each["status"] for each in check(folder, "--platform=amd64,arm64").findings("check.pinned")] == ["pass"] * 2

    write_files(folder, {"requirements.txt": LOCAL + "layers  # a comment"})
    assert check(folder).status == 0
    write_files(folder, {"requirements.txt": LOCAL + "layers\nlinter"})
    check(folder).refused(2, "out of date", "imgtool lock")
    imgtool("lock", cwd=folder, env=NO_BASE, check=True)
    assert recorded(folder).items() >= {("helper", "2"), ("linter", "1")}
    tiny_wheel(folder / "wheels", "linter", "2")
    imgtool("lock", "--upgrade-package=lintr", cwd=folder, env=NO_BASE).refused(2, "No venv has the package lintr")
    assert "linter 1 to 2" in imgtool("lock", "--upgrade-package=Linter", cwd=folder, env=NO_BASE).stderr
    assert recorded(folder).items() >= {("helper", "2"), ("linter", "2")}
    imgtool("lock", "--upgrade", cwd=folder, env=NO_BASE, check=True)
    assert recorded(folder)["helper"] == "3"


def test_a_pylock_of_uv_is_read_for_the_python_that_its_wheels_are_for_and_is_never_replaced(folder):
    tiny_wheel(folder / "wheels", "native", tag="cp312-cp312-manylinux_2_28_x86_64")
    write_files(folder, {"in.txt": LOCAL + "layers\nnative"})
    target = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_28"]
    uv("pip", "compile", "in.txt", "-o", "pylock.toml", *target, cwd=folder)
    result = check(folder, "--platform=amd64", arch="9.0,10.3")
    assert "Python 3.12" in result.finding("check.wheels", status="pass")["message"]
    assert result.finding("check.torch")["status"] == "pass"
    assert ("check.nvrtc", "10.3") in result.failures()
    imgtool("lock", cwd=folder).refused(2, "not written by imgtool")


def test_a_lock_with_extras_gives_only_those_that_the_venv_names(folder):
    text = f"{FOREIGN}extras = ['x']\n" + entry(folder, "marker = \"'x' in extras\"")
    assert recorded(write_files(folder, {"pylock.toml": text})) == {}
    assert recorded(write_files(folder, {"imgtool.toml": "[venvs.default]\nextras = ['x']"})) == {"helper": "1"}


def test_a_source_package_that_needs_torch_to_list_its_requirements_is_read_from_its_pkg_info(folder):
    metadata = "Metadata-Version: 2.1\nName: kernels\nVersion: 1\nRequires-Dist: helper\n"
    files = {"pyproject.toml": OWN, "backend.py": "import torch", "PKG-INFO": metadata}
    write_files(folder.parent / "kernels-1", files)
    shutil.make_archive(folder / "wheels/kernels-1", "gztar", folder.parent, "kernels-1")
    write_files(folder, {"requirements.txt": LOCAL + "kernels", "pyproject.toml": "[tool.ruff]"})
    assert recorded(folder) == {"helper": "2", "kernels": "1"}
    assert (folder / "pyproject.toml").read_text() == "[tool.ruff]"


def test_a_base_with_torch_is_installed_around(folder):
    write_files(folder, {"requirements.txt": LOCAL + "layers\ntorch==2.7.1"})
    base = "--base=example.com/nvidia/pytorch:1"
    assert recorded(folder, base) == {"helper": "2", "layers": "1"}
    assert "require-torch /opt/venv" in (folder.parent / "context/Dockerfile").read_text()
    assert "torch" in check(folder, base).finding("check.pinned")["evidence"]["from_base"]
    write_files(folder, {"imgtool.toml": "[venvs.default]\nsystem-site-packages = false"})
    assert "torch" in recorded(folder, base)


def test_an_index_with_a_login_is_used_and_its_hashes_are_enforced(folder):
    wheel = tiny_wheel(folder.parent / "index/helper", "helper", "7")
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    write_files(wheel.parent, {"index.html": f'<a href="{wheel.name}#sha256={digest}">{wheel.name}</a>'})
    with serving(folder.parent / "index", login="me:open-sesame") as address:
        index = f"--index-url http://me:open-sesame@{address}/\n"
        pinned = f"-r mirror.cfg\nhelper==7 \\\n --hash=sha256:{digest}"
        write_files(folder, {"requirements.txt": pinned, "mirror.cfg": index, "docs/requirements.txt": index})
        assert recorded(folder) == {"helper": "7"}
        context = contents(folder.parent / "context")
        assert [path for path, data in context.items() if b"open-sesame" in data] == []
        write_files(folder, {"requirements.txt": f"{index}helper==7 --hash=sha256:{'0' * 64}"})
        check(folder).refused(2, "helper 7", "hash")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"requirements.txt": LOCAL + "helper==9"}, "helper==9"),
        ({"requirements.txt": "-r gone.txt"}, "gone.txt does not exist"),
        ({"requirements-a.txt": "jax", "requirements-b.txt": "jax"}, "[venvs.default]"),
        ({"pyproject.toml": '[tool.poetry.dependencies]\ntorch = "*"'}, "migrate-to-uv"),
        ({"pyproject.toml": PROJECT + 'dependencies = ["torch"]', "poetry.lock": ""}, "migrate-to-uv"),
        ({"pixi.toml": ""}, "pixi run"),
        ({"environment.yml": "- pytorch", "requirements.txt": "einops"}, "conda run"),
    ],
)
def test_what_cannot_be_read_is_refused_with_a_next_step(folder, files, said):
    check(write_files(folder, files)).refused(2, said)


def imgtool_lock(folder):
    return imgtool("lock", cwd=folder, env=NO_BASE, check=True)


def test_a_backend_can_write_to_nothing_of_the_project(folder):
    names = ["big.bin", "many/0", "linked", ".git/description", ".venv/pyvenv.cfg", "../lib/old.txt"]
    spoils = f"for name in {names}:\n    if pathlib.Path(name).parent.exists(): pathlib.Path(name).write_text('')\n"
    spoils = "import pathlib, subprocess\nsubprocess.run(['git', 'describe', '--always'], check=True)\n" + spoils
    files = {"pyproject.toml": OWN, "backend.py": spoils + BACKEND, "big.bin": "x" * 2**21, ".venv/pyvenv.cfg": "x"}
    files |= {"requirements.txt": LOCAL + "-e .\n../lib", "target": "x", **{f"many/{n}": "x" for n in range(1001)}}
    write_files(folder, files)
    sibling = BACKEND.replace("build_editable", "build_wheel").replace("own", "lib")
    write_files(folder.parent / "lib", {"pyproject.toml": OWN, "backend.py": sibling, "old.txt": "x"})
    (folder / "linked").symlink_to(folder / "target")
    commit(folder, "target")
    before = contents(folder), contents(folder.parent / "lib")
    assert check(folder).finding("check.pinned")
    assert (contents(folder), contents(folder.parent / "lib")) == before


def commit(folder, *names):
    run("git", "init", "-q", cwd=folder, check=True)
    run("git", "add", *names, cwd=folder, check=True)
    run("git", "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-qm.", cwd=folder, check=True)


def test_a_full_disk_leaves_the_old_lock_whole(folder, monkeypatch):
    imgtool_lock(write_files(folder, {"requirements.txt": LOCAL + "helper"}))
    before = contents(write_files(folder, {"requirements.txt": LOCAL + "layers"}))

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    imgtool("lock", cwd=folder, env=NO_BASE).refused(3, "pylock.toml", "No space")
    assert contents(folder) == before


READS_A_FILE = BACKEND.replace('layers\\n")', '" + pathlib.Path("deps", "train.list").read_text())')
STATIC = PROJECT.replace("demo", "lib") + 'dependencies = ["helper"]'


@pytest.mark.parametrize("old_release", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        {"own/deps/train.list": "layers"},
        {"uv.toml": 'override-dependencies = ["helper==1"]'},
        {"lib/pyproject.toml": STATIC.replace("helper", "layers")},
    ],
)
def test_a_lock_goes_stale_with_each_indirect_input(folder, change, old_release):
    files = {"own/pyproject.toml": OWN, "own/backend.py": READS_A_FILE, "own/deps/train.list": "linter"}
    imgtool_lock(
        write_files(folder, {**files, "lib/pyproject.toml": STATIC, "requirements.txt": LOCAL + "-e ./own\n./lib"})
    )
    if old_release:
        write_files(folder, {"pylock.toml": re.sub("indirect-inputs.*", "", (folder / "pylock.toml").read_text())})
    tiny_wheel(folder / "wheels", "helper", "3")
    write_files(folder, {"own/backend.py": READS_A_FILE + "# No requirement has changed."})
    assert check(folder).status == 0
    check(write_files(folder, change)).refused(2, "out of date", "imgtool lock")


def test_build_settings_come_from_uv_toml_in_place_of_pyproject(folder):
    variables = 'extra-build-variables = {{ own = {{ {} = "1" }} }}'
    files = {"own/pyproject.toml": OWN, "own/backend.py": BACKEND, "requirements.txt": LOCAL + "-e ./own"}
    files |= {"pyproject.toml": "[tool.uv]\n" + variables.format("IGNORED"), "uv.toml": variables.format("WANTED")}
    recorded(write_files(folder, files))
    dockerfile = (folder.parent / "context/Dockerfile").read_text()
    assert ('WANTED="1"' in dockerfile, "IGNORED" in dockerfile) == (True, False)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("--index-url http://{host}/${{ACCESS}}/\nhelper", "{token}"),
        ("--index-url ${{ACCESS}}\nhelper", "http://{host}/{token}/"),
        ("--index-url http://{host}/plain/\nhelper @ {wheel}?private_token=${{ACCESS}}", "{token}"),
        ("--index-url http://{host}/plain/\nhelper @ {wheel}?private_token={token}", ""),
    ],
)
def test_a_token_in_an_address_is_in_no_lock_context_or_message(folder, monkeypatch, line, value):
    token = "m4de-up-" + hashlib.sha256(line.encode()).hexdigest()[:9]
    for below in (token, "plain"):
        tiny_wheel(folder.parent / "index" / below / "helper", "helper", "7")
    with serving(folder.parent / "index") as host:
        words = {"host": host, "token": token, "wheel": f"http://{host}/plain/helper/helper-7-py3-none-any.whl"}
        monkeypatch.setenv("ACCESS", value.format(**words))
        write_files(folder, {"requirements.txt": line.format(**words)})
        said = [imgtool_lock(folder)]
        assert recorded(folder) == {"helper": "7"}
    said.append(imgtool("lock", "--upgrade", cwd=folder, env={**NO_BASE, "UV_HTTP_RETRIES": "0", "UV_NO_CACHE": "1"}))
    assert said[1].status == 3
    written = [(folder / "pylock.toml").read_bytes(), *contents(folder.parent / "context").values()]
    assert not any(token.encode() in each for each in written)
    assert not any(token in each.stdout + each.stderr for each in said)
    if value:
        monkeypatch.delenv("ACCESS")
        imgtool("render", "--arch=9.0", "-o", folder.parent / "context", cwd=folder, env=NO_BASE).refused(2, "ACCESS")


def test_a_login_in_a_utf_16_file_stays_out_of_the_context(folder):
    write_files(folder, {"requirements.txt": LOCAL + "helper"})
    (folder / "requirements-docs.txt").write_bytes("-i https://me:open-sesame@index.example/\n".encode("utf-16"))
    recorded(folder)
    (copy,) = (folder.parent / "context").rglob("requirements-docs.txt")
    assert copy.read_bytes() == b"-i https://index.example/\n"


def test_a_public_package_cannot_replace_one_of_an_extra_index(folder):
    tiny_wheel(folder.parent / "index/private/helper", "helper", "1")
    tiny_wheel(folder.parent / "index/public/helper", "helper", "99")
    with serving(folder.parent / "index") as host:
        indexes = f"--index-url http://{host}/public/\n--extra-index-url http://{host}/private/\n"
        assert recorded(write_files(folder, {"requirements.txt": indexes + "helper"})) == {"helper": "1"}
        check(write_files(folder, {"requirements.txt": indexes + "helper>1"})).refused(2, "index-strategy = ")
        assert recorded(write_files(folder, {"uv.toml": 'index-strategy = "unsafe-best-match"'})) == {"helper": "99"}


@pytest.mark.parametrize(
    "line",
    [
        "-i http://{host}/\nhelper==7 --hash=sha512:{sha512}",
        "helper @ http://{host}/helper/{name} --hash sha384:{sha384}",
        "http://{host}/helper/{name} --hash=sha256:{sha256}",
        "../index/helper/{name} --hash=sha256:{sha256}",
    ],
)
def test_each_kind_of_hash_in_requirements_is_checked(folder, line):
    wheel = tiny_wheel(folder.parent / "index/helper", "helper", "7")
    right = {each: hashlib.new(each, wheel.read_bytes()).hexdigest() for each in ("sha256", "sha384", "sha512")}
    wrong = {each: "0" * len(digest) for each, digest in right.items()}
    with serving(folder.parent / "index") as host:
        write_files(folder, {"requirements.txt": line.format(host=host, name=wheel.name, **right)})
        assert recorded(folder) == {"helper": "7"}
        write_files(folder, {"requirements.txt": line.format(host=host, name=wheel.name, **wrong)})
        check(folder).refused(2, "ash")


@pytest.mark.parametrize("algorithm", ["sha512", "sha3_256"])
def test_a_wheel_with_no_sha256_is_checked_by_its_other_hash(folder, algorithm):
    recorded(write_files(folder, {"pylock.toml": FOREIGN + entry(folder, algorithm=algorithm)}))
    (given,) = (folder.parent / "context/locks").glob("*/pylock.default.toml")
    tiny_wheel(folder / "wheels", "helper", "1", files={"other.py": ""})
    if algorithm == "sha3_256":
        check(folder).refused(2, "sha3_256 hash")
    else:
        assert list(tomllib.loads(given.read_text())["packages"][0]["wheels"][0]["hashes"]) == ["sha512"]


def test_a_pylock_is_held_to_its_specification(folder):
    for packages, said in (
        (entry(folder) * 2, "Multiple packages"),
        (entry(folder, "requires-python = '<3'"), "Python version requirement"),
        (entry(folder, name=""), "name"),
        (entry(folder, "version = '2'"), "not consistent"),
    ):
        check(write_files(folder, {"pylock.toml": FOREIGN + packages})).refused(2, "pylock.toml", said)
    shutil.copy(folder / "wheels/helper-1-py3-none-any.whl", folder / "blob")
    renamed = entry(folder, file="blob", more="name = 'helper-1-py3-none-any.whl',")
    assert recorded(write_files(folder, {"pylock.toml": FOREIGN + renamed})) == {"helper": "1"}


def test_a_file_with_no_hash_in_an_older_lock_is_recorded_with_one(folder):
    imgtool_lock(write_files(folder, {"requirements.txt": LOCAL + "helper"}))
    text = re.sub(
        r"hashes = \{.*?\}|indirect-inputs.*",
        lambda m: "hashes = {}" * ("{" in m[0]),
        (folder / "pylock.toml").read_text(),
    )
    assert recorded(write_files(folder, {"pylock.toml": text})) == {"helper": "2"}


def test_a_wheel_inside_a_git_repository_is_refused(folder):
    commit(folder, "wheels")
    source = f'[tool.uv.sources]\nhelper = {{ git = "{folder.as_uri()}", path = "wheels/helper-1-py3-none-any.whl" }}'
    text = f'{PROJECT}requires-python = ">=3.11"\ndependencies = ["helper"]\n{source}'
    project = write_files(folder.parent / "user", {"pyproject.toml": text, "imgtool.toml": ""})
    check(project).refused(2, "helper", "inside a git repository")
    check(lock(project)).refused(2, "helper", "inside a git repository")


@pytest.mark.parametrize("platform", ["amd64", "arm64"])
def test_the_locks_of_the_last_release_open_whole_with_no_index(tmp_path, platform):
    folder = shutil.copytree(CHECKOUT / "tests/released/0.1.0-268d777/locked", tmp_path / "locked")
    for venv, name in (("default", "pylock.toml"), ("lint", "pylock.lint.toml")):
        assert recorded(folder, f"--platform={platform}", venv=venv)
        old = tomllib.loads((folder / name).read_text())
        new = tomllib.loads((tmp_path / f"context/declarations/etc/imgtool/pylock.{venv}.toml").read_text())
        for_one_platform = [{k: v for k, v in each.items() if k != "marker"} for each in old["packages"][::2]]
        assert new["packages"] == for_one_platform
        assert new["tool"]["imgtool"]["direct"] == old["tool"]["imgtool"]["direct"]
    write_files(folder, {"lint.txt": "linter==2"})
    check(folder).refused(2, "pylock.lint.toml is out of date")


def test_the_lock_of_another_tool_must_meet_the_requirements_unless_it_is_named(folder):
    files = {"pylock.toml": FOREIGN + entry(folder), "requirements.txt": "helper<2\nlinter; os_name == 'nt'"}
    assert check(write_files(folder, files)).status == 0
    for line in ("helper>=2", "linter"):
        check(write_files(folder, {"requirements.txt": line})).refused(2, "out of date", line)
    assert check(write_files(folder, {"imgtool.toml": '[venvs.a]\nrequirements = ["pylock.toml"]'})).status == 0


def test_settings_that_uv_would_pass_over_are_read_or_refused(folder):
    write_files(folder, {"requirements.txt": LOCAL + "helper"})
    (folder / "pyproject.toml").write_text('[tool.uv]\noverride-dependencies = ["helper==1"]', encoding="utf-16")
    assert recorded(folder) == {"helper": "1"}
    check(write_files(folder, {"pyproject.toml": "[tool.uv]\nprerelease = 'never'"})).refused(2, "never")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"imgtool.TOML": ""}, "Rename it to imgtool.toml"),
        ({"pylock.toml.txt": ""}, "Rename it to pylock.toml"),
        ({"imgtool.toml": 'arch =\u00a0"9.0"'}, "no-break space"),
        ({"imgtool.toml": '```toml\narch = "9.0"\n```'}, "Remove the ```"),
    ],
)
def test_a_file_that_was_renamed_or_pasted_is_refused_with_the_cause(folder, files, said):
    check(write_files(folder, {"requirements.txt": LOCAL + "helper", **files})).refused(2, said)


def test_git_lfs_files_are_fetched_for_a_source_that_asks_for_them(folder):
    source = f'{{ git = "http://127.0.0.1:9/helper?lfs=true#{"a" * 40}" }}'
    locked = (
        f'version = 1\nrequires-python = ">=3.11"\n[[package]]\nname = "helper"\nversion = "1"\nsource = {source}\n'
    )
    locked += '[[package]]\nname = "demo"\nversion = "1"\nsource = { virtual = "." }\n'
    locked += 'dependencies = [{ name = "helper" }]\n[package.metadata]\n'
    locked += 'requires-dist = [{ name = "helper", git = "http://127.0.0.1:9/helper?lfs=true" }]'
    text = f'{PROJECT}requires-python = ">=3.11"\ndependencies = ["helper"]\n'
    text += '[tool.uv.sources]\nhelper = { git = "http://127.0.0.1:9/helper", lfs = true }'
    write_files(folder, {"pyproject.toml": text, "uv.lock": locked, "imgtool.toml": ""})
    imgtool("render", "--arch=9.0", "-o", folder.parent / "context", cwd=folder, env=NO_BASE, check=True)
    assert re.search(
        r"(?s)apt-install git-lfs.*fetch-git .* a{40} lfs", (folder.parent / "context/Dockerfile").read_text()
    )
