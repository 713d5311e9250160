"""The files of a small image, whose libraries a real compiler makes."""

import os

from helpers import run, write_files
from imgprobe import arch
from imgprobe.audit.run import ImageConfig, audit_image

SITE = "/opt/venv/lib/python3.13/site-packages"
EXTENSION = "int PyInit_ext(void) { return 0; }"


class Image:
    def __init__(self, top):
        self.top = top
        self.env = {
            "PATH": "/opt/venv/bin:/usr/bin",
            "NVIDIA_VISIBLE_DEVICES": "all",
            "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
        }
        self.entrypoint = []
        self.write("/opt/venv/pyvenv.cfg", "include-system-site-packages = false")
        self.write("/usr/bin/python3", "")
        self.link("/opt/venv/bin/python", "/usr/bin/python3")
        self.library("/bin/sh")
        self.package("torch")

    def __truediv__(self, path):
        return self.top / path.lstrip("/")

    def write(self, path, text):
        write_files(self.top, {path.lstrip("/"): text})
        (self / path).chmod(0o755)

    def link(self, path, target):
        (self / path).parent.mkdir(parents=True, exist_ok=True)
        (self / path).unlink(missing_ok=True)
        (self / path).symlink_to(target)

    def library(self, path, source="int unused;", needs=(), flags=()):
        """What it needs is named by its path here, or by a bare name if the image is not to have it."""
        scratch = write_files(self.top.parent / "scratch", {"a.c": source, "empty.c": ""})
        for name in (each for each in needs if "/" not in each):
            run("gcc", "-shared", "-nostdlib", f"-Wl,-soname,{name}", scratch / "empty.c", "-o", scratch / name)
        (self / path).parent.mkdir(parents=True, exist_ok=True)
        inputs = [self / each if "/" in each else scratch / each for each in needs]
        options = ["-shared", "-fPIC", "-nostdlib", "-Wl,--no-as-needed", f"-Wl,-soname,{os.path.basename(path)}"]
        run("gcc", *options, scratch / "a.c", *inputs, *flags, "-o", self / path, check=True)
        return path

    def package(self, name, *rows, version="1"):
        self.write(
            f"{SITE}/{name}-{version}.dist-info/RECORD", "\n".join(row if "," in row else f"{row},," for row in rows)
        )

    def findings(self, driver=None):
        config = ImageConfig("image", self.env, self.entrypoint)
        return [
            f
            for f in audit_image(str(self.top), config, arch.parse("9.0").gpus, driver)
            if f.status in ("warn", "fail")
        ]

    def faults(self, driver=None):
        return {f.id.removeprefix("audit."): f.status for f in self.findings(driver)}
