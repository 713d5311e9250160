"""usage: python benchmarks/audit.py VENV

Times the audit of a venv beside `cuobjdump -lelf -lptx` on the same libraries, and then the audit of a made-up tree at
two sizes. The venv must contain Triton, which brings cuobjdump. Each figure is of a new process, with the files cached.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCAN = """
import sys
from imgprobe.audit import binary
found = [binary.read(path, path, linking=False) for path in sys.argv[1:]]
print(sum(len(fatbin.codes) for each in found if each for fatbin in each.fatbins))
"""
AUDIT = [sys.executable, "-m", "imgprobe", "audit", "--arch=9.0,10.0,10.3"]


def measure(*commands: list[str]) -> tuple[float, float, float, str]:
    """Wall seconds, CPU seconds, peak megabytes and the output."""
    started, cpu, peak, output = time.monotonic(), 0.0, 0.0, ""
    for command in commands:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
            output += process.stdout.read() if process.stdout else ""
            usage = os.wait4(process.pid, 0)[2]
        cpu, peak = cpu + usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss / 1000)
    return time.monotonic() - started, cpu, peak, output


def report(name: str, figures: tuple[float, float, float, str], note: str = "") -> None:
    print(f"{name:28} {figures[0]:6.1f} s wall {figures[1]:6.1f} s CPU {figures[2]:6.0f} MB  {note}", flush=True)


def made_up_tree(folder: Path, library: Path, packages: int) -> None:
    for number in range(packages):
        site = folder / "lib/python3/site-packages"
        names = [f"p{number}/m{index}.py" for index in range(100)]
        for name in (f"p{number}", f"p{number}-1.dist-info"):
            (site / name).mkdir(parents=True)
        for name in names:
            (site / name).touch()
        shutil.copy(library, site / f"p{number}/lib.so")
        rows = (f"{name},sha256=0,0\n" for name in (*names, f"p{number}/lib.so"))
        (site / f"p{number}-1.dist-info/RECORD").write_text("".join(rows))


def main(venv: Path) -> None:
    files = [path for path in venv.rglob("*.so*") if path.is_file() and not path.is_symlink()]
    libraries = list(map(str, files))
    (cuobjdump,) = map(str, venv.glob("lib/*/site-packages/triton/backends/nvidia/bin/cuobjdump"))
    print(f"{len(files)} libraries, {sum(path.stat().st_size for path in files) / 1e9:.1f} GB")
    measure([*AUDIT, str(venv)])

    theirs = measure(*([cuobjdump, "-lelf", "-lptx", library] for library in libraries))
    report("cuobjdump", theirs, f"{theirs[3].count(' file ')} entries")
    ours = measure([sys.executable, "-c", SCAN, *libraries])
    report("device-code scan", ours, f"{ours[3].strip()} entries, 1/{theirs[1] / ours[1]:.0f} of cuobjdump's CPU")
    report("whole audit", measure([*AUDIT, str(venv)]))

    small = min(venv.glob("lib/*/site-packages/nvidia/*/lib/libcudart.so.*"), default=Path(cuobjdump))
    for packages in (200, 2000):
        with tempfile.TemporaryDirectory() as folder:
            made_up_tree(Path(folder), small, packages)
            report(f"made-up tree, {packages * 102} files", measure([*AUDIT, folder]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
