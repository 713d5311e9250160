"""Short-lived containers, and the files that pass in and out of them.

None outlives its block, even after Ctrl-C, and none goes on running after `kill -KILL`.
"""

import contextlib
import io
import itertools
import json
import os
import shlex
import shutil
import signal
import sys
import tarfile
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import docker
import docker.errors

from imgtool import process

LABEL = "imgtool.temporary"
# It reads a command, and runs that if its input ends with no further line. It is in the background of a shell that has
# ended, and its command line does not name imgtool, so that whatever kills imgtool is unlikely to kill it too.
_GUARD = """trap '' HUP INT TERM; exec 3<&0; { read -r command && ! read -r _ && eval "$command"; } <&3 &"""
# `timeout` sends its signal twice: to the command, and to the process group.
_SAME_SIGNAL_SECONDS = 0.3


def new_name() -> str:
    return f"imgtool-{uuid.uuid4().hex[:16]}"


@contextlib.contextmanager
def if_killed(function: Callable[..., None], *arguments: str | int | None) -> Iterator[None]:
    """Have a new process call a module's function, if this one dies during the block."""
    code = f"import json, sys, {function.__module__} as it; it.{function.__name__}(*map(json.loads, sys.argv[1:]))"
    command = shlex.join([sys.executable, "-P", "-c", code, *map(json.dumps, arguments)])
    with process.start(
        "/bin/sh", "-c", _GUARD, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
    ) as guard:
        assert guard.stdin
        guard.stdin.write(f"{command}\n".encode())
        guard.stdin.flush()
        guard.wait()
        try:
            yield
        finally:
            with contextlib.suppress(BrokenPipeError):
                guard.communicate(b"\n")


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Pass these signals to the handler during the block, apart from one that is ignored, as under nohup."""
    last: dict[int, float] = {}

    def receive(number: int, _: object) -> None:
        if number not in last or time.monotonic() - last[number] > _SAME_SIGNAL_SECONDS:
            last[number] = time.monotonic()
            handler(number)

    with contextlib.ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, receive))
        yield


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    held = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, held)


@contextlib.contextmanager
def temporary(
    api: docker.APIClient, image: str, command: list[str], host: Mapping[str, Any] | None = None, **config: Any
) -> Iterator[str]:
    """Create a container without starting it. It has no network by default. `host` and `config` are the SDK's."""
    container = None
    try:
        # An interrupt between creating it and learning its id would leave it behind.
        with uninterrupted():
            container = api.create_container(
                image,
                entrypoint=command[:1],
                command=command[1:],
                labels={LABEL: "1"},
                healthcheck={"test": ["NONE"]},
                host_config=api.create_host_config(**{"network_mode": "none", **(host or {})}),
                **{"use_config_proxy": False, **config},
            )["Id"]
        yield container
    finally:
        if container:
            with uninterrupted(), contextlib.suppress(docker.errors.NotFound):
                api.remove_container(container, v=True, force=True)


def put_files(api: docker.APIClient, container: str, folder: str, files: Mapping[str, bytes]) -> None:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            tar.addfile(member, io.BytesIO(content))
    api.put_archive(container, folder, archive.getvalue())


class Container:
    """A container that has been created, and whose output is wanted."""

    def __init__(self, api: docker.APIClient, id: str) -> None:
        self._api, self._id = api, id
        self._output = api.attach(id, stream=True, demux=True)

    def start(self) -> None:
        self._api.start(self._id)

    def send(self, number: int) -> None:
        """It may have ended already."""
        with contextlib.suppress(docker.errors.APIError):
            self._api.kill(self._id, signal.Signals(number).name)

    def follow(self, on_stdout: Callable[[bytes], object], on_stderr: Callable[[bytes], object]) -> int:
        """Pass on its output as it comes, and return its exit status."""
        for out, err in self._output:
            if out:
                on_stdout(out)
            if err:
                on_stderr(err)
        return int(self._api.wait(self._id)["StatusCode"])

    def run(self, on_line: Callable[[str], None]) -> tuple[int, bytes]:
        """Return its exit status and its standard output. `on_line` gets each line of its standard error."""
        stdout, pending = bytearray(), bytearray()

        def on_stderr(data: bytes) -> None:
            *ends, rest = data.split(b"\n")
            for end in ends:
                on_line((pending + end).decode(errors="replace"))
                pending.clear()
            pending.extend(rest)

        self.start()
        status = self.follow(stdout.extend, on_stderr)
        if pending:
            on_line(pending.decode(errors="replace"))
        return status, bytes(stdout)

    def put(self, folder: str, files: Mapping[str, bytes]) -> None:
        put_files(self._api, self._id, folder, files)

    def copy_in(self, folder: str, sources: Mapping[str, Path]) -> None:
        """Copy this machine's files and folders, which may be large, under these names."""
        with tempfile.TemporaryFile() as archive:
            with tarfile.open(fileobj=archive, mode="w") as tar:
                for name, source in sources.items():
                    tar.add(source, name)
            archive.seek(0)
            self._api.put_archive(self._id, folder, archive)

    def execute(self, command: list[str], environment: Mapping[str, str], on_line: Callable[[str], None]) -> int:
        """Run a further command in it, and return the exit status. No `docker inspect` shows these variables."""
        id = self._api.exec_create(self._id, command, environment=dict(environment))["Id"]
        output = io.BufferedReader(_Stream(self._api.exec_start(id, stream=True)))
        for line in output:
            on_line(line.decode(errors="replace").rstrip("\r\n"))
        while (state := self._api.exec_inspect(id))["Running"]:
            time.sleep(0.01)
        return int(state["ExitCode"] or 0)

    def read(self, path: str) -> Iterator[bytes]:
        """Yield a file's content."""
        chunks, _ = self._api.get_archive(self._id, path, chunk_size=2**20)
        with contextlib.closing(chunks):
            head = b""
            while len(head) < tarfile.BLOCKSIZE:
                head += next(chunks)
            # With a short name, the archive has one block before the content.
            left = tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace").size
            for chunk in itertools.chain([head[tarfile.BLOCKSIZE :]], chunks):
                yield chunk[:left]
                left = max(0, left - len(chunk))


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def read_tar(chunks: Iterable[bytes]) -> tarfile.TarFile:
    return tarfile.open(fileobj=_Stream(iter(chunks)), mode="r|", bufsize=2**16)


def unpack(chunks: Iterable[bytes], folder: str) -> None:
    """Links keep their text, so the folder may be read only by code that resolves them inside it."""
    top = os.path.realpath(folder)
    with read_tar(chunks) as archive:
        for member in archive:
            if path := _inside(top, member.name):
                _write(archive, member, path, top)


def _inside(top: str, name: str) -> str | None:
    """tarfile's own filters refuse absolute links, of which every image has many."""
    path = os.path.normpath(os.path.join(top, name.lstrip("/")))
    parent = os.path.dirname(path)
    return path if path.startswith(f"{top}/") and os.path.realpath(parent) == parent else None


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, top: str) -> None:
    if os.path.lexists(path):
        return
    if member.issym():
        os.symlink(member.linkname, path)
    elif member.islnk():
        if (source := _inside(top, member.linkname)) and os.path.lexists(source):
            os.link(source, path, follow_symlinks=False)
    elif member.isdir():
        os.mkdir(path)
        os.chmod(path, member.mode & 0o755 | 0o700)
    elif member.isfile() and (content := archive.extractfile(member)):
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file, 2**20)
