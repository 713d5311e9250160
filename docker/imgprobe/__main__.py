"""The `imgprobe` command, for use inside an image or on a node without Docker."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from imgprobe import __version__, arch, drivers, manifest, probe_list, recipes, stored_commands, waivers
from imgprobe.assembler import patch, selection
from imgprobe.audit.run import audit_image, audit_paths
from imgprobe.declarations import Declarations
from imgprobe.errors import BadInput, guarded
from imgprobe.findings import Finding
from imgprobe.harness.verification import Request, validate, verify_here
from imgprobe.report import identity, output
from imgprobe.report.destination import Reporting


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="imgprobe", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"imgprobe {__version__}")
    actions = parser.add_subparsers(dest="command", required=True)
    verifying = actions.add_parser("verify", help="prove the venvs here for each target", allow_abbrev=False)
    auditing = actions.add_parser("audit", help="read files for what cannot work on each target", allow_abbrev=False)
    auditing.add_argument("path", nargs="*", help="folders, wheels or libraries (default: this image)")
    auditing.add_argument("--driver", metavar="VERSION", help="the nodes' NVIDIA driver")
    patching = actions.add_parser("patch", help="give Triton a ptxas for each target", allow_abbrev=False)
    for command in (verifying, auditing, patching):
        command.add_argument(
            "--arch", action="append", required=command is patching, metavar="LIST", help="such as 9.0,10.3"
        )
        command.add_argument("--json", action="store_true", help="print only the report, as JSON")
    for command in (verifying, patching):
        command.add_argument("--venv", action="append", metavar="DIR", help="a venv, or a folder of them")
        command.add_argument("--all", action="store_true", help="search the whole file system for venvs")
    verifying.add_argument(
        "--probe", action="append", metavar="NAME", help="only these: " + ", ".join(probe_list.NAMES)
    )
    verifying.add_argument("--require-gpu", action="store_true", help="exit 3 unless a target GPU is present")
    verifying.add_argument("--timeout", type=_seconds, default=probe_list.DEFAULT_TIMEOUT, help="seconds for each step")
    verifying.add_argument(
        "--recipe", action="append", metavar="NAME", help=f"{', '.join(recipes.NAMES)} or all (default: dense)"
    )
    verifying.add_argument("--ranks", type=int, metavar="N", help="GPUs to use together, or CPU ranks if there is none")
    verifying.add_argument("--report", type=Path, metavar="DIR", help="write JSON, JUnit XML, Markdown and logs here")
    verifying.add_argument("--baseline", type=Path, metavar="REPORT", help="say what has changed since this report")
    verifying.add_argument("--image", metavar="NAME@DIGEST", help="what this container was started from")
    verifying.add_argument("--quiet", action="store_true", help="show no progress")
    patching.add_argument("--ptxas", metavar="FILE", help="the toolkit's ptxas (default: look for one)")
    patching.add_argument("--ptxas-mode", choices=selection.MODES, default="auto")
    # These are for the command lines that imgtool writes into Dockerfiles and Kubernetes Jobs.
    verifying.add_argument("--commands", help=argparse.SUPPRESS)
    patching.add_argument("--spare", help=argparse.SUPPRESS)
    patching.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    patching.add_argument("--waive", default="[]", help=argparse.SUPPRESS)
    return parser


def _seconds(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds, 1 or more")
    return int(text)


def _audit(args: argparse.Namespace, targets: str | None) -> list[Finding]:
    recorded = manifest.read()
    gpus = arch.parse(targets or (recorded.arch if recorded else None)).gpus
    driver = None if args.driver is None else drivers.parse(args.driver)
    if args.path:
        return audit_paths(args.path, gpus, driver)
    found = audit_image("", None, gpus, driver)
    return waivers.apply(found, waivers.stored())


def _verify(args: argparse.Namespace, targets: str | None) -> int:
    request = Request(
        venvs=tuple(args.venv or ()),
        arch=targets,
        probes=tuple(args.probe or ()),
        require_gpu=args.require_gpu,
        timeout=args.timeout,
        everywhere=args.all,
        recipes=tuple(args.recipe or ()),
        ranks=args.ranks,
        commands=tuple(stored_commands.parse(args.commands)) if args.commands else (),
        declarations=Declarations(systems=arch.systems(targets)),
        image=args.image,
    )
    validate(request)
    reporting = Reporting(args.report, args.baseline, args.quiet)
    with reporting.watcher as watcher:
        found = verify_here(request, watcher)
    return reporting.conclude([_checked(args), *found], args.json)


def _checked(args: argparse.Namespace) -> Finding:
    if args.command == "audit" and args.path:
        return identity.checked_paths("files", args.path)
    if args.command == "verify" and args.image:
        return identity.checked_image(args.image)
    if args.command != "audit" and args.venv and not args.all:
        return identity.checked_paths("venv", args.venv)
    return identity.checked("image", "/", "the image or machine that imgprobe ran in")


def _main() -> int:
    args = _parser().parse_args()
    targets = ",".join(args.arch) if args.arch else None
    if args.command == "verify":
        return _verify(args, targets)
    if args.command == "patch":
        if not args.venv and not args.all:
            raise BadInput("No venv was named.", "Give --venv DIR, or --all.")
        wanted = arch.parse(targets)
        found = patch.patch(args.venv or (), wanted.gpus, args.ptxas_mode, args.ptxas, args.all, args.spare)
        if args.record:
            manifest.record(str(wanted), args.venv or (), found)
        found = waivers.apply(found, waivers.parse(args.waive))
    else:
        found = _audit(args, targets)
    return output.conclude([_checked(args), *found], args.json)


if __name__ == "__main__":
    sys.exit(guarded(_main))
