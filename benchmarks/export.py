"""Times `imgtool export` against `docker export` into a folder followed by mksquashfs, with the same options.

tools/dev python benchmarks/export.py IMAGE
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

BY_HAND = """
container=$(docker create "$0" unused)
mkdir root
docker export "$container" | tar -C root -px
docker rm "$container" >/dev/null
mksquashfs root out.sqsh -quiet -no-progress -comp gzip -Xcompression-level 1 -noD
"""
WAYS = {"by hand": BY_HAND, "imgtool": 'imgtool export "$0" -o out.sqsh >/dev/null'}

for name, script in WAYS.items():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["sync"], check=True)
        started = time.monotonic()
        subprocess.run(["bash", "-eo", "pipefail", "-c", script, sys.argv[1]], cwd=folder, check=True)
        print(f"{name}: {time.monotonic() - started:.1f} s, {Path(folder, 'out.sqsh').stat().st_size / 1e9:.2f} GB")
