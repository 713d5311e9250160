"""The options that several commands share, and the way into a command's work."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from imgprobe.errors import MachineLacks, guarded

if TYPE_CHECKING:
    from imgtool.cli.planning import Flags
    from imgtool.plan.caches import Caches

Folder = Annotated[
    Path, typer.Option("-C", "--directory", exists=True, file_okay=False, metavar="DIR", help="The project's folder.")
]
Arch = Annotated[
    list[str] | None,
    typer.Option("--arch", envvar="IMGTOOL_ARCH", metavar="LIST", help="Target GPUs: 9.0,10.0,10.3 or h100,b300."),
]
Stack = Annotated[str | None, typer.Option(envvar="IMGTOOL_STACK", metavar="NAME", help="megatron or triton.")]
Base = Annotated[
    str | None, typer.Option(envvar="IMGTOOL_BASE", metavar="IMAGE", help="The base image (default: debian:13-slim).")
]
Mode = Annotated[
    str | None,
    typer.Option(
        "--ptxas-mode", envvar="IMGTOOL_PTXAS_MODE", metavar="MODE", help="auto (default), toolkit or bundled."
    ),
]
Platform = Annotated[
    list[str] | None,
    typer.Option("--platform", envvar="IMGTOOL_PLATFORM", metavar="LIST", help="linux/amd64 or linux/arm64."),
]
Tag = Annotated[
    str | None,
    typer.Option("--tag", "-t", envvar="IMGTOOL_TAG", metavar="NAME", help="Given once the image is verified."),
]
Venvs = Annotated[
    list[str] | None, typer.Option("--venv", metavar="DIR", help="A venv on this machine, or a folder of them.")
]
Driver = Annotated[
    str | None, typer.Option(envvar="IMGTOOL_DRIVER", metavar="VERSION", help="The nodes' NVIDIA driver.")
]
NoVerify = Annotated[bool, typer.Option("--no-verify", help="Tag the image without running the probes.")]
CaBundle = Annotated[
    Path | None,
    typer.Option(envvar="IMGTOOL_CA_BUNDLE", metavar="FILE", help="Authorities to trust (default: SSL_CERT_FILE)."),
]
Network = Annotated[
    str | None, typer.Option(envvar="IMGTOOL_NETWORK", metavar="MODE", help="The network of build steps, such as host.")
]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="This cell of the matrix.")]
CacheFrom = Annotated[
    list[str] | None,
    typer.Option(envvar="IMGTOOL_CACHE_FROM", metavar="REPOSITORY|DIR", help="Read this branch's cache, then main's."),
]
CacheTo = Annotated[
    list[str] | None,
    typer.Option(envvar="IMGTOOL_CACHE_TO", metavar="REPOSITORY|DIR", help="Write this branch's cache."),
]
Branch = Annotated[
    str | None, typer.Option(envvar="IMGTOOL_BRANCH", metavar="NAME", help="For caches (default: CI's, or git's).")
]
Json = Annotated[bool, typer.Option("--json", help="Print only the report, as JSON.")]
Timeout = Annotated[int, typer.Option(envvar="IMGTOOL_TIMEOUT", min=1, help="Seconds for each step of a probe.")]


def run(command: Callable[[], int]) -> NoReturn:
    def with_os_errors() -> int:
        try:
            return command()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise MachineLacks(
                f"{error}.", "Check that the path can be written to, and that its disk has room."
            ) from error

    raise typer.Exit(guarded(with_os_errors))


def joined(lists: list[str] | None) -> str | None:
    return ",".join(lists) if lists else None


def caches(folder: Path, read: list[str] | None, written: list[str] | None, branch: str | None) -> "Caches":
    from imgtool.ci import branches
    from imgtool.plan.caches import Caches

    if not read and not written:
        return Caches()
    return Caches(read or (), written or (), branch or branches.current(folder), branches.main())


def project_flags(folder: Path, ca_bundle: Path | None = None, **settings: str | list[str] | None) -> "Flags":
    from imgtool.cli.planning import Flags

    return Flags(folder, {key: joined(x) if isinstance(x, list) else x for key, x in settings.items()}, ca_bundle)
