"""Commands and their options."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from imgprobe import __version__
from imgprobe.errors import MachineLacks, guarded
from imgprobe.probes import DEFAULT_TIMEOUT, NAMES

app = typer.Typer(
    help="Builds GPU training images for Hopper and Blackwell, and proves them on any CPU machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class PtxasMode(StrEnum):
    auto = "auto"
    toolkit = "toolkit"
    bundled = "bundled"


class Compression(StrEnum):
    zstd = "zstd"
    gzip = "gzip"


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
    PtxasMode | None,
    typer.Option("--ptxas-mode", envvar="IMGTOOL_PTXAS_MODE", help="How Triton's assembler is chosen (default: auto)."),
]
CaBundle = Annotated[
    Path | None,
    typer.Option(envvar="IMGTOOL_CA_BUNDLE", metavar="FILE", help="Authorities to trust (default: SSL_CERT_FILE)."),
]
Network = Annotated[
    str | None, typer.Option(envvar="IMGTOOL_NETWORK", metavar="MODE", help="The network of build steps, such as host.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only the report, as JSON.")]
Timeout = Annotated[int, typer.Option(envvar="IMGTOOL_TIMEOUT", min=1, help="Seconds for each step of a probe.")]
RequireGpu = Annotated[bool, typer.Option("--require-gpu", help="Exit 3 unless a target GPU is present.")]


def _run(command: Callable[[], int]) -> NoReturn:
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


def _joined(lists: list[str] | None) -> str | None:
    return ",".join(lists) if lists else None


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"imgtool {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def build(
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    tag: Annotated[
        str | None, typer.Option("--tag", "-t", envvar="IMGTOOL_TAG", help="Given once the image is verified.")
    ] = None,
    base: Base = None,
    ptxas_mode: Mode = None,
    compression: Annotated[
        Compression | None, typer.Option(envvar="IMGTOOL_COMPRESSION", help="Of the layers (default: zstd).")
    ] = None,
    ca_bundle: CaBundle = None,
    network: Network = None,
    min_free_gb: Annotated[
        float | None, typer.Option(envvar="IMGTOOL_MIN_FREE_GB", min=0, help="Disk to require (default: an estimate).")
    ] = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Tag the image without running the probes.")] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Build an image, verify it, and then tag it."""

    def command() -> int:
        from imgtool.cli import building, planning

        flags = planning.Flags(folder, stack, _joined(arch), base, ptxas_mode and ptxas_mode.value, ca_bundle)
        options = building.Flags(tag, compression and compression.value, network, min_free_gb, not no_verify, timeout)
        return building.build(flags, options, as_json)

    _run(command)


@app.command()
def render(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Where to write the context.")],
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    base: Base = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    network: Network = None,
) -> None:
    """Write a context that plain `docker buildx build` builds."""

    def command() -> int:
        from imgtool.cli import planning, rendering

        flags = planning.Flags(folder, stack, _joined(arch), base, ptxas_mode and ptxas_mode.value, ca_bundle)
        return rendering.render(flags, output, network)

    _run(command)


@app.command()
def verify(
    image: Annotated[str | None, typer.Argument(help="Default: the image last built for the project.")] = None,
    venv: Annotated[
        list[str] | None, typer.Option(metavar="DIR", help="A venv on this machine, or a folder of them.")
    ] = None,
    folder: Folder = Path(),
    arch: Arch = None,
    probe: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"Only these: {', '.join(NAMES)}.")] = None,
    require_gpu: RequireGpu = False,
    user: Annotated[str | None, typer.Option(metavar="UID[:GID]", help="Run the container as this user.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Give it a read-only root, and a /tmp.")] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Prove an image or a venv for each target: on its GPU if one is here, and otherwise as far as a CPU can."""

    def command() -> int:
        from imgprobe.verify import Request
        from imgtool.cli import verifying

        request = Request(tuple(venv or ()), _joined(arch), tuple(probe or ()), require_gpu, timeout)
        return verifying.verify(image, folder, request, user, read_only, as_json)

    _run(command)


@app.command()
def patch(
    venv: Annotated[list[str], typer.Option(metavar="DIR", help="A venv on this machine, or a folder of them.")],
    arch: Arch = None,
    ptxas: Annotated[
        str | None, typer.Option(metavar="FILE", help="The toolkit's assembler (default: look for one).")
    ] = None,
    ptxas_mode: Mode = None,
    as_json: Json = False,
) -> None:
    """Give each Triton an assembler that knows the targets."""

    def command() -> int:
        from imgtool.cli import patching

        return patching.patch_venvs(venv, _joined(arch), ptxas, ptxas_mode and ptxas_mode.value, as_json)

    _run(command)
