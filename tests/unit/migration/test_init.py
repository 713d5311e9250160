"""`imgtool init` moves a Dockerfile's instructions into a config, and lists those that it cannot."""

import errno
import os
import tomllib
from pathlib import Path

import pytest

from helpers import imgtool, tiny_wheel, uv_project, write_files
from imgtool import migration
from imgtool.config.pyproject import Pyproject
from imgtool.migration import dockerfile, training_command
from imgtool.project import resolve

LOCAL = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
NO_BASE = {"IMGTOOL_BASE": None}
DOCKERFILE = """\
ARG CUDA=13.0.1
FROM example.com/cuda:${CUDA}-devel AS builder
ENV MAX_JOBS=4
RUN apt-get update && apt-get install -y --no-install-recommends autoconf git && rm -rf /var/lib/apt/lists/*
RUN git clone https://git.example/ucx && make -C ucx install
WORKDIR /app
COPY . .
RUN --mount=type=cache,target=/root/.cache uv sync --locked --extra gpu --no-dev

FROM example.com/cuda:${CUDA}-base
ARG NCCL=2.30
RUN bash -ex <<"EOF"
apt-get update
apt-get install -y \\
    git jq=1.7
EOF
COPY docker/nccl.sh /tmp/
RUN bash /tmp/nccl.sh ${NCCL} && rm /tmp/nccl.sh
RUN useradd -m app
COPY --from=builder /app /app
COPY docker/start.sh /start.sh
ENV PATH="/app/.venv/bin:/opt/ucx/bin:$PATH" GREETING="two words" HF_TOKEN=hunter2
ENV LD_LIBRARY_PATH=/opt/ucx/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
ENV TORCH_CUDA_ARCH_LIST="9.0;10.0" CACHE=$HOME/cache
LABEL team=rl
EXPOSE 8000
USER app
WORKDIR /app
ENTRYPOINT ["/start.sh"]
CMD python -m train
"""
SCRIPTS = {"docker/nccl.sh": "echo $1", "docker/start.sh": 'exec "$@"'}


def drafted(folder, text, files=(), encoding="utf-8"):
    write_files(folder, dict(files))
    (folder / "Dockerfile").write_bytes(text.encode(encoding))
    stages = dockerfile.stages(folder / "Dockerfile", {})
    return migration.Placement(folder, folder / "Dockerfile", stages, ["dev"]).draft(migration.default_target(stages))


def test_a_two_stage_dockerfile_becomes_a_config_that_renders(tmp_path):
    tiny_wheel(tmp_path / "wheels", "triton", "3.6.0")
    tables = '[project.optional-dependencies]\ngpu = ["triton"]\n[dependency-groups]\ndev = []\n'
    write_files(uv_project(tmp_path, extra=tables + LOCAL), {"Dockerfile": DOCKERFILE, **SCRIPTS})
    result = imgtool("init", cwd=tmp_path, check=True)
    text = (tmp_path / "imgtool.toml").read_text()
    assert tomllib.loads(text) == {
        "arch": ["9.0", "10.0"],
        "base": "example.com/cuda:13.0.1-base",
        "build-base": "example.com/cuda:13.0.1-devel",
        "python": "3.13",
        "source": "/app",
        "user": "app",
        "entrypoint": ["/start.sh"],
        "cmd": ["/bin/sh", "-c", "python -m train"],
        "apt": ["git", "jq=1.7"],
        "build-apt": ["autoconf"],
        "build-env": {"MAX_JOBS": "4"},
        "env": {"GREETING": "two words"},
        "env-prepend": {"PATH": ["/opt/ucx/bin"], "LD_LIBRARY_PATH": ["/opt/ucx/lib"]},
        "labels": {"team": "rl"},
        "run": {"ports": [8000]},
        "steps": {
            "system": [{"run": "bash docker/nccl.sh 2.30", "files": ["docker/nccl.sh"]}],
            "final": ["install -D ./docker/start.sh /start.sh"],
        },
        "venvs": {"default": {"groups": [], "extras": ["gpu"]}},
    }
    listed = [line.strip() for line in result.stderr.splitlines() if line.startswith("  line")]
    expected = [("5", "[steps] build"), ("22", "`secrets`"), ("24", "`[env]`")]
    for line, (number, key) in zip(listed, expected, strict=True):
        assert line.startswith(f"line {number},")
        assert key in line
        assert f"# TODO: Dockerfile {line}" in text
    assert "hunter2" not in text + result.stderr
    imgtool("render", "-o", tmp_path / "out", cwd=tmp_path, env=NO_BASE, check=True)

    def left_to_do():
        result = imgtool("check", "--json", cwd=tmp_path, env=NO_BASE)
        return result.status, [each["subject"] for each in result.findings("check.todo", status="fail")]

    assert left_to_do() == (1, [f"Dockerfile line {number}" for number, _ in expected])
    (tmp_path / "imgtool.toml").write_text(text.partition("# TODO")[0])
    assert left_to_do() == (0, [])


def test_what_a_builder_stage_pins_is_installed_in_those_versions(tmp_path):
    text = """ARG PYTHON_VERSION=3.12
    FROM debian:13 AS build
    ARG PYTHON_VERSION
    ARG A=1
    ARG WITH_B=true
    ARG C=""
    WORKDIR /scratch
    RUN pip config set global.index-url "${MIRROR}" && pip install a==2 gone && pip uninstall -y gone
    RUN pip install a==${A} && pip install a
    RUN if [ "$WITH_B" = "true" ]; then pip install "b<2"; else pip install gone; fi
    RUN if [ -n "${C}" ]; then pip install gone==${C}; fi
    COPY pyproject.toml .
    RUN pip install '.[all]' && pip uninstall -y demo
    FROM debian:13
    COPY --from=build /opt/conda /opt/conda
    WORKDIR /app
    """
    for name in "abc":
        for version in "12":
            tiny_wheel(tmp_path / "wheels", name, version)
    pyproject = f'[project]\nname = "demo"\nversion = "1"\noptional-dependencies.all = ["c"]\n{LOCAL}'
    write_files(tmp_path, {"src/Dockerfile": text, "src/Dockerfile-cloud": "FROM x", "pyproject.toml": pyproject})
    result = imgtool("init", cwd=tmp_path, check=True)
    assert "src/Dockerfile-cloud" in result.stderr
    config = (tmp_path / "imgtool.toml").read_text()
    assert ("TODO" in config, tomllib.loads(config)["source"]) == (False, "/app")
    imgtool("lock", cwd=tmp_path, check=True)
    locked = tomllib.loads((tmp_path / "pylock.toml").read_text())
    assert {each["name"]: each["version"] for each in locked["packages"]} == {"a": "1", "b": "1", "c": "2"}
    assert "python_version == '3.12'" in locked["environments"][0]


@pytest.mark.parametrize(
    ("lines", "entrypoint", "cmd"),
    [
        ('SHELL ["/bin/bash", "-lc"]\nFROM one\nENTRYPOINT train $A', ["/bin/bash", "-lc", "train $A"], None),
        ('CMD ["old"]\nFROM one\nENTRYPOINT ["new"]', ["new"], None),
        ('CMD ["old"]\nENTRYPOINT ["new"]', ["new"], ["old"]),
    ],
)
def test_the_entrypoint_and_the_command_are_those_that_buildkit_gives(tmp_path, lines, entrypoint, cmd):
    keys = drafted(tmp_path, f"FROM debian:13 AS one\n{lines}\n").keys
    assert (keys["entrypoint"], keys.get("cmd")) == (entrypoint, cmd)


def test_the_extras_of_a_setup_script_are_read_without_running_it(tmp_path):
    script = "extras = {'a': []}\nextras['b'] = other['c']\nraise SystemExit\nsetup(extras_require={'d': []})"
    assert Pyproject(write_files(tmp_path, {"setup.py": script}), {}).extra_names == ["a", "b", "d"]


def test_a_dockerfile_reads_the_same_as_windows_saves_it(tmp_path):
    assert drafted(tmp_path, DOCKERFILE.replace("\n", "\r\n"), SCRIPTS, "utf-8-sig") == drafted(tmp_path, DOCKERFILE)


def test_pip_lines_become_requirements_and_one_with_a_password_is_listed(tmp_path):
    text = """FROM python:3.12-slim
    COPY deps/gpu.txt /tmp/r.txt
    RUN pip install -U pip && pip install -r /tmp/r.txt
    COPY . /src
    WORKDIR /src
    RUN python -m pip install -e ".[train]" && pip install --index-url https://me:hunter2@x.example/ apex
    RUN python prepare.py
    """
    draft = drafted(tmp_path, text, {"deps/gpu.txt": ""})
    assert draft.keys["venvs"] == {"default": {"requirements": ["deps/gpu.txt", "."], "extras": ["train"]}}
    assert (draft.keys["python"], draft.keys["steps"]) == ("3.12", {"final": ["python prepare.py"]})
    (left,) = draft.leftovers
    assert (left.number, "requirements" in left.advice, "hunter2" in left.text) == (6, True, False)


@pytest.mark.parametrize(
    "line",
    [
        'RUN if [ "$(uname -m)" = x86_64 ]; then \\\n apt-get install -y a; pip install b; fi',
        "RUN apt-get install -y $(cat list.txt) && conda install x",
        "RUN curl -H 'Authorization: Bearer hunter2' https://x.example -o /x",
        "ENV PATH=$PATH:/opt/late/bin",
        "ADD https://x.example/a.tgz /a.tgz",
        "COPY --from=example.com/tools /bin/x /bin/x",
    ],
)
def test_a_line_that_is_not_understood_is_listed_and_not_guessed_at(tmp_path, line):
    draft = drafted(tmp_path, f"FROM debian:13\n{line}\n")
    assert draft.keys == {"base": "debian:13"}
    assert [each.number for each in draft.leftovers] == [2]
    assert "hunter2" not in str(draft.leftovers)


def test_flags_choose_the_dockerfile_its_stage_and_its_arguments(tmp_path):
    uv_project(write_files(tmp_path, {"x/image": "ARG B\nFROM $B AS one\nUSER a\nFROM one\nUSER b", "Dockerfile": "#"}))
    imgtool("init", cwd=tmp_path).refused(2, "no FROM")
    imgtool("init", "-f", "x/image", "--target=onee", cwd=tmp_path).refused(2, "Did you mean one?")
    imgtool("init", "-f", "x/image", "--target=one", "--build-arg=B=ubuntu:24.04", cwd=tmp_path, check=True)
    config = tomllib.loads((tmp_path / "imgtool.toml").read_text())
    assert (config["base"], config["user"]) == ("ubuntu:24.04", "a")


def test_the_base_has_torch_or_nvcc_where_the_lock_needs_one(tmp_path):
    tiny_wheel(tmp_path / "wheels", "nvidia-cuda-runtime-cu12", "12.8.90")
    tiny_wheel(tmp_path / "wheels", "torch", "2.9.0", requires=["nvidia-cuda-runtime-cu12"])
    setup = "from torch.utils.cpp_extension import CUDAExtension\nCUDAExtension('k', ['k.cu'])"
    write_files(tmp_path, {"k/setup.py": setup, "k/pyproject.toml": '[project]\nname = "k"\nversion = "1"'})
    for extra, arch, base in [
        ("", "9.0", "cuda:12.8.1-devel"),
        ("", "10.3", "cuda:12.9.1-devel"),
        ('exclude-dependencies = ["torch"]\n', "9.0", "nvidia/pytorch"),
    ]:
        uv_project(tmp_path, "torch", "k", extra=LOCAL + extra + 'sources.k.path = "k"')
        imgtool("init", "--arch", arch, cwd=tmp_path, check=True)
        assert base in tomllib.loads((tmp_path / "imgtool.toml").read_text())["base"]
        (tmp_path / "imgtool.toml").unlink()


def test_conflicts_give_one_cuda_no_other_hardware_and_keep_the_default_groups():
    pyproject = Pyproject(Path(), {"dependency-groups": {"dev": [], "old": [], "new": []}})
    conflicts = [
        [{"extra": name} for name in ("cpu", "tpu", "cu128", "cu130")],
        [{"group": "old"}, {"group": "new"}],
        [{"extra": "lean"}, {"group": "dev"}],
    ]
    found = {name: (each.extras, each.groups) for name, each in resolve.default_venvs(pyproject, conflicts).items()}
    assert found == {
        "default": (["cu130"], None),
        "lean": (["lean", "cu130"], []),
        "new": (["cu130"], ["new", "dev"]),
        "old": (["cu130"], ["old", "dev"]),
    }


def test_a_step_that_needs_an_unplaced_copy_is_left_with_it(tmp_path):
    text = "FROM ubuntu:24.04\nCOPY --from=example.com/tools /bin/ /opt/tools/\nRUN /opt/tools/setup\nRUN touch /done\n"
    draft = drafted(tmp_path, text)
    assert draft.keys["steps"] == {"system": ["touch /done"]}
    assert [each.number for each in draft.leftovers] == [2, 3]


def test_a_file_that_a_final_step_needs_is_copied_before_it(tmp_path):
    text = "FROM debian:13\nWORKDIR /app\nCOPY . .\nRUN uv sync\nCOPY a.sh /etc/a.sh\nRUN chmod 700 /etc/a.sh\n"
    assert drafted(tmp_path, text, {"a.sh": ""}).keys["steps"] == {
        "final": ["install -D ./a.sh /etc/a.sh", "chmod 700 /etc/a.sh"]
    }


def test_a_uv_run_that_installs_the_packages_chooses_the_venv(tmp_path):
    draft = drafted(tmp_path, "FROM ubuntu:24.04\nRUN uv run --no-dev --group cuda12 python fetch.py --extra data\n")
    assert draft.keys["venvs"] == {"default": {"groups": ["cuda12"]}}
    assert "[steps] final" in draft.leftovers[0].advice


SECRET_LINES = """\
ENV WANDB_KEY={} PGPASSWORD={}
ENV GITHUB_PAT {}
RUN wandb login {}
RUN curl -u me:{} http://localhost/a -o /a
RUN fetch --hf-token={}
RUN ["fetch", "--api-key", "{}"]
ARG NGC_KEY={}
ENV COPY=$NGC_KEY
ARG HF_TOKEN
ARG PLAIN
ENV A=$HF_TOKEN B=x-$PLAIN
RUN fetch $PLAIN
RUN apt-get install -y $PLAIN
LABEL origin=$PLAIN
RUN pip install "a @ http://localhost/a.whl?private_token={}"
ENTRYPOINT ["python", "train.py", "--password", "{}"]
CMD DB_PASS={} python train.py
"""


def test_no_secret_of_a_dockerfile_or_a_build_argument_is_written_or_shown(tmp_path):
    values = [f"madeUp{number:02}" for number in range(SECRET_LINES.count("{}") + 2)]
    text = f"FROM debian:13\n{SECRET_LINES.format(*values)}ARG V\nENV VERSION=$V\n"
    uv_project(write_files(tmp_path, {"Dockerfile": text}))
    flags = [f"--build-arg={pair}" for pair in (f"HF_TOKEN={values[-1]}", f"PLAIN={values[-2]}", "V=2.30")]
    result = imgtool("init", *flags, cwd=tmp_path, check=True)
    written = (tmp_path / "imgtool.toml").read_text()
    assert "madeUp" not in written + result.stderr + result.stdout
    assert tomllib.loads(written)["env"] == {"VERSION": "2.30"}
    assert 'hf_token = { env = "HF_TOKEN" }' in written
    assert [number for number in range(2, 19) if f"TODO: Dockerfile line {number}," not in written] == [11]


def test_what_the_dockerfiles_ignore_file_leaves_out_stays_out(tmp_path):
    files = {"docker/Dockerfile": "FROM debian:13", "docker/Dockerfile.dockerignore": "data", "data/a": "", "b": ""}
    imgtool("init", cwd=uv_project(write_files(tmp_path, {**files, "token.txt": "x"})), check=True)
    result = imgtool("render", "-o", tmp_path / "out", cwd=tmp_path, check=True)
    assert {"b", "data", "token.txt"} & set(os.listdir(tmp_path / "out/project/opt/project")) == {"b"}
    assert "!token.txt to Dockerfile.dockerignore" in result.stderr


def test_a_full_disk_leaves_no_config(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    imgtool("init", "--stack=triton", cwd=tmp_path).refused(3, "imgtool.toml cannot be written")
    assert not os.listdir(tmp_path)


MAIN = "if __name__ == '__main__': main()"
TORCHRUN = "torchrun --nproc-per-node gpu --master-addr 127.0.0.1"


@pytest.mark.parametrize(
    ("files", "keys", "expected"),
    [
        ({"train.py": ""}, {"cmd": ["python3", "-u", "/opt/project/train.py", "--lr=1"]}, "python train.py --lr=1"),
        (
            {"src/a/train.py": ""},
            {"cmd": ["/bin/sh", "-c", "torchrun --nnodes 4 -m a.train"]},
            f"{TORCHRUN} -m a.train",
        ),
        ({"train.sh": ""}, {"entrypoint": ["/start.sh"], "cmd": ["./train.sh"]}, "bash ./train.sh"),
        ({"pyproject.toml": "project.scripts = {a-train = 'a:b', serve = 'a:c'}"}, {}, "a-train"),
        (
            {"sft.py": "", "README.md": "$ accelerate launch \\\n sft.py a.yml # go"},
            {},
            "accelerate launch sft.py a.yml",
        ),
        ({"train.py": f"init_process_group()\n{MAIN}", "go.sh": "python train.py $X"}, {}, f"{TORCHRUN} train.py"),
        ({"a/__init__.py": "", "a/train.py": MAIN}, {"cmd": ["sleep", "infinity"]}, "python -m a.train"),
        (
            {"serve.py": MAIN, "train_tokenizer.py": MAIN, "trainer.py": "class A: ..."},
            {"cmd": ["python", "serve.py"]},
            None,
        ),
        (
            {
                "train.py": "",
                "README.md": "python train.py --hf-token=madeUp00\npython gone/train.py\npython train.py c=X.yaml",
            },
            {},
            None,
        ),
    ],
)
def test_the_training_command_is_found(tmp_path, files, keys, expected):
    found = training_command.proposal(write_files(tmp_path, files), keys)
    assert (found and found[0]) == expected


def test_the_proposed_job_ends_by_itself_and_cannot_fail_a_build(tmp_path):
    imgtool("init", cwd=uv_project(write_files(tmp_path, {"train.py": f"import gone\n{MAIN}"})), check=True)
    config = tomllib.loads((tmp_path / "imgtool.toml").read_text())
    assert {"run": ["python", "train.py"], "gpu": True, "steps": 3}.items() <= config["commands"]["train"].items()
    assert {waiver["id"] for waiver in config["waive"]} == {"commands.train", "simulate.commands.train"}
    assert "waiver" not in imgtool("check", cwd=tmp_path, check=True).stdout
