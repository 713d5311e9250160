"""Puts a Plan together."""

from collections.abc import Mapping
from dataclasses import dataclass

from imgprobe import manifest, versions
from imgprobe.arch import ArchSet
from imgprobe.assembler.rule import Assembler, Mode
from imgprobe.toolkit import DEFAULT_HOME
from imgtool.plan import labels, layers, pins, sources, variables
from imgtool.plan.model import Plan, Venv
from imgtool.plan.packages import File, Package
from imgtool.plan.platforms import Platform

PYTHON = "3.13"
DEFAULT_VENV = "/opt/venv"


@dataclass(frozen=True)
class Lock:
    """What uv said of a project's lock, for one platform."""

    sha256: str
    packages: tuple[Package, ...]
    build_needs: Mapping[str, tuple[Package, ...]]
    installer: File


def make_plan(name: str, lock: Lock, arch: ArchSet, platform: Platform, base: str, mode: Mode) -> Plan:
    venv = Venv("default", DEFAULT_VENV, PYTHON, lock.packages)
    cut = layers.cut([venv])
    nvcc = versions.parse(venv.versions["nvidia-cuda-nvcc"])
    ptxas = Assembler.predicted(f"{DEFAULT_HOME}/bin/ptxas", nvcc)
    return Plan(
        name=name,
        arch=arch,
        platform=platform,
        base=base,
        python=PYTHON,
        apt=("ca-certificates", "curl", "g++", f"python{PYTHON}", f"python{PYTHON}-dev", "unzip"),
        installer=lock.installer,
        venvs=(venv,),
        layers=cut,
        builds=tuple(
            sources.plan(package, venv, lock.build_needs.get(package.name, ()), cut)
            for package in venv.packages
            if not package.wheels
        ),
        toolkit=f"{venv.site_packages}/nvidia/cu{nvcc[0]}",
        path=(f"{venv.path}/bin", f"{DEFAULT_HOME}/bin"),
        env=(
            *variables.for_arch(arch),
            *pins.for_triton([venv], arch.gpus, ptxas, mode),
            ("CUDA_HOME", DEFAULT_HOME),
            # NVIDIA's container runtime and enroot inject no driver without these.
            ("NVIDIA_VISIBLE_DEVICES", "all"),
            ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility"),
            ("VIRTUAL_ENV", venv.path),
        ),
        patch_arguments=(
            f"--arch={arch}",
            f"--ptxas-mode={mode}",
            f"--ptxas={ptxas.path}",
            f"--venv={venv.path}",
            f"--report={manifest.PATCH_REPORT_PATH}",
        ),
        labels=(
            (labels.TITLE, name),
            (labels.DESCRIPTION, f"GPU training image for {', '.join(gpu.sm for gpu in arch.gpus)}"),
            (labels.BASE, base),
            (labels.SCHEMA, labels.SCHEMA_VERSION),
            (labels.ARCH, str(arch)),
            (labels.LOCK, lock.sha256),
        ),
    )
