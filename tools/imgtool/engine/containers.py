"""Short-lived containers with no network. None outlives its block, even after Ctrl-C."""

import contextlib
import io
import signal
import tarfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import docker
import docker.errors

LABEL = "imgtool.temporary"


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    held = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, held)


@contextlib.contextmanager
def temporary(
    api: docker.APIClient, image: str, command: list[str], host: Mapping[str, Any] | None = None, **config: Any
) -> Iterator[str]:
    """Create a container without starting it. `host` and `config` are the SDK's own arguments."""
    container = None
    try:
        # An interrupt between creating it and learning its id would leave it behind.
        with _uninterrupted():
            container = api.create_container(
                image,
                entrypoint=command[:1],
                command=command[1:],
                labels={LABEL: "1"},
                healthcheck={"test": ["NONE"]},
                use_config_proxy=False,
                host_config=api.create_host_config(network_mode="none", **(host or {})),
                **config,
            )["Id"]
        yield container
    finally:
        if container:
            with _uninterrupted(), contextlib.suppress(docker.errors.NotFound):
                api.remove_container(container, v=True, force=True)


def put_files(api: docker.APIClient, container: str, folder: str, files: Mapping[str, bytes]) -> None:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            tar.addfile(member, io.BytesIO(content))
    api.put_archive(container, folder, archive.getvalue())


def run(
    api: docker.APIClient,
    container: str,
    on_stderr: Callable[[str], None],
    on_stdout: Callable[[bytes], None] | None = None,
) -> tuple[int, bytes]:
    """Start it and wait. Returns its exit status, and its standard output unless `on_stdout` takes that as it comes."""
    stream = api.attach(container, stream=True, demux=True)
    api.start(container)
    stdout, pending = b"", b""
    for out, err in stream:
        if out and on_stdout:
            on_stdout(out)
        elif out:
            stdout += out
        *lines, pending = (pending + (err or b"")).split(b"\n")
        for line in lines:
            on_stderr(line.decode(errors="replace"))
    if pending:
        on_stderr(pending.decode(errors="replace"))
    return int(api.wait(container)["StatusCode"]), stdout
