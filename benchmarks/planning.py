"""Times `imgtool render` on made-up locks with 12 venvs, and counts each image's layers.

tools/dev python benchmarks/planning.py
"""

import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers import imgtool, tiny_wheel, uv_project

VENVS = 12


def project(folder, count):
    for number in range(count):
        requires = [f"p{number // 2}"] if number else []
        tiny_wheel(folder / "wheels", f"p{number}", requires=requires)
    extras = "\n".join(f"e{n} = {[f'p{each}' for each in range(n, count)]}" for n in range(VENVS))
    settings = f'[project.optional-dependencies]\n{extras}\n[tool.uv]\nno-index = true\nfind-links = ["wheels"]'
    venvs = "".join(f'[venvs.v{n}]\nextras = ["e{n}"]\n' for n in range(VENVS))
    uv_project(folder, extra=settings, config=f"source = false\n{venvs}")
    # As an index would list them, with sizes from a few kilobytes to half a gigabyte.
    text = (folder / "uv.lock").read_text()
    entry = '{{ url = "https://files.example/{}", hash = "sha256:{}", size = {} }}'
    pattern = r'\{ path = "(p(\d+)-[^"]*)"[^}]*\}'
    text = re.sub(pattern, lambda m: entry.format(m[1], "0" * 64, 2 ** (12 + int(m[2]) % 18)), text)
    (folder / "uv.lock").write_text(text.replace('registry = "wheels"', 'registry = "https://index.example"'))
    # With the folder of wheels still named there, uv would call that lock stale.
    pyproject = folder / "pyproject.toml"
    pyproject.write_text(pyproject.read_text().partition("[tool.uv]")[0])
    return folder


for count in (150, 300, 600, 1200):
    with tempfile.TemporaryDirectory() as scratch:
        command = ["render", "-C", project(Path(scratch, "project"), count), "--arch=9.0", "-o", Path(scratch, "out")]
        started = time.monotonic()
        imgtool(*command, check=True)
        seconds = time.monotonic() - started
        layers = Path(scratch, "out/Dockerfile").read_text().count("\nCOPY --link")
        print(f"{count:5} packages  {seconds:5.1f} s  {layers} layers of packages")
