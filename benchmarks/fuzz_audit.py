"""usage: uv run --with atheris python benchmarks/fuzz_audit.py CORPUS -max_total_time=120

Fuzzes the audit's parser. Seed CORPUS with small libraries, cubins and fatbins from nvcc.
"""

import contextlib
import sys

import atheris

with atheris.instrument_imports():
    from imgprobe.audit import coverage
    from imgprobe.binaries import binary
    from imgprobe.binaries.elf import ByteSource, Corrupt
    from imgprobe.gpus import GPUS


def parse(data: bytes) -> None:
    with contextlib.suppress(Corrupt):
        coverage.judge(binary.parse(ByteSource.of_bytes(data), linking=True).fatbins, GPUS[-1], driver=(580,))


if __name__ == "__main__":
    atheris.Setup(sys.argv, parse)
    atheris.Fuzz()
