"""Which changes keep an exported wheel from being used."""

import json

import pytest

from helpers import tiny_wheel, uv_project, write_files
from imgprobe import arch
from imgtool.build.planning import context_of
from imgtool.config import config_file
from imgtool.config.platforms import AMD64
from imgtool.layers import digests, wheel_folder
from imgtool.project import load_project
from imgtool.project.resolve import resolve

SETTINGS = """
[tool.uv]
no-index = true
find-links = ["wheels"]
sources = { native = { path = "native" } }
extra-build-dependencies = { native = [{ requirement = "small", match-runtime = true }] }
"""
FILES = {
    "native/pyproject.toml": '[project]\nname = "native"\nversion = "1"',
    "native/a.c": "",
    "step.sh": "true",
    "own/compilers.j2": '{% include "imgtool/compilers.j2" %}\nENV CFLAGS=-O0\n',
}
STEP = 'steps.build = ["step.sh"]\n'


@pytest.fixture
def project(tmp_path):
    tiny_wheel(tmp_path / "project/wheels", "small")
    return uv_project(write_files(tmp_path / "project", FILES), "small", "native", extra=SETTINGS)


def inputs(folder, config=STEP, base_id="one"):
    write_files(folder, {"imgtool.toml": config})
    project = load_project(folder, *config_file.find(folder), None)
    plan, files, _ = context_of(project, arch.parse("9.0"), resolve(project, AMD64), False)
    return digests.of_source_build(project, plan, plan.builds[0], digests.of_files(files), base_id)


def exported(folder, compiled_from):
    built = write_files(folder / "built", {"native-1-py3-none-any.whl": "", "imgtool.json": '{"cuda_sources": false}'})
    wheel_folder.add(folder / "out", "native", compiled_from, built)
    return wheel_folder.read(folder / "out")


def test_each_input_of_a_compile_is_named_when_it_changes(project, tmp_path):
    wheels = exported(tmp_path, inputs(project))
    for config, said in [
        ('steps.build = [{ script = "step.sh", env = { A = "1" } }]', "steps.build changed"),
        (STEP + 'steps.system = ["true"]', "steps.system changed"),
        (STEP + 'apt = ["libaio-dev"]', "apt changed"),
        (STEP + 'build-apt = ["cmake"]', "build-apt changed"),
        (STEP + 'env-prepend.CPATH = ["/opt/include"]', "env-prepend changed"),
        (STEP + 'build-base = "ubuntu:24.04"', "the base debian:13-slim to ubuntu:24.04"),
        (STEP + 'templates = "own"', "templates changed"),
    ]:
        assert said in wheels.mismatch("native", inputs(project, config))
    assert wheels.mismatch("native", inputs(project, base_id="two")) == ["the base's content changed"]
    assert wheels.usable("native", inputs(project, STEP + 'steps.final = ["true"]\nenv.A = "1"'))

    write_files(project, {"step.sh": "false"})
    tiny_wheel(project / "wheels", "small", files={"small.h": ""})
    assert set(wheels.mismatch("native", inputs(project))) == {"steps.build changed", "its build environment changed"}


def test_a_wheel_whose_inputs_are_not_all_known_is_kept_and_not_used(project, tmp_path):
    now = inputs(project)
    released = {name: now[name] for name in ("version", "source", "Python", "platform", "torch", "build settings")}
    wheels = exported(tmp_path, released)
    assert not wheels.usable("native", now)
    assert "run `imgtool wheels` again" in wheels.mismatch("native", now)[0]

    assert exported(tmp_path, now).usable("native", now)
    assert json.loads((tmp_path / "out" / wheel_folder.LISTING).read_text())["wheels"][0]["inputs"] == released
    del now[digests.BASE_CONTENT]
    assert not exported(tmp_path, now).usable("native", now)
