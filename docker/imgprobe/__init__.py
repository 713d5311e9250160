"""Everything that runs inside an image or a venv under test. It needs only the standard library of Python 3.10.

The supported interface is the `imgprobe` command and its JSON. The modules are internal.
"""

__all__ = ["__version__"]
__version__ = "0.2.0"
