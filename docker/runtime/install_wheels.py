"""Installs wheels into a folder that becomes a layer, laid out for each venv, and compiles their bytecode.

A wheel that several venvs use is stored once: its files and their bytecode are hard links, which work within a layer.
The same wheels always give the same bytes, so a layer that is built again elsewhere is one that nodes already have.
"""

import argparse
import base64
import compileall
import fcntl
import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Layers that are packed side by side in one container have a folder each.
OUT = os.environ.get("IMGTOOL_LAYER_FOLDER", "/imgtool-layer")
UV = ["uv", "--no-config", "--no-progress"]
MOST_COMPILERS = 8
# Every file's time. Bytecode records its source's, and a zip file cannot store a time before 1980.
EPOCH = 315_619_200
# uv has no platform name for a newer manylinux.
NEWEST_MANYLINUX = 40
NETWORK_SETTINGS = ("UV_HTTP_", "UV_CONCURRENT_", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_INSECURE_HOST", "UV_KEYRING_")


def platform_options(machine: str | None) -> list[str]:
    """The other CPU's image comes from the same base, and so has the same glibc."""
    glibc = int((os.confstr("CS_GNU_LIBC_VERSION") or "").split(".")[1])
    return [f"--python-platform={machine}-manylinux_2_{min(glibc, NEWEST_MANYLINUX)}"] if machine else []


def set_times() -> None:
    for folder, folders, files in os.walk(OUT):
        for name in (*folders, *files, "."):
            os.utime(os.path.join(folder, name), (EPOCH, EPOCH), follow_symlinks=False)


def netrc_comments(kind: str) -> list[list[str]]:
    lines = Path(os.environ.get("NETRC") or os.devnull).read_text().splitlines()
    return [line.split()[1:] for line in lines if line.startswith(f"#{kind} ")]


def concealed(text: str) -> str:
    for name, value in sorted(netrc_comments("value"), key=lambda pair: -len(pair[1])):
        text = text.replace(value, f"${{{name}}}")
    return text


def with_values(lock: str, scratch: str) -> str:
    """Return the lock's path in a copy of its folder, where its addresses have secrets in place of their names."""
    if not any("${" in path.read_text() for path in Path(lock).parent.glob(f"{Path(lock).name}*")):
        return lock
    copy = Path(tempfile.mkdtemp(dir=scratch))
    for path in Path(lock).parent.iterdir():
        if not path.name.startswith(Path(lock).name):
            (copy / path.name).symlink_to(path)
            continue
        text = path.read_text()
        for name, value in netrc_comments("value"):
            text = text.replace(f"${{{name}}}", value)
        if missing := re.search(r"\$\{(\w+)\}", text):
            sys.exit(f"Add a line `#value {missing[1]} VALUE` to the top of the netrc that the build is given.")
        (copy / path.name).write_text(text)
    return str(copy / Path(lock).name)


def create_venv(venv: str) -> None:
    """The scripts of a wheel name the Python that they were installed with."""
    marker = Path(tempfile.gettempdir(), f"imgtool-venv-{hashlib.sha256(venv.encode()).hexdigest()}")
    with marker.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not marker.stat().st_size:
            options = ["--no-cache", "--quiet", "--allow-existing", "--python", os.path.realpath(sys.executable)]
            subprocess.run([*UV, "venv", *options, venv], check=True)
            file.write("made")


def install(venv: str, what: list[str], cache: str) -> None:
    create_venv(venv)
    options = ["--preview-features=pylock", "--link-mode=hardlink", "--no-build", "--no-deps"]
    command = [*UV, "--cache-dir", cache, "pip", "install", *options, "--python", venv, "--prefix", OUT + venv, *what]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as process:
        for line in process.stderr or ():
            print(concealed(line), end="", file=sys.stderr, flush=True)
    if process.returncode:
        sys.exit(process.returncode)
    Path(OUT + venv, ".lock").unlink(missing_ok=True)
    for origin in Path(OUT + venv).glob("lib/*/site-packages/*.dist-info/direct_url.json"):
        if (text := concealed(origin.read_text())) != origin.read_text():
            replace_metadata(origin.parent, {origin.name: json.loads(text)}, [origin.name])


def record_origin(venv: str, origin: dict[str, object]) -> None:
    """Says where a wheel that was built here came from. Otherwise `uv sync` would take it for another, and rebuild."""
    (metadata,) = Path(OUT + venv).glob("lib/*/site-packages/*.dist-info")
    replace_metadata(metadata, origin, ["direct_url.json", "uv_cache.json", "uv_build.json"])


def replace_metadata(metadata: Path, files: dict[str, object], replaced: list[str]) -> None:
    for name in replaced:
        (metadata / name).unlink(missing_ok=True)
    prefixes = tuple(f"{metadata.name}/{name}," for name in replaced)
    rows = [row for row in (metadata / "RECORD").read_text().splitlines() if not row.startswith(prefixes)]
    for name, value in files.items():
        content = json.dumps(value).encode()
        (metadata / name).write_bytes(content)
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
        rows.append(f"{metadata.name}/{name},sha256={digest},{len(content)}")
    (metadata / "RECORD").write_text("".join(f"{row}\n" for row in rows))


def compile_bytecode(venv: str, compiled: dict[int, str]) -> None:
    """`compiled` has the bytecode of each source file seen so far, by its inode."""
    library = Path(OUT + venv, "lib")
    new = {}
    for source in library.rglob("*.py"):
        os.utime(source, (EPOCH, EPOCH))
        inode, bytecode = source.stat().st_ino, importlib.util.cache_from_source(str(source))
        if inode not in compiled:
            new[inode] = bytecode
        elif os.path.exists(compiled[inode]) and not os.path.exists(bytecode):
            Path(bytecode).parent.mkdir(exist_ok=True)
            os.link(compiled[inode], bytecode)
    # Wheels carry templates and Python 2 files that do not compile, which is no fault.
    workers = min(len(os.sched_getaffinity(0)), MOST_COMPILERS) if len(new) > 200 else 1
    compileall.compile_dir(library, quiet=2, workers=workers, stripdir=OUT, prependdir="/")
    compiled.update(new)


def drop_base_settings() -> None:
    """The lock alone decides what is installed, whatever constraints or modes the base image sets for uv."""
    for name in list(os.environ):
        if name.startswith("UV_") and not name.startswith(NETWORK_SETTINGS):
            del os.environ[name]


def lend_logins() -> None:
    """A netrc has one login for each host, so imgtool writes the others as comments. uv takes them as indexes."""
    if addresses := [with_login for _, with_login in netrc_comments("login")]:
        os.environ["UV_INDEX"] = " ".join(addresses)


def main() -> None:
    drop_base_settings()
    lend_logins()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", help="VENV=LOCK, or with --built only VENV")
    parser.add_argument("--built", type=Path, help="the folder that build_wheel.py filled")
    parser.add_argument("--origin", type=json.loads, default={}, help="files for its metadata folder, by name")
    parser.add_argument("--machine", help="the CPU that the wheels are for, if it is not this one")
    parser.add_argument("--pack", choices=["zstd", "gzip"], help="leave a compressed layer in place of the folder")
    args = parser.parse_args()

    options = platform_options(args.machine)
    compiled: dict[int, str] = {}
    os.makedirs(OUT, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        for target in args.targets:
            if args.built:
                venv = target
                install(venv, [*options, *map(str, args.built.glob("*.whl"))], cache)
                record_origin(
                    venv, {**args.origin, "imgtool.json": json.loads((args.built / "imgtool.json").read_text())}
                )
            else:
                venv, _, lock = target.rpartition("=")
                lock = with_values(lock, cache)
                install(venv, [*options, "-r", lock], cache)
                if os.path.exists(f"{lock}.txt"):
                    install(venv, [*options, "--no-index", "--find-links", f"{lock}.html", "-r", f"{lock}.txt"], cache)
            compile_bytecode(venv, compiled)
    if args.built and (args.built / "tree").is_dir():
        shutil.copytree(args.built / "tree", OUT, dirs_exist_ok=True)
    if args.pack:
        # A stage of the Dockerfile has no such file.
        import pack_layer

        pack_layer.pack(OUT, args.pack, EPOCH)
    else:
        set_times()


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
