"""Runs a command on a simulated GPU: `python -m imgprobe.simulation.run b300 -- python train.py`."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from imgprobe import arch, findings
from imgprobe.errors import BadInput, guarded
from imgprobe.gpus import Gpu
from imgprobe.simulation import simulator, text, verdicts
from imgprobe.simulation.summary import Summary

_SECONDS_TO_STOP = 30


def run_command(
    command: Sequence[str], gpu: Gpu, count: int = 1, environment: Mapping[str, str] = os.environ
) -> tuple[int, Summary]:
    """Run with this process's input and output. The status is a shell's: 128 and its number for a signal."""
    with (
        tempfile.TemporaryDirectory(prefix="imgtool-") as scratch,
        simulator.simulate(gpu, count, Path(scratch), inherited=environment) as simulation,
    ):
        try:
            process = subprocess.Popen(command, env={**environment, **simulation.environment})
        except OSError as error:
            raise BadInput(
                f"{command[0]} cannot be started: {error.strerror}.", "Check the command's name and PATH."
            ) from error
        try:
            status = process.wait()
        except KeyboardInterrupt:
            _stop(process)
            raise
        return (status if status >= 0 else 128 - status), simulation.summary()


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Let a launcher such as torchrun end its own ranks."""
    process.send_signal(signal.SIGTERM)
    try:
        process.wait(_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m imgprobe.simulation.run", description=__doc__)
    parser.add_argument("--gpus", type=int, default=1, help="how many GPUs to simulate")
    parser.add_argument("--json", type=Path, help="write the findings to this file")
    parser.add_argument("gpu", help="a name such as b300, or an architecture such as 10.3")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    gpu, *others = arch.parse(options.gpu).gpus
    if others:
        raise BadInput(f"{options.gpu!r} names several GPUs.", "Name one, such as b300.")
    status, summary = run_command(options.command, gpu, options.gpus)
    found = verdicts.judge(summary, status, subject=os.path.basename(options.command[0]))
    print(f"\n{text.describe(summary)}", file=sys.stderr)
    for finding in found:
        print(f"\n{finding.status}: {finding.message}", file=sys.stderr)
        if finding.remedy:
            print(f"  {finding.remedy}", file=sys.stderr)
    if options.json:
        options.json.write_text(findings.to_json(found))
    return status


if __name__ == "__main__":
    sys.exit(guarded(_main))
