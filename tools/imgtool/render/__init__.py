"""From a Plan to the files of a build context. The same Plan always gives the same bytes."""

from typing import NamedTuple

import jinja2

from imgprobe import manifest
from imgtool import resources
from imgtool.plan import packages
from imgtool.plan.model import Plan
from imgtool.render import quoting

_LIBRARY = "/opt/imgtool"
_TOOLS = ("online", "fetch", "install_wheels.py", "link-toolkit")


class ContextFile(NamedTuple):
    content: bytes
    executable: bool = False


def render(plan: Plan) -> dict[str, ContextFile]:
    templates = _environment()
    files = {
        "Dockerfile": ContextFile(templates.get_template("Dockerfile.j2").render(plan=plan).encode()),
        "root/usr/local/bin/imgprobe": ContextFile(
            templates.get_template("imgprobe.j2").render(plan=plan).encode(), True
        ),
    }
    for name in (*_TOOLS, *(build.prepare for build in plan.builds if build.prepare)):
        files[f"tools/{name}"] = ContextFile((resources.RUNTIME / name).read_bytes(), executable=True)

    locks = [(layer.name, part) for layer in plan.layers for part in layer.parts]
    locks += [(f"compile-{build.name}", build.needs) for build in plan.builds]
    for stage, part in locks:
        files[f"locks/{stage}/{part.lock_name}"] = ContextFile(packages.write(part.packages).encode())

    in_image = {f"{_LIBRARY}/{path}": source for path, source in resources.probe_sources().items()}
    in_image[f"{_LIBRARY}/imgtool_home.py"] = (resources.RUNTIME / "imgtool_home.py").read_bytes()
    in_image[manifest.PATH] = manifest.Manifest(str(plan.arch), tuple(v.path for v in plan.venvs)).to_json().encode()
    for venv in plan.venvs:
        in_image[f"{venv.site_packages}/imgtool.pth"] = f"{_LIBRARY}\nimport imgtool_home\n".encode()
    files.update({f"root{path}": ContextFile(content) for path, content in in_image.items()})
    return dict(sorted(files.items()))


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(resources.TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(sh=quoting.shell_word, assignments=quoting.assignments)
    environment.globals["secrets"] = "--mount=type=secret,id=ca --mount=type=secret,id=netrc"
    return environment
