"""A project that has only a requirements.txt."""

import hashlib
import shutil
import tomllib

import pytest

from helpers import docker, imgtool, inside, run, serving, tiny_wheel, write_files

pytestmark = pytest.mark.engine


def test_it_builds_verifies_and_records_what_was_chosen(build, tmp_path):
    write_files(tmp_path, {"requirements.txt": "idna\n"})
    tag, result = build(tmp_path, "--arch=9.0")
    chosen = result.finding("check.pinned", status="warn")["evidence"]["unpinned"]["idna"]
    assert inside(tag, "uv run python -c 'import idna; print(idna.__version__)'").stdout.strip() == chosen
    record = tomllib.loads(inside(tag, "cat /etc/imgtool/pylock.default.toml").stdout)
    assert [(each["name"], each["version"]) for each in record["packages"]] == [("idna", chosen)]
    assert [path.name for path in tmp_path.iterdir()] == ["requirements.txt"]


def test_a_base_is_asked_whether_it_has_torch(build_stage, new_tag, derive, tmp_path):
    script = (
        "import pathlib, site; info = pathlib.Path(site.getsitepackages()[0], 'torch-2.9.0.dist-info'); "
        "info.mkdir(parents=True); (info / 'METADATA').write_text('Name: torch')"
    )
    lines = f'RUN ln -sf "$(readlink /opt/imgtool/python)" /usr/local/bin/python3 && python3 -c "{script}"'
    base = derive(build_stage("python", new_tag()), lines)
    write_files(tmp_path, {"requirements.txt": "idna\ntorch\n"})
    result = imgtool("check", "-C", tmp_path, "--arch=9.0", "--base", base, "--json", check=True)
    evidence = result.finding("check.pinned")["evidence"]
    assert (evidence["from_base"], list(evidence["unpinned"])) == (["torch"], ["idna"])


COPIES_ITS_WHEEL = {
    "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
    "backend.py": "import glob, shutil\n"
    "def build_wheel(folder, *others, **options):\n"
    "    shutil.copy(name := glob.glob('*.whl')[0], folder)\n"
    "    return name",
}


@pytest.mark.slow
def test_a_token_in_addresses_reaches_the_downloads_and_nothing_else(build, tmp_path):
    token, served, project = "m4de-up.t0ken", tmp_path / "served" / "m4de-up.t0ken", tmp_path / "project"
    tiny_wheel(served / "indexed", "indexed")
    direct = tiny_wheel(served, "direct")
    for name in ("packed", "cloned"):
        tiny_wheel(write_files(served / f"{name}-1", COPIES_ITS_WHEEL), name)
    shutil.make_archive(served / "packed-1", "gztar", served, "packed-1")
    script = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm. && git update-server-info"
    run("sh", "-c", script, cwd=served / "cloned-1", check=True)
    with serving(served.parent) as host, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCESS", token)
        top = f"http://{host}/${{ACCESS}}"
        lines = [f"-i {top}/", "indexed", f"direct @ {top}/{direct.name}?key=${{ACCESS}}"]
        lines += [f"packed @ {top}/packed-1.tar.gz", f"cloned @ git+{top}/cloned-1/.git"]
        write_files(project, {"requirements.txt": "\n".join(lines)})
        imgtool("lock", "-C", project, check=True)
        locked = (project / "pylock.toml").read_text()
        for file in (direct, served / "packed-1.tar.gz"):
            old, new = (hashlib.new(each, file.read_bytes()).hexdigest() for each in ("sha256", "sha512"))
            assert old in locked
            locked = locked.replace(f'sha256 = "{old}"', f'sha512 = "{new}"')
        tag, result = build(write_files(project, {"pylock.toml": locked}), "--arch=9.0")

        write_files(
            project, {"pylock.toml": locked.replace(hashlib.sha512(direct.read_bytes()).hexdigest(), "0" * 128)}
        )
        failed = imgtool("build", "-C", project, "--arch=9.0", "--tag", tag)
    assert failed.status != 0
    assert "Hash mismatch" in failed.stdout + failed.stderr
    script = "python -c 'import indexed, direct, packed, cloned' && cat /opt/venv/lib/*/*/*/direct_url.json"
    origins = inside(tag, script).stdout
    assert origins.count("/${ACCESS}/") == 3
    assert inside(tag, f"grep -rlF {token} /opt/venv /opt/project /etc/imgtool || true").stdout == ""
    history = docker("history", "--no-trunc", tag)
    assert token not in "".join([locked, history, result.stdout, result.stderr, failed.stdout, failed.stderr])
