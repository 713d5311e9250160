"""Builds the nemotron stack, verifies its recipes, and says on which GPUs the whole of Nemotron 3 Nano fits.

usage: tools/dev python benchmarks/nemotron.py FOLDER [--only {build,verify,fit}...] [--gpu GPU...]

FOLDER gets the reports and logs. A run for a few GPUs keeps the others' results in the table.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

EXAMPLE = Path(__file__).absolute().parents[1] / "examples/nemotron"
STACK, IMAGE = "imgtool-nemotron:stack", "imgtool-nemotron:benchmark"
ON_BLACKWELL = (8, ("bf16", "mxfp8", "nvfp4"))
# Each system's number of GPUs, and its precisions.
SYSTEMS = {"h100": (16, ("bf16", "fp8")), **dict.fromkeys(("b200", "gb200", "b300", "gb300"), ON_BLACKWELL)}
PARTS = ("build", "verify", "fit")


def imgtool(folder, name, *arguments, cwd=EXAMPLE):
    """Return whether it passed."""
    began = time.monotonic()
    with (folder / f"{name}.log").open("w") as log:
        command = [sys.executable, "-m", "imgtool", *map(str, arguments)]
        status = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode
    print(f"{name}: exit status {status} after {time.monotonic() - began:.0f} s", file=sys.stderr)
    return status == 0


def cell(report):
    if not report.exists():
        return "not run"
    verdict = next(each for each in json.loads(report.read_text())["findings"] if each["id"] == "simulate.run")
    seen = verdict["evidence"]
    if not seen.get("needed") or (verdict["status"] != "pass" and seen["fit"] != "does not fit"):
        return verdict["status"]
    return f"{seen['fit']}, {seen['needed'] / 2**30:.1f} of {seen['memory'] / 2**30:.1f} GiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS, help="with no name, only print the table")
    parser.add_argument("--gpu", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    building = ["build", "--stack=nemotron", "--arch=9.0,10.0,10.3", "--no-verify", "--tag"]
    # The example's image has the stack's layers, with its own files and a command for B300 alone.
    for name, tag, project in (("stack", STACK, folder), ("example", IMAGE, EXAMPLE)):
        if "build" in options.only and not imgtool(folder, name, *building, tag, cwd=project):
            sys.exit(f"The build failed. See {folder}/{name}.log.")
    verifying = ["verify", STACK, "--recipe=all", "--report", folder / "verify"]
    is_sound = "verify" not in options.only or imgtool(folder, "verify", *verifying, cwd=folder)
    for gpu in options.gpu if "fit" in options.only else ():
        size, precisions = SYSTEMS[gpu]
        for precision in precisions:
            name = f"{gpu}-{precision}"
            flags = [f"--simulate={gpu}", f"--world-size={size}", "--steps=4", "--report", folder / name]
            imgtool(folder, name, "run", *flags, IMAGE, "--", "python", "pretrain.py", "--precision", precision)

    print("| GPUs | BF16 | FP8 or MXFP8 | NVFP4 |\n" + "|---" * 4 + "|")
    for gpu, (size, precisions) in SYSTEMS.items():
        cells = [cell(folder / f"{gpu}-{precision}/report.json") for precision in precisions]
        print(f"| {size} {gpu.upper()} |", " | ".join([*cells, ""][:3]), "|")
    return not is_sound


if __name__ == "__main__":
    sys.exit(main())
