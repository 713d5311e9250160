"""Plans and their exact text. `pytest --update-golden` rewrites the expected files."""

import importlib.util
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ALL, CHECKOUT
from imgprobe import arch
from imgprobe.errors import BadInput
from imgtool import context, layers
from imgtool.config.platforms import AMD64, ARM64
from imgtool.config.schema import Config
from imgtool.locks import File, Git, Package, Target
from imgtool.plan import PlannedVenv, toolkits
from imgtool.plan.inputs import BuildHints, Inputs, Resolved
from imgtool.plan.make import make_patch, make_plan
from imgtool.render import render, render_patch
from imgtool.render import stages as dockerfile_stages


def file(name, megabytes=1):
    return File(f"https://files.example/{name}", "0" * 64, megabytes * 2**20)


def wheel(name, version="1", megabytes=1):
    return Package(name, version, "https://index.example", (file(f"{name}-{version}-py3-none-any.whl", megabytes),))


def venv(name, *packages):
    return PlannedVenv(
        name, "/opt/venv" if name == "default" else f"/opt/venvs/{name}", "3.13", packages, {"torch": {"sympy"}}
    )


TOOLKIT = [wheel(name, "13.2.86") for name in toolkits.PARTS]
TE = Package("transformer-engine-torch", "2.21.0", "https://index.example", sdist=file("te.tar.gz"))
STACK = [wheel("torch", "2.15.0", 500), wheel("triton", "3.9.0", 250), wheel("sympy"), wheel("six"), *TOOLKIT, TE]


def plan(*venvs, targets=ALL, platform=AMD64, **config):
    resolved = Resolved("demo", "f" * 64, Target("3.13", platform), "3.13", venvs)
    inputs = Inputs(
        resolved,
        {each: file(f"uv-{each.machine}.whl") for each in (AMD64, ARM64)},
        file("spare.whl"),
        {"demo": BuildHints(compiles=False)},
    )
    return make_plan(Config.model_validate(config), arch.parse(targets), inputs, layers.cut, cross=platform != AMD64)


def stages(made):
    """Each stage's text, with the files that it mounts."""
    files = render(made)
    # BuildKit, too, resolves the detour by which a path names a layer's packages.
    dockerfile = re.sub(r"/\S+/\.\./", "/", files["Dockerfile"].content.decode())
    texts = {text.split()[2]: text for text in dockerfile.split("\nFROM ")[1:]}
    return {
        name: (text, [v for k, v in files.items() if k.startswith(f"locks/{name}/")]) for name, text in texts.items()
    }


@pytest.fixture
def golden(request):
    def compare(name, files):
        path = Path(__file__).with_name("golden") / f"{name}.Dockerfile"
        if request.config.getoption("--update-golden"):
            path.write_bytes(files["Dockerfile"].content)
        assert files["Dockerfile"].content.decode() == path.read_text()

    return compare


def test_a_stack(golden):
    golden("stack", render(plan(venv("default", *STACK), stack="megatron")))


def test_megatron_gets_the_tools_that_its_scripts_run():
    files = render(plan(venv("default", *STACK, wheel("megatron-core")), stack="megatron"))
    assert b"/tools/apt-install make " in files["Dockerfile"].content
    assert files["root/opt/venv/bin/python3-config"].executable


def test_a_stack_for_another_cpu(golden):
    golden("cross", render(plan(venv("default", *STACK), platform=ARM64, stack="megatron")))


def test_a_project(golden):
    shared = (
        Package("demo", "1", folder=".", editable=True),
        Package("deep-ep", "1", git=Git("https://git.example/ep", "a" * 40)),
    )
    venvs = venv("default", wheel("triton", "3.5.1", 170), *shared), venv("new", wheel("triton", "3.6.0", 180), *shared)
    config = {
        "base": "registry.example/cuda:13.0",
        "apt": ["libibverbs-dev"],
        "env": {"TEXT": 'a "b" $c \\ d\ne'},
        "user": "1000:1000",
        "setup": ["docker/set up.sh"],
        "secrets": {"token": {"env": "TOKEN"}},
        "ssh": True,
        "packages": {"deep_ep": {"env": {"X": "1"}, "requires": ["pybind11>=2"]}},
    }
    golden("project", render(plan(*venvs, **config)))


def test_a_patch(golden):
    golden("patch", render_patch(make_patch("team/train:v1", "me", {}, arch.parse(ALL), [], ["/bin/sh", "-c", "true"])))


@pytest.mark.parametrize(
    ("tritons", "mode", "first", "second"),
    [
        (["3.9.0"], "auto", "toolkit", "own"),
        (["3.6.0"], "auto", "toolkit", "toolkit"),
        (["3.4.0"], "auto", "spare", None),
        (["3.4.0", "3.5.1"], "auto", None, None),
        (["3.6.0", "3.9.0"], "auto", "toolkit", None),
        (["4.0.0"], "auto", "own", "own"),
        (["3.9.0"], "toolkit", "toolkit", "toolkit"),
        (["3.6.0"], "bundled", "own", "own"),
    ],
)
def test_a_variable_is_pinned_only_where_one_value_suits_every_venv(tritons, mode, first, second):
    venvs = [venv(f"v{index}", wheel("triton", version), *TOOLKIT) for index, version in enumerate(tritons)]
    env = dict(plan(*venvs, ptxas=mode).env)
    kinds = {"/usr/local/": "toolkit", "/opt/imgtoo": "spare", "/opt/venvs/": "own", "": None}
    assert [kinds[env.get(f"TRITON_PTXAS{name}_PATH", "")[:11]] for name in ("", "_BLACKWELL")] == [first, second]


def test_what_each_change_rebuilds():
    before = stages(plan(venv("default", *STACK)))

    def changed(old=None, new=None, **options):
        after = stages(plan(venv("default", *(new if each.name == old else each for each in STACK)), **options))
        return {name.partition("-")[0] for name in after if after[name] != before.get(name)}

    assert changed("six", wheel("six", "2")) == {"bucket"}
    assert changed(targets="9.0") == {"patched", "image"}
    assert changed("sympy", wheel("sympy", "2")) >= {"bucket", "builder", "compile"}
    assert changed(**{"build-env": {"A": "1"}}) == {"compile"}


@given(
    st.lists(st.tuples(st.integers(0, 150), st.sampled_from([0, 1, 40, 900])), max_size=200, unique_by=lambda x: x[0])
)
def test_every_package_is_in_exactly_one_layer(specs):
    packages = [wheel(f"p{number}", megabytes=size) for number, size in specs]
    cut = layers.cut([venv("a", *packages), venv("b", *packages[::2])])
    placed = [(part.venv.name, each.name) for layer in cut for part in layer.parts for each in part.packages]
    assert sorted(placed) == sorted(
        [("a", each.name) for each in packages] + [("b", each.name) for each in packages[::2]]
    )


def test_a_large_lock_stays_well_under_the_limit_on_layers():
    packages = [wheel(f"p{n}", megabytes=n) for n in range(560)] + [replace(TE, name=f"s{n}") for n in range(40)]
    made = plan(*(venv(f"v{n}", *packages[n:]) for n in range(12)))
    assert len(made.layers) + len(made.built_layers) <= 54


def test_a_compile_starts_from_the_images_own_lowest_layers():
    made = plan(venv("default", *STACK, wheel("aaa", megabytes=50), wheel("nvidia-aaa", megabytes=50)))
    (pile,) = (builder.pile for builder in made.builders)
    assert (pile.parent, pile.layers) == (made.early.parent, made.early.layers[: len(pile.layers)])
    assert "wheel-torch" in str([layer.name for layer in pile.layers])


def test_every_file_of_a_context_is_known_as_an_input_of_the_stages_that_name_it():
    """A ready image is reused while those inputs are the same, so one that went unseen would give a stale image."""
    for path in Path(__file__).with_name("golden").glob("[cps][rt]*.Dockerfile"):
        for name, stage in dockerfile_stages.parse(path.read_text()).items():
            local = [line for line in stage.lines if line.startswith("COPY") and "--from=" not in line]
            mounts = [
                each for each in re.findall(r"--mount=type=bind\S*", " ".join(stage.lines)) if "from=" not in each
            ]
            copied = sum(len(line.replace(" --link", "").split()) - 2 for line in local)
            assert len(stage.context_paths) == copied + len(mounts), name


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"imag.j2": ""}, "Did you mean image.j2?"),
        ({"image.j2": "\n{% if %}"}, "line 2"),
        ({"image.j2": "{{ x }}"}, "'x'"),
    ],
)
def test_a_broken_template_is_bad_input(overrides, said):
    with pytest.raises(BadInput, match=said):
        render(plan(venv("default")), overrides)


def test_a_context_replaces_its_own_files_and_no_others(tmp_path):
    context.write({"a/b/old": (b"1", False), "Dockerfile": (b"1", False)}, tmp_path)
    (tmp_path / "notes").write_text("mine")
    context.write({"Dockerfile": (b"2", False)}, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [context.LISTING, "Dockerfile", "notes"]
    with pytest.raises(BadInput, match="did not write"):
        context.write({"Dockerfile": (b"3", False), "notes": (b"", False)}, tmp_path)
    assert [(tmp_path / name).read_text() for name in ("notes", "Dockerfile")] == ["mine", "2"]


def test_jobs_fit_the_builders_memory():
    spec = importlib.util.spec_from_file_location("build_wheel", CHECKOUT / "docker/runtime/build_wheel.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    cases = [(64, 32, 1), (64, 32, 4), (2, 512, 1), (8, 2, 4)]
    assert [module.jobs(cores, gigabytes * 10**9, threads) for cores, gigabytes, threads in cases] == [6, 1, 2, 1]
