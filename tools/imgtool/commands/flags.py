"""The options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from imgtool.engine.bakefile import Caches
    from imgtool.project.cells import ProjectOptions

Folder = Annotated[
    Path, typer.Option("-C", "--directory", exists=True, file_okay=False, metavar="DIR", help="The project's folder.")
]
Arch = Annotated[
    list[str] | None,
    typer.Option("--arch", envvar="IMGTOOL_ARCH", metavar="LIST", help="Target GPUs: 9.0,10.0,10.3 or h100,b300."),
]
Stack = Annotated[
    str | None,
    typer.Option(
        envvar="IMGTOOL_STACK", metavar="<megatron|nemotron|triton>", help="Use a built-in stack, not the project."
    ),
]
Base = Annotated[
    str | None, typer.Option(envvar="IMGTOOL_BASE", metavar="IMAGE", help="The base image (default: debian:13-slim).")
]
Mode = Annotated[
    str | None,
    typer.Option(
        "--ptxas-mode",
        envvar="IMGTOOL_PTXAS_MODE",
        metavar="<auto|toolkit|bundled>",
        help="Which ptxas Triton uses (default: auto).",
    ),
]
Platform = Annotated[
    list[str] | None,
    typer.Option("--platform", envvar="IMGTOOL_PLATFORM", metavar="LIST", help="linux/amd64, linux/arm64 or both."),
]
Tag = Annotated[
    str | None,
    typer.Option(
        "--tag", "-t", envvar="IMGTOOL_TAG", metavar="NAME", help="The tag that the image gets once it passes."
    ),
]
Venvs = Annotated[
    list[str] | None, typer.Option("--venv", metavar="DIR", help="A venv on this machine, or a folder of them.")
]
Driver = Annotated[
    str | None,
    typer.Option(envvar="IMGTOOL_DRIVER", metavar="VERSION", help="The NVIDIA driver version of the GPU nodes."),
]
NoVerify = Annotated[bool, typer.Option("--no-verify", help="Tag the image without running the probes.")]
CaBundle = Annotated[
    Path | None,
    typer.Option(envvar="IMGTOOL_CA_BUNDLE", metavar="FILE", help="CA certificates to trust (default: SSL_CERT_FILE)."),
]
Network = Annotated[
    str | None, typer.Option(envvar="IMGTOOL_NETWORK", metavar="MODE", help="The network of build steps, such as host.")
]
ImageOrLast = Annotated[str | None, typer.Argument(help="Default: the image last built for the project.")]
Variables = Annotated[
    list[str] | None,
    typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="Set or pass on an environment variable."),
]
Volumes = Annotated[
    list[str] | None,
    typer.Option("--volume", "-v", metavar="PATH[:TARGET][:ro]", help="Also mount this, such as data."),
]
VariableFiles = Annotated[
    list[Path] | None,
    typer.Option("--env-file", exists=True, dir_okay=False, metavar="FILE", help="Set the variables of a .env file."),
]
Ports = Annotated[
    list[str] | None,
    typer.Option("--publish", "-p", metavar="[HOST:]PORT", help="Reach this port of the container at localhost."),
]
ContainerNetwork = Annotated[
    str | None,
    typer.Option("--network", envvar="IMGTOOL_NETWORK", metavar="MODE", help="The container's network, such as host."),
]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Use only this cell of the matrix.")]
CacheFrom = Annotated[
    list[str] | None,
    typer.Option(envvar="IMGTOOL_CACHE_FROM", metavar="REPOSITORY|DIR", help="Read this branch's cache, then main's."),
]
CacheTo = Annotated[
    list[str] | None,
    typer.Option(envvar="IMGTOOL_CACHE_TO", metavar="REPOSITORY|DIR", help="Write this branch's cache."),
]
Branch = Annotated[
    str | None,
    typer.Option(
        envvar="IMGTOOL_BRANCH", metavar="NAME", help="The branch that names caches (default: CI's, or git's)."
    ),
]
Engine = Annotated[
    str | None,
    typer.Option(metavar="<docker|podman>", help="The engine (default: $IMGTOOL_ENGINE, or Docker if it is here)."),
]
Json = Annotated[bool, typer.Option("--json", help="Print only the report, as JSON.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show the commands that are run, such as docker and uv.")]
Timeout = Annotated[int, typer.Option(envvar="IMGTOOL_TIMEOUT", min=1, help="Seconds for each step of a probe.")]


_CONFIG_KEYS = {
    "stack": "stack",
    "arch": "arch",
    "tag": "tag",
    "platform": "platforms",
    "base": "base",
    "ptxas_mode": "ptxas",
    "compression": "compression",
}


def joined(lists: list[str] | None) -> str | None:
    return ",".join(lists) if lists else None


def caches(folder: Path, read: list[str] | None, written: list[str] | None, branch: str | None) -> "Caches":
    from imgtool import ci
    from imgtool.engine.bakefile import Caches

    if not read and not written:
        return Caches()
    return Caches(read or (), written or (), branch or ci.current_branch(folder), ci.main_branch())


def project_options(context: typer.Context, folder: Path, ca_bundle: Path | None = None) -> "ProjectOptions":
    """Collect those of the running command's options that override a key of the config."""
    from imgtool.project.cells import ProjectOptions

    settings, from_environment = {}, set()
    for parameter, key in _CONFIG_KEYS.items():
        value = context.params.get(parameter)
        settings[key] = joined(list(value)) if isinstance(value, list | tuple) else value
        source = context.get_parameter_source(parameter)
        if source and source.name == "ENVIRONMENT":
            from_environment.add(key)
    return ProjectOptions(folder, settings, ca_bundle, frozenset(from_environment))
