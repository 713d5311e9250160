"""What a project's own templates can read, and the script that builds a package from source."""

import sys

import pytest

from helpers import run
from imgprobe import arch
from imgtool import layers
from imgtool.config.platforms import AMD64, ARM64
from imgtool.config.schema import Config
from imgtool.locks import File, Package, Target
from imgtool.plan import PlannedVenv, toolkits
from imgtool.plan.inputs import BuildHints, Inputs, Resolved
from imgtool.plan.make import make_plan
from imgtool.render import render

SITE = "/opt/venv/lib/python3.13/site-packages"
TOOLKIT = f"--toolkit={SITE}/nvidia/cu13"


def wheel(name, version, megabytes=1):
    file = File(f"https://files.example/{name}-{version}-py3-none-any.whl", "0" * 64, megabytes * 2**20)
    return Package(name, version, "https://index.example", (file,))


@pytest.fixture
def plan():
    packages = (
        wheel("torch", "2.15.0", 500),
        *(wheel(name, "13.2.86") for name in toolkits.PARTS),
        Package("demo", "1", folder=".", editable=True),
    )
    venv = PlannedVenv("default", "/opt/venv", "3.13", packages)
    tool = wheel("uv", "1").wheels[0]
    inputs = Inputs(
        Resolved("demo", "f" * 64, Target("3.13", ARM64), "3.13", (venv,)),
        {AMD64: tool, ARM64: tool},
        tool,
        {"demo": BuildHints(settings={"a": "b"})},
    )
    config = Config.model_validate({"packages": {"demo": {"threads": 2, "requires": ["pybind11"]}}})
    return make_plan(config, arch.parse("9.0"), inputs, layers.cut, cross=True)


def dockerfile(plan, templates):
    return render(plan, templates)["Dockerfile"].content.decode()


def test_each_step_gets_its_command_line(plan):
    text = " ".join(dockerfile(plan, {}).replace("\\\n", " ").split())

    assert "install_wheels.py --machine=aarch64 /opt/venv=/locks/pylock.default.toml" in text
    assert text.count(f"/tools/link_cuda.py {TOOLKIT} {SITE}") == 2
    assert (
        "online /opt/venv/bin/python /tools/build_wheel.py /opt/project --editable --requires=ninja "
        """--requires=pybind11 '--settings={"a": "b"}' --threads=2"""
    ) in text
    assert """--built /wheel --machine=aarch64 '--origin={"direct_url.json": {"url": "file:///opt/project",""" in text
    assert "imgprobe patch --arch=9.0 --ptxas-mode=auto --all --venv=/opt/venv --record" in text


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("plan.builds[0].builder.link_arguments[0]", TOOLKIT),
        ("plan.builders[0].layers[0].targets[0]", "/opt/venv=/locks/pylock.default.toml"),
        ("plan.builds | map(attribute='command') | map('last') | join", "--threads=2"),
    ],
)
def test_a_template_finds_command_lines_on_nested_parts(plan, expression, expected):
    assert dockerfile(plan, {"Dockerfile.j2": f"{{{{ {expression} }}}}"}) == expected


def test_the_build_script_runs_with_nothing_installed(plan, tmp_path):
    script = tmp_path / "build_wheel.py"
    script.write_bytes(render(plan)["tools/build_wheel.py"].content)
    result = run(sys.executable, "-IS", script, "--help")
    assert result.status == 0, result
    assert "--editable" in result.stdout
