"""Builds GPU training images and proves them.

The supported interface is the `imgtool` command, its settings, its JSON and the images' labels.
The modules are internal.
"""

from imgprobe import __version__

__all__ = ["__version__"]
