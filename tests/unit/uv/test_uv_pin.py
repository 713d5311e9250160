"""A project's `required-version` is about its own uv, and does not stop imgtool's."""

import pytest

from helpers import imgtool, tiny_wheel, uv_project

LOCAL = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'


@pytest.mark.parametrize("file", ["pyproject.toml", "uv.toml"])
def test_a_project_that_pins_another_uv_is_checked_and_left_as_it_is(tmp_path, file):
    tiny_wheel(tmp_path / "wheels", "triton", "3.5.0")
    uv_project(tmp_path, "triton", extra=LOCAL)
    if file == "uv.toml":
        (tmp_path / file).write_text(LOCAL.removeprefix("[tool.uv]"))
    with (tmp_path / file).open("a") as settings:
        settings.write('\nrequired-version = ">=0.9,<0.10"\n')
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert imgtool("check", "--arch=9.0,10.3", "--json", cwd=tmp_path).failures() == {("check.triton", "10.3")}
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
