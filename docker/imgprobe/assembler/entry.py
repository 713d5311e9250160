"""One assembler file in a Triton installation, and the only code that changes it.

In uv's symlink and hardlink modes the file is shared with uv's cache and every sibling venv. So it is never opened
for writing: its directory entry is replaced, and the original is kept aside so that the change can be undone.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from imgprobe.assembler import installations, ptxas
from imgprobe.assembler.installations import Installation
from imgprobe.assembler.selection import Assembler, Slot
from imgprobe.gpus import Gpu
from imgprobe.system.venvs import Venv

_BIN = "backends/nvidia/bin"
_kept_so_far: list[Path] = []


class PtxasFile:
    def __init__(self, venv: Venv, name: str, triton: Installation | None = None) -> None:
        self._triton = triton or installations.default(venv)
        self.name = name
        self.path = Path(self._triton.folder, _BIN, name)
        # Beside the package: a stray file in it would outlive an uninstall as an empty, importable `triton`.
        release = f"{self._triton.module}-{self._triton.version or 'unknown'}"
        self._kept = self._triton.site_packages / ".imgtool" / release / name
        self._root = Path(venv.root)

    @property
    def is_shared(self) -> bool:
        """Whether the folder itself lies outside the venv, so that any change would reach others too."""
        return not self.path.parent.resolve().is_relative_to(self._root.resolve())

    def measure(self, targets: tuple[Gpu, ...]) -> Slot:
        original = next((path for path in (self.path, self._kept) if self._is_original(path)), None)
        bundled = ptxas.measure(original) if original else None
        stand_in = self.path.parent / os.readlink(self.path) if self.path.is_symlink() else self.path
        linked = None if original == self.path else ptxas.measure(stand_in)
        # Some builds of Triton bundle no assembler, whatever the release on PyPI does.
        release = self._triton.release if self._recorded or os.path.lexists(self.path) else None
        known = release.bundled.get(self.name, ()) if release else ()
        return Slot(targets, bundled.version if bundled else known, bundled, linked)

    def point_at(self, assembler: Assembler) -> bool:
        """Make the entry that assembler. Returns whether anything changed."""
        if self.path.exists() and self.path.samefile(assembler.path):
            return False
        if assembler.path == str(self._kept):
            _replace(self.path, lambda new: _duplicate(self._kept, new))
            self._kept.unlink()
            return True
        if self._is_original(self.path) and not self._is_original(self._kept):
            self._keep_original()
        _replace(self.path, lambda new: new.symlink_to(assembler.path))
        return True

    def _keep_original(self) -> None:
        # In an image, a new name for a lower layer's file is a copy of it, so venvs with one Triton share one.
        twin = next((path for path in _kept_so_far if self._recorded and self._is_original(path)), None)
        _replace(self._kept, lambda new: _duplicate(twin or self.path, new))
        if not self._kept.is_symlink():
            _kept_so_far.append(self._kept)

    @cached_property
    def _recorded(self) -> list[str] | None:
        """The entry's row in the wheel's RECORD: its path, hash and size."""
        site = self._triton.site_packages
        for record in site.glob(f"*-{self._triton.version}.dist-info/RECORD"):
            with record.open(newline="", encoding="utf-8") as rows:
                for row in csv.reader(rows):
                    if row[:1] == [str(self.path.relative_to(site))] and row[1].startswith("sha256="):
                        return row
        return None

    def _is_original(self, path: Path) -> bool:
        """Whether the file is the one that the wheel shipped."""
        if not path.is_file():
            return False
        if not self._recorded:
            return path == self._kept or not path.is_symlink()
        return self._recorded[2] == str(path.stat().st_size) and self._recorded[1] == _record_hash(path)


def _record_hash(path: Path) -> str:
    digest = hashlib.sha256(path.read_bytes()).digest()
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")


def _duplicate(source: Path, new: Path) -> None:
    if source.is_symlink():
        new.symlink_to(source.resolve())
        return
    try:
        os.link(source, new)
    except OSError:
        shutil.copy2(source, new)


def _replace(path: Path, make: Callable[[Path], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        make(new)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
