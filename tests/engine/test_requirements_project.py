"""A project that has only a requirements.txt."""

import tomllib

import pytest

from helpers import imgtool, inside, write_files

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
