"""The `imgprobe` command, for use inside an image or on a node with no engine."""

from __future__ import annotations

import argparse
import json
import sys

from imgprobe import __version__, arch, devices, drivers, manifest, output, probes
from imgprobe.assembler import patch, rule
from imgprobe.audit.run import ImageConfig, audit_image, audit_paths
from imgprobe.errors import BadInput, guarded
from imgprobe.findings import Finding
from imgprobe.verify import Request, verify


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="imgprobe", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"imgprobe {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    verifying = commands.add_parser("verify", help="prove the venvs here for each target", allow_abbrev=False)
    auditing = commands.add_parser("audit", help="read files for what cannot work on each target", allow_abbrev=False)
    auditing.add_argument("path", nargs="*", help="folders, wheels or libraries (default: this image)")
    auditing.add_argument("--driver", metavar="VERSION", help="the nodes' NVIDIA driver")
    patching = commands.add_parser("patch", help="give Triton an assembler for each target", allow_abbrev=False)
    for command in (verifying, auditing, patching):
        command.add_argument(
            "--arch", action="append", required=command is patching, metavar="LIST", help="such as 9.0,10.3"
        )
        command.add_argument("--json", action="store_true", help="print only the report, as JSON")
    for command in (verifying, patching):
        command.add_argument("--venv", action="append", metavar="DIR", help="a venv, or a folder of them")
        command.add_argument("--all", action="store_true", help="search the whole file system for venvs")
    verifying.add_argument("--probe", action="append", metavar="NAME", help="only these: " + ", ".join(probes.NAMES))
    verifying.add_argument("--require-gpu", action="store_true", help="exit 3 unless a target GPU is present")
    verifying.add_argument("--timeout", type=_seconds, default=probes.DEFAULT_TIMEOUT, help="seconds for each step")
    patching.add_argument("--ptxas", metavar="FILE", help="the toolkit's assembler (default: look for one)")
    patching.add_argument("--ptxas-mode", choices=rule.MODES, default="auto")
    # For imgtool's own use in its containers.
    for command in (verifying, auditing):
        command.add_argument("--image-config", type=json.loads, help=argparse.SUPPRESS)
    patching.add_argument("--spare", help=argparse.SUPPRESS)
    patching.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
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
    return audit_image("", ImageConfig(**args.image_config) if args.image_config else None, gpus, driver)


def _main() -> int:
    args = _parser().parse_args()
    targets = ",".join(args.arch) if args.arch else None
    if args.command == "patch":
        if not args.venv and not args.all:
            raise BadInput("No venv was named.", "Give --venv DIR, or --all.")
        wanted = arch.parse(targets)
        found = patch.patch(args.venv or (), wanted.gpus, args.ptxas_mode, args.ptxas, args.all, args.spare)
        if args.record:
            manifest.record(str(wanted), args.venv or (), found)
    elif args.command == "audit":
        found = _audit(args, targets)
    else:
        folders, chosen = tuple(args.venv or ()), tuple(args.probe or ())
        request = Request(folders, targets, chosen, args.require_gpu, args.timeout, args.all, args.image_config)
        found = verify(request, manifest.read(), devices.detect(), output.progress)
    return output.conclude(found, args.json)


if __name__ == "__main__":
    sys.exit(guarded(_main))
