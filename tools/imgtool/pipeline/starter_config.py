"""Writes a first imgtool.toml."""

from pathlib import Path

import tomlkit

from imgprobe.errors import BadInput
from imgtool.check import base_image
from imgtool.config import config_file
from imgtool.config.schema import Config
from imgtool.console import note
from imgtool.locks import stacks
from imgtool.pipeline import project_options
from imgtool.pipeline.project_options import ProjectOptions
from imgtool.project import declarations, lookup, manifests, resolve

_HEADER = "# For imgtool. `imgtool schema` describes every key.\n"
_IDEAS = """# tag = "team/train:latest"
# apt = ["git"]
# setup = ["docker/setup.sh"]
"""


def init(options: ProjectOptions) -> int:
    _, origin = config_file.find(options.folder)
    if origin:
        raise BadInput(f"{origin} already contains a config.", "Edit it, or move it away first.")
    config = config_file.with_flags(Config(), options.settings)
    top: dict[str, object] = {"arch": (config.arch or "9.0,10.0,10.3").split(","), "base": config.base}
    if config.implied_platforms:
        top["platforms"] = [each.docker for each in config.implied_platforms]
    venvs = {}
    if config.stack is not None or not _has_project(options.folder):
        top = {"stack": stacks.find(config.stack or stacks.DEFAULT).name, **top}
    else:
        project = lookup.load(options.folder, config, config_file.NAME, None)
        resolved = resolve.resolve(project, project_options.platforms_of(config)[0])
        if declarations.venvs_that_need_base_torch(project, resolved) and base_image.has_no_torch(config):
            raise BadInput(
                f"The project removes torch from its lock, and the base image {config.base} has no torch.",
                "Name a base that has torch, such as NVIDIA's PyTorch image: `imgtool init --base IMAGE`.",
            )
        top["python"] = resolved.target.python
        venvs = {name: venv.model_dump(exclude_defaults=True) for name, venv in resolve.inferred_venvs(project).items()}

    path = options.folder / config_file.NAME
    tables = "\n# The first is /opt/venv, and is on PATH.\n" + tomlkit.dumps({"venvs": venvs}) if venvs else ""
    with path.open("x", encoding="utf-8") as file:
        file.write(_HEADER + tomlkit.dumps(top) + _IDEAS + tables)
    note(f"Wrote {path}. Next: imgtool check")
    return 0


def _has_project(folder: Path) -> bool:
    if manifests.is_imgtool(config_file.read_toml(folder / "pyproject.toml")):
        return False
    return (folder / "pyproject.toml").exists() or manifests.find(folder) is not None
