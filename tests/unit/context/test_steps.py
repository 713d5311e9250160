"""The config's steps, search paths, labels and source builds' extras, as far as they show without Docker."""

import subprocess

import pytest

from helpers import git_commit, imgtool, run, tiny_wheel, uv_project, write_files

LOCAL = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
NATIVE = """
[project]
name = "native"
version = "1"
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
"""
SETTINGS = """
extra-build-dependencies = { native = [{ requirement = "small", match-runtime = true }] }
sources = { native = { path = "native" } }
[dependency-groups]
build = ["helper"]
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    tiny_wheel(folder / "wheels", "small", "3")
    tiny_wheel(folder / "wheels", "helper")
    write_files(folder, {"native/pyproject.toml": NATIVE, "native/a.c": "", "tools/x.sh": "echo x", ".env": "A=1"})
    return uv_project(folder, "small", "native", extra=LOCAL + SETTINGS)


def command(project, config, *words, **options):
    write_files(project, {"imgtool.toml": f'arch = "9.0"\n{config}'})
    return imgtool(*words, "-C", project, **options)


def render(project, config):
    return command(project, config, "render", "-o", project.parent / "context")


def rendered(project, config):
    result = render(project, config)
    assert result.status == 0, result
    return (project.parent / "context/Dockerfile").read_text()


def stage(dockerfile, name):
    (text,) = (each for each in dockerfile.split("\nFROM ") if each.partition("\n")[0].endswith(f" AS {name}"))
    return text


def test_system_steps_are_below_the_packages_and_final_steps_above_the_project(project):
    text = rendered(project, 'apt = ["cmake"]\n[steps]\nsystem = ["tools/x.sh"]\nfinal = ["true"]')
    packages, image = stage(text, "packages"), stage(text, "image")
    assert packages.index("--known cmake") < packages.index("steps/system-0") < packages.index("--newest cmake")
    assert stage(text, "compilers").startswith("packages ")
    assert stage(text, "venvs").startswith("packages ")
    assert image.index("COPY --link project/") < image.index("steps/final-0")


def test_a_step_gets_only_its_own_files_and_its_text_stays_text(project):
    step = "{ run = 'find . -type f; echo \"$A\" $CPATH', files = ['tools/*.sh'], env = { A = \"it's `id`\" } }"
    rendered(project, f'env-prepend.CPATH = "/a:/b"\nsteps.system = [{step}]')
    folder = project.parent / "context/steps/system-0"
    launcher = (folder / "run").read_text().replace("/step/", f"{folder}/")
    output = subprocess.check_output(["sh", "-ec", launcher], env={"PATH": "/usr/bin:/bin", "CPATH": "/c"}, text=True)
    assert output == "./tools/x.sh\nit's `id` /a:/b:/c\n"


def test_a_compile_gets_its_files_the_shared_group_and_the_runtimes_version(project):
    text = rendered(project, 'build-group = "build"\npackages.native.files = ["tools"]')
    context = project.parent / "context"
    assert (context / "package-files/native/tree/opt/project/tools/x.sh").read_text() == "echo x"
    assert "--requires=small==3" in stage(text, "compile-native")
    assert {path.name.partition("-")[0] for path in context.glob("locks/builder-*/*.whl")} == {"helper", "small"}
    assert not list(context.glob("locks/bucket-*/helper*"))


def test_only_compiles_use_the_build_base(project):
    text = rendered(project, 'build-base = "devel:1"\nbuild-apt = ["bison"]')
    assert stage(text, "build-system").startswith("devel:1 ")
    assert stage(text, "build-steps").startswith("build-packages ")
    assert stage(text, "compilers").startswith("build-steps ")
    assert "bison" not in stage(text, "packages")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ('steps.system = ["tools/y.sh"]', "names the script tools/y.sh"),
        ('steps.final = [{ run = "true", files = ["tools/y.sh"] }]', "Did you mean tools/x.sh?"),
        ('steps.final = [{ run = "true", files = [".env"] }]', "left out of every build"),
        ('steps.system = [{ run = "true", file = [] }]', "Did you mean `files`?"),
        ("steps.system = [{ files = [] }]", "either `run` or `script`"),
        ('packages.native.patches = ["no.patch"]', "names no.patch"),
        ('build-group = "biuld"', "Did you mean build?"),
        ('env-prepend.PATH = "/opt/x:$PATH"', "$PATH would not be expanded"),
        ('cmd = "a && b"', "no shell reads it"),
        ('labels.imgtool.arch = "1"', "outside imgtool.*"),
        ('source = "/opt/venv"', "where the venv default is"),
        ('source = "/lib/mine"', "belongs to the system"),
        ('venvs.a.path = "/./"', "absolute path"),
        ('venvs.a.exclude-extras = ["x"]', "needs `all-extras = true`"),
        pytest.param(f"steps.system = {['true'] * 60}\nsteps.final = {['true'] * 65}", "125 steps", id="many steps"),
        ('templates = "own"\ncommands.a.run = "true"', "leave out `commands`"),
        ('templates = "own"\nsteps.final = ["true"]', "leave out `steps.final[0]`"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(project, config, said):
    write_files(project, {"own/image.j2": "FROM packages AS image\n"})
    render(project, config).refused(2, said)


@pytest.mark.parametrize(
    ("config", "id", "status", "said"),
    [
        ('env.PATH = "/opt/ucx/bin:$PATH"', "check.env", "fail", "[env-prepend]"),
        ('env.LD_LIBRARY_PATH = "/x:${LD_LIBRARY_PATH}"', "check.env", "warn", "[env-prepend]"),
        ('build-env.A = "$HOME/x"', "check.env", "warn", "value of HOME"),
        ('env.DB_PASS = "hunter2"', "check.env", "warn", "`secrets`"),
        ("[packages.nativ]", "check.packages", "warn", "Did you mean native?"),
        ('packages.small.patches = ["a.patch"]', "check.packages", "fail", "git or sdist source"),
    ],
)
def test_check_names_a_setting_that_would_not_do_what_was_meant(project, config, id, status, said):
    assert said in command(project, config, "check", "--json").finding(id, status=status)["remedy"]


def test_sound_settings_get_no_finding(project):
    config = 'env = { PATH = "/opt/venv/bin:/usr/bin", PRICE = "$5", LD_LIBRARY_PATH = "$ORIGIN" }\n[packages.Native]'
    result = command(project, config, "check", "--json")
    assert result.findings("check.env") + result.findings("check.packages") == []


def test_a_base_from_the_environment_is_announced_if_it_replaces_the_configs(project):
    env = {"IMGTOOL_BASE": "other:1"}
    assert "IMGTOOL_BASE replaces" in command(project, 'base = "mine:1"', "check", env=env).stderr
    assert "IMGTOOL_BASE" not in command(project, "", "check", env=env).stderr


def test_labels_have_the_commit_and_say_whether_files_differ_from_it(project):
    config = 'entrypoint = "/entry.sh \'a b\'"\nlabels.com.example.team = "$rl"'
    text = rendered(project, config)
    assert 'com.example.team="\\$rl"' in text
    assert text.endswith('ENTRYPOINT ["/entry.sh", "a b"]\nCMD []\n')
    assert "image.revision" not in text

    commit = run("git", "-C", git_commit(project), "rev-parse", "HEAD").stdout.strip()
    text = rendered(project, config)
    assert f'org.opencontainers.image.revision="{commit}"' in text
    assert 'imgtool.uncommitted-changes="false"' in text
    write_files(project, {"native/a.c": "// edited"})
    assert 'imgtool.uncommitted-changes="true"' in rendered(project, config)


@pytest.mark.parametrize(("pin", "own_uv"), [(">=0.9,<0.10", True), (">=0.9", False)])
def test_the_image_gets_another_uv_only_if_the_project_needs_one(project, pin, own_uv):
    path = project / "pyproject.toml"
    path.write_text(path.read_text().replace("[tool.uv]", f'[tool.uv]\nrequired-version = "{pin}"'))
    assert ("--from=project-uv" in rendered(project, "")) == own_uv


def test_a_matrix_axis_chooses_venvs(project):
    config = '[venvs.a]\n[venvs.b]\ngroups = ["build"]\n[matrix]\nvenvs = { both = ["a", "b"], slim = "a" }'
    output = project.parent / "contexts"
    result = command(project, config, "matrix", "--format=bake", "-o", output)
    assert result.status == 0, result
    has_second = {path.parent.name: "/opt/venvs/b" in path.read_text() for path in output.glob("*/Dockerfile")}
    assert has_second == {"both": True, "slim": False}
    command(project, config.replace('"a" }', '"c" }'), "matrix").refused(2, "names c")
