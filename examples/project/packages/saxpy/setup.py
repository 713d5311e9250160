"""A CUDA extension that needs no torch, which keeps the example small."""

import os
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithNvcc(build_ext):
    def build_extension(self, extension):
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        kernel = str(Path(self.build_temp, "kernel.o"))
        targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in os.environ["SAXPY_ARCHS"].split()]
        subprocess.run(["nvcc", "-c", "kernel.cu", "-Xcompiler=-fPIC", *targets, "-o", kernel], check=True)
        extension.extra_objects = [kernel]
        super().build_extension(extension)


libraries = {"libraries": ["cudart", "stdc++"], "library_dirs": ["/usr/local/cuda/lib64"]}
setup(ext_modules=[Extension("saxpy", ["module.c"], **libraries)], py_modules=[], cmdclass={"build_ext": BuildWithNvcc})
