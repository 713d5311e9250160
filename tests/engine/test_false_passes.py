"""Images that must not be called good. The projects are tiny, and none has torch."""

import pytest

from helpers import imgtool, inside, run, tiny_wheel, uv_project, write_files

pytestmark = pytest.mark.engine

LOCAL = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
CONFIG = 'arch = "9.0"\n'


@pytest.mark.essential
def test_a_named_user_is_created_and_the_image_is_started_as_it(build, new_tag, tmp_path):
    tiny_wheel(tmp_path / "wheels", "small")
    config = CONFIG + 'user = "trainer:team"\n'
    tag, result = build(uv_project(tmp_path, "small", extra=LOCAL, config=config))
    assert result.finding("check.user")["status"] == "pass"
    assert result.finding("check.project")["subject"] == "demo"
    said = inside(tag, "touch ~/a; id -un; id -gn; cat /etc/imgtool/imports.json").stdout
    assert said.startswith('trainer\nteam\n{"schema": 1, "direct": ["small"]')

    template = '{% include "imgtool/image.j2" %}\nUSER absent\n'
    write_files(tmp_path, {"imgtool.toml": config + 'templates = "own"', "own/image.j2": template})
    failed = imgtool("build", "-C", tmp_path, "--tag", new_tag(), "--json")
    run("docker", "rmi", failed.finding("check.build")["evidence"]["image"])
    assert failed.failures() == {("check.user", None), ("check.build", None)}


def test_the_build_fails_if_torch_is_removed_and_the_base_has_none(build, new_tag, tmp_path):
    tiny_wheel(tmp_path / "wheels", "torch")
    removal = "override-dependencies = [\"torch; sys_platform == 'never'\"]"
    write_files(tmp_path, {"setup.sh": "true"})
    uv_project(tmp_path, "torch", extra=LOCAL + removal, config=CONFIG + 'setup = ["setup.sh"]')
    failed = imgtool("build", "-C", tmp_path, "--tag", new_tag(), "--json", "--no-verify")
    assert "an image that has torch" in failed.finding("check.build", status="fail")["remedy"]

    site = "$(/opt/imgtool/python -c 'import site; print(site.getsitepackages()[0])')"
    write_files(tmp_path, {"setup.sh": f"mkdir -p {site}/torch; touch {site}/torch/__init__.py"})
    build(tmp_path, "--no-verify")


def test_a_waiver_reaches_the_patch_step_of_the_build(build, new_tag, tmp_path):
    tiny_wheel(tmp_path / "wheels", "triton", "3.6.0", files={"triton/__init__.py": "raise ImportError('broken')"})
    uv_project(tmp_path, "triton", extra=LOCAL, config=CONFIG)
    failed = imgtool("build", "-C", tmp_path, "--tag", new_tag(), "--json", "--no-verify")
    assert "[[waive]]" in failed.finding("check.build", status="fail")["remedy"]

    write_files(tmp_path, {"imgtool.toml": CONFIG + '[[waive]]\nid = "patch.venv"\nreason = "It\'s known."'})
    assert build(tmp_path, "--no-verify")[1].finding("patch.venv")["evidence"]["waived"] == "It's known."


def test_an_image_in_which_no_probe_ran_is_not_verified_or_pushed(registry, new_tag, tmp_path):
    write_files(tmp_path, {"setup.sh": 'chmod 700 "$(readlink -f /opt/imgtool/python)"'})
    config = CONFIG + 'setup = ["setup.sh"]\n[[waive]]\nid = "imports.python"\nreason = "We run as root."'
    uv_project(tmp_path, config=config)
    tag = new_tag(f"{registry}/unprobed")
    result = imgtool("build", "-C", tmp_path, "--tag", tag, "--push", "--json")
    assert result.failures() == {("check.push", None)}
    assert result.finding("check.build")["evidence"]["verified"] is False
    assert {"audit.start", "imports.start", "triton.start"} <= {f["id"] for f in result.findings(status="skip")}
    assert "not found" in run("docker", "buildx", "imagetools", "inspect", tag).stderr


def test_a_venv_of_the_base_is_refused_and_never_replaced(new_tag, tmp_path):
    """The step stands in for the base, since its stage is then built from the cache."""
    step = 'steps.system = ["uv venv --no-config --python /opt/imgtool/python /opt/venv"]\n'
    failed = imgtool("build", "-C", uv_project(tmp_path, config=CONFIG + step), "--tag", new_tag(), "--json")
    assert "`path = " in failed.finding("check.build", status="fail")["remedy"]
