"""imgtool's reading of a project's files, against what BuildKit itself does with them."""

import os
import random
import uuid

import pytest

from helpers import docker, write_files
from imgtool import context
from imgtool.context.file_tree import FileTree

pytestmark = pytest.mark.engine

NAMES = ["a", "b", "data", "Data", "a.ckpt", "b.json", ".hid", "a b", "é+(1)"]
WILDCARDS = ["*", "*", "**", "**", "?", "*.json", "**.ckpt", "a*", "a**", "*a*", "[a-c]", "[^a]", "[dD]ata", "a\\.ckpt"]
TREE = [
    "deploy/prod/notes/list.csv",
    "deploy/prod/notes/README.md",
    "Data/x.ckpt",
    "data/x.json",
    "data/y",
    "x.ckpt",
]
KNOWN = [
    "**/notes\n!deploy/prod/notes/README.md",
    "**.ckpt",
    "**/data",
    "data\n!**/*.json",
    "*\n!**/*.json\ndata",
    "\ufeff/data/\r\n# Data\r\n ! ./data/../data/y \r\n",
]
CASES = int(os.environ.get("DOCKERIGNORE_CASES", "60"))


def generated(seed):
    choose = random.Random(seed)
    paths = {"/".join(choose.choices(NAMES, k=choose.randint(1, 4))) for _ in range(40)}
    paths = sorted(paths - context.folders_of(paths))
    lines = []
    for _ in range(choose.randint(1, 6)):
        parts = choose.choice(paths).split("/")[: choose.randint(1, 3)]
        pattern = "/".join(choose.choice(WILDCARDS) if choose.random() < 0.4 else part for part in parts)
        start = choose.choice(["", "", "!"]) + choose.choice(["", "", "", "/", "./", "**/"])
        lines.append(start + pattern + choose.choice(["", "", "", "/", "/**"]))
    return paths, "\n".join(lines)


def copied_by_buildkit(folders, scratch):
    """Each folder is a named context, which has a .dockerignore of its own, so that one build serves many."""
    lines = [f"COPY --from=c{number} / /{number}/" for number in range(len(folders))]
    write_files(scratch, {"main/Dockerfile": "\n".join(["FROM scratch", *lines])})
    contexts = [f"--build-context=c{number}={folder}" for number, folder in enumerate(folders)]
    docker("buildx", "build", *contexts, f"--output=type=local,dest={scratch / 'out'}", scratch / "main")
    return [scratch / "out" / str(number) for number in range(len(folders))]


@pytest.mark.parametrize("first", range(0, CASES, 30))
def test_dockerignore_gives_what_buildkit_copies(tmp_path, first):
    cases = [generated(seed) for seed in range(first, first + 30)]
    if first == 0:
        cases += [(TREE, text) for text in KNOWN]
    # The contents are new each time, so that nothing comes from BuildKit's cache.
    folders = [
        write_files(tmp_path / uuid.uuid4().hex, {**dict.fromkeys(paths, uuid.uuid4().hex), ".dockerignore": text})
        for paths, text in cases
    ]
    for folder, out, (_, text) in zip(folders, copied_by_buildkit(folders, tmp_path), cases, strict=True):
        theirs = {str(path.relative_to(out)) for path in out.rglob("*")}
        # Where BuildKit's two matchers disagree, it makes an empty file and withholds the content.
        emptied = {name for name in theirs if (out / name).is_file() and not (out / name).stat().st_size}
        ours = FileTree(folder).names
        assert not ours & emptied, text
        assert ours | emptied | context.folders_of(emptied) == theirs, text


def test_an_edit_that_keeps_a_files_size_and_time_reaches_buildkit(tmp_path):
    source, folder = tmp_path / "conf.py", tmp_path / uuid.uuid4().hex
    for text in ("rate = 1", "rate = 2"):
        source.write_text(text)
        os.utime(source, (10**9, 10**9))
        context.write({"Dockerfile": (b"FROM scratch\nCOPY conf.py /", False), "conf.py": source}, folder)
        docker("buildx", "build", f"--output=type=local,dest={tmp_path / text}", folder)
        assert (tmp_path / text / "conf.py").read_text() == text


def test_a_build_cache_in_the_project_is_left_out(tmp_path):
    if "containerd" not in docker("info", "--format={{.DriverStatus}}"):
        pytest.skip("needs the containerd image store")
    write_files(tmp_path, {"Dockerfile": "FROM scratch\nCOPY Dockerfile /"})
    cache = f"--cache-to=type=local,dest={tmp_path}/.cache/main"
    docker("buildx", "build", cache, "--output=type=cacheonly", tmp_path)
    assert FileTree(tmp_path).names == {"Dockerfile"}
    (tmp_path / ".cache/main/ingest").rmdir()
    assert FileTree(tmp_path).names == {"Dockerfile"}
