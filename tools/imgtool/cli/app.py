"""Commands and their options."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from imgprobe import __version__
from imgprobe.errors import BadInput, MachineLacks, guarded
from imgprobe.probes import DEFAULT_TIMEOUT, NAMES

if TYPE_CHECKING:
    from imgtool.cli.planning import Flags

app = typer.Typer(
    help="Builds GPU training images for Hopper and Blackwell, and proves them on any CPU machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
Json = Annotated[bool, typer.Option("--json", help="Print only the report, as JSON.")]
Timeout = Annotated[int, typer.Option(envvar="IMGTOOL_TIMEOUT", min=1, help="Seconds for each step of a probe.")]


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


def _flags(folder: Path, ca_bundle: Path | None = None, **settings: str | list[str] | None) -> "Flags":
    from imgtool.cli.planning import Flags

    return Flags(folder, {key: _joined(x) if isinstance(x, list) else x for key, x in settings.items()}, ca_bundle)


@app.command()
def build(
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    tag: Tag = None,
    platform: Platform = None,
    base: Base = None,
    ptxas_mode: Mode = None,
    compression: Annotated[
        str | None, typer.Option(envvar="IMGTOOL_COMPRESSION", metavar="KIND", help="zstd (default) or gzip.")
    ] = None,
    ca_bundle: CaBundle = None,
    network: Network = None,
    min_free_gb: Annotated[
        float | None,
        typer.Option(envvar="IMGTOOL_MIN_FREE_GB", min=0, metavar="GB", help="Disk to require (default: an estimate)."),
    ] = None,
    no_verify: NoVerify = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Check the lock, build an image, verify it, and then tag it."""
    from imgtool.cli import building

    flags = _flags(
        folder,
        ca_bundle,
        stack=stack,
        arch=arch,
        tag=tag,
        platforms=platform,
        base=base,
        ptxas=ptxas_mode,
        compression=compression,
    )
    _run(lambda: building.build(flags, building.Flags(network, min_free_gb, not no_verify, timeout), as_json))


@app.command()
def check(
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    platform: Platform = None,
    driver: Driver = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    as_json: Json = False,
) -> None:
    """Say from the lock alone what cannot work on the targets."""
    from imgtool.cli import checking

    flags = _flags(folder, ca_bundle, stack=stack, arch=arch, platforms=platform, ptxas=ptxas_mode)
    _run(lambda: checking.check(flags, driver, as_json))


@app.command()
def render(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Where to write the context.")],
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    platform: Platform = None,
    base: Base = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    network: Network = None,
) -> None:
    """Write a context that plain `docker buildx build` builds."""
    from imgtool.cli import rendering

    flags = _flags(folder, ca_bundle, stack=stack, arch=arch, platforms=platform, base=base, ptxas=ptxas_mode)
    _run(lambda: rendering.render(flags, output, network))


@app.command()
def verify(
    image: Annotated[str | None, typer.Argument(help="Default: the image last built for the project.")] = None,
    venv: Venvs = None,
    folder: Folder = Path(),
    arch: Arch = None,
    probe: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"Only these: {', '.join(NAMES)}.")] = None,
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Exit 3 unless a target GPU is present.")] = False,
    user: Annotated[str | None, typer.Option(metavar="UID[:GID]", help="Run the container as this user.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Give it a read-only root, and a /tmp.")] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Prove an image or a venv for each target, on its GPU if one is here."""
    from imgprobe.verify import Request
    from imgtool.cli import verifying

    request = Request(tuple(venv or ()), _joined(arch), tuple(probe or ()), require_gpu, timeout)
    _run(lambda: verifying.verify(image, folder, request, user, read_only, as_json))


@app.command()
def audit(
    target: Annotated[str, typer.Argument(metavar="IMAGE|DIR|WHEEL|FILE")],
    folder: Folder = Path(),
    arch: Arch = None,
    driver: Driver = None,
    as_json: Json = False,
) -> None:
    """Say by reading its files whether something can work on the targets."""
    from imgtool.cli import auditing

    _run(lambda: auditing.audit(target, folder, _joined(arch), driver, as_json))


@app.command()
def patch(
    image: Annotated[str | None, typer.Argument(help="An image to add one layer to. It needs --tag.")] = None,
    tag: Tag = None,
    venv: Venvs = None,
    folder: Folder = Path(),
    arch: Arch = None,
    ptxas: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --venv, the toolkit's assembler (default: look for one).")
    ] = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    no_verify: NoVerify = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Give each Triton of an image or a venv an assembler that knows the targets."""
    flags = _flags(folder, ca_bundle, arch=arch, tag=tag, ptxas=ptxas_mode)

    def command() -> int:
        if venv and image is None:
            from imgtool.cli.patching import patch_venvs

            return patch_venvs(flags, venv, ptxas, as_json)
        if image is None or venv or ptxas:
            raise BadInput("Patch either an image or venvs.", "Give IMAGE --tag NAME, or --venv DIR [--ptxas FILE].")
        from imgtool.cli.patching_image import patch_image

        return patch_image(flags, image, not no_verify, timeout, as_json)

    _run(command)


@app.command()
def init(
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    # Not from IMGTOOL_BASE, which describes this machine, and would end up in a file that others share.
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="The base image (default: debian:13-slim).")] = None,
) -> None:
    """Write an imgtool.toml, from the folder's uv project or for a built-in stack."""
    from imgtool.cli import initialising

    _run(lambda: initialising.init(_flags(folder, stack=stack, arch=arch, base=base)))


@app.command()
def schema() -> None:
    """Print the config's JSON schema."""
    import json

    from imgtool.plan.config import Config

    print(json.dumps(Config.model_json_schema(), indent=2))
