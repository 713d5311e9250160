"""`imgtool lock` fixes the versions of what builds a package from source."""

import os
import re
import tarfile

from helpers import imgtool, serving, tiny_wheel, uv_project, write_files

PYPROJECT = '[project]\nname = "{}"\nversion = "1"\n[build-system]\nrequires = [{}]\nbuild-backend = "backend"\n'


def test_the_same_locks_give_the_same_build_requirements(tmp_path):
    index, project = tmp_path / "index", tmp_path / "project"
    for name in ("backend", "helper", "ninja"):
        tiny_wheel(index / name, name, "1", requires=["helper"] * (name == "backend"))
    write_files(project, {"own/pyproject.toml": PYPROJECT.format("own", '"backend"')})
    write_files(tmp_path, {"theirs-1/pyproject.toml": PYPROJECT.format("theirs", '"helper", "torch"')})
    os.mkdir(index / "theirs")
    with tarfile.open(index / "theirs/theirs-1.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "theirs-1", "theirs-1")

    with serving(index, login="me:madeUp00") as address:
        url = f"http://me:madeUp00@{address}/"
        settings = f'[tool.uv]\nsources.own.path = "own"\nindex = [{{ url = "{url}", default = true }}]'
        uv_project(project, "own", "theirs", extra=settings)
        options = {"env": {"UV_NO_CACHE": "1"}, "cwd": project}
        render = ["render", "--arch=9.0", "-o", tmp_path / "out"]

        def pins():
            imgtool(*render, cwd=project, check=True)
            return sorted(re.findall(r"--requires[= ]'?(\w+==\w+)", (tmp_path / "out/Dockerfile").read_text()))

        assert pins() == []
        imgtool("lock", **options, check=True)
        tiny_wheel(index / "helper", "helper", "2")
        imgtool("lock", **options, check=True)
        assert pins() == ["backend==1", "helper==1", "helper==1", "ninja==1"]
        assert "helper, for own, 1 to 2" in imgtool("lock", "--upgrade-package=helper", **options, check=True).stderr
        assert pins() == ["backend==1", "helper==2", "helper==2", "ninja==1"]

        write_files(project, {"own/pyproject.toml": PYPROJECT.format("own", '"backend>=2"')})
        imgtool(*render, cwd=project).refused(2, "out of date", "imgtool lock")
