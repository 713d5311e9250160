"""usage: link_cuda.py [--toolkit FOLDER | --need-toolkit] SITE_PACKAGES...

Makes NVIDIA's wheels serve as the system's CUDA, without copying any of them.
"""

import argparse
import glob
import os
import re
import subprocess
import sys
from pathlib import Path

HOME = Path("/usr/local/cuda")
# Each of these is several files that must be of one release. cuDNN opens its parts only when it needs them.
FAMILY = re.compile(r"lib(cudnn|cublas|nccl|nvshmem)(?:Lt|_(?!ep)[a-z_]+)?\.so\.([0-9]+)")


def link_toolkit(toolkit: Path) -> None:
    if HOME.is_symlink():
        keep_from_base(HOME.resolve(), toolkit)
        HOME.unlink()
    elif HOME.exists():
        sys.exit(f'The base image has its own {HOME}. Set toolkit = "base" in the config to use it.')
    HOME.symlink_to(toolkit)
    if not (toolkit / "lib64").exists():
        (toolkit / "lib64").symlink_to("lib")


def keep_from_base(base: Path, toolkit: Path) -> None:
    """Wheels lack these. The container toolkit looks for forward compatibility in /usr/local/cuda/compat."""
    kept = {toolkit / "lib/stubs": base / "lib64/stubs"}
    for path in (*base.glob("compat*"), *base.glob("bin/*"), base / "compute-sanitizer", base / "extras"):
        kept[toolkit / path.relative_to(base)] = path
    for link, path in kept.items():
        if path.exists() and not os.path.lexists(link):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(path.resolve())


def name_for_linker(library: Path) -> None:
    """Wheels contain libcudart.so.13, and a linker looks for libcudart.so."""
    plain = library.with_name(library.name.partition(".so.")[0] + ".so")
    if not plain.exists():
        plain.unlink(missing_ok=True)
        plain.symlink_to(library.name)


def system_folders() -> set[Path]:
    cached = re.findall(r"=> (/.*)/", subprocess.run(["ldconfig", "-p"], capture_output=True, text=True).stdout)
    searched = os.environ.get("LD_LIBRARY_PATH", "").split(":") + glob.glob("/usr/local/cuda*/lib64")
    folders = {Path(folder).resolve() for folder in (*cached, *searched) if os.path.isdir(folder)}
    return {folder for folder in folders if not {"site-packages", "dist-packages"} & set(folder.parts)}


def displace(wheels: dict[str, list[Path]], agreed: dict[str, Path]) -> None:
    """Removes the base image's copy of each family that a wheel brings, and leaves links to the wheel's."""
    families = {match.groups() for name in wheels if (match := FAMILY.match(name))}
    for folder in system_folders():
        for path in sorted(folder.glob("lib*.so.*")):
            if (match := FAMILY.match(path.name)) and match.groups() in families:
                print(f"Removing the base image's {path}, because a wheel provides the same library.")
                path.unlink()
                if path.name in agreed:
                    path.symlink_to(agreed[path.name])
        for name in filter(FAMILY.match, agreed):
            if (folder / name).exists():
                name_for_linker(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--toolkit", type=Path)
    parser.add_argument("--need-toolkit", action="store_true")
    parser.add_argument("sites", nargs="*", type=Path)
    args = parser.parse_args()
    if args.toolkit:
        link_toolkit(args.toolkit)
    if args.need_toolkit and not (HOME / "bin/nvcc").exists():
        sys.exit(
            f"The base image has no CUDA toolkit in {HOME}. "
            'Set `base` to an image that has nvcc, or remove toolkit = "base" from the config.'
        )

    wheels: dict[str, list[Path]] = {}
    for site in args.sites:
        for library in sorted(site.glob("nvidia/*/lib/lib*.so.*")):
            name_for_linker(library)
            wheels.setdefault(library.name, []).append(library)
    # Venvs share a wheel by hard links. Where they have different releases, each must find its own.
    agreed = {name: paths[0] for name, paths in wheels.items() if all(map(paths[0].samefile, paths))}
    disputed = {path.parent for name, paths in wheels.items() if name not in agreed for path in paths}
    displace(wheels, agreed)

    # Once Transformer Engine sees a toolkit, it leaves finding cuBLAS, cuDNN and NCCL to the loader.
    folders = sorted({path.parent for path in agreed.values()} - disputed)
    Path("/etc/ld.so.conf.d/000-cuda-wheels.conf").write_text("".join(f"{folder}\n" for folder in folders))
    subprocess.run(["ldconfig", "-X"], check=True)


if __name__ == "__main__":
    main()
