"""Gets packed layers into Docker, several at once: from a cache, or by installing their wheels in a container."""

import contextlib
import json
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from imgprobe.errors import MachineLacks
from imgtool import process, store
from imgtool.engine import bakefile
from imgtool.engine.bakefile import CachePlace
from imgtool.engine.containers import Container
from imgtool.engine.daemon import Daemon, failures_explained
from imgtool.layers import Order, StepFailed, Workshop, digests, ready, shared
from imgtool.layers.ready import Blob, Ready, ReadyImages
from imgtool.plan import Layer

# More would need over 2 GB of memory, and Docker unpacks only one layer at a time anyway.
_MOST_JOBS = 6
_SCRATCH = "/imgtool-scratch"
_PYTHON = "/opt/imgtool/python"
_REPORT = "imgtool-packed "
_SCRIPTS = ("tools/install_wheels.py", "tools/pack_layer.py")
# The logins reach no disk, and no setting of the container.
_WRITE_NETRC = 'umask 77; printf %s "$TEXT" >/dev/shm/netrc && ln -sf /dev/shm/netrc /run/secrets/netrc'


def own_inputs(order: Order, layer: Layer) -> str:
    """Return a digest of all that a layer is made from, apart from the Python that installs it."""
    read = digests.in_context(order.target.context, [f"locks/{layer.name}", *_SCRIPTS])
    return store.digest([read, order.plan.cross_arguments, layer.targets, order.target.options.compression])


class Packer:
    """A container of the stage `tools`, which runs for each layer what that layer's stage would."""

    def __init__(self, container: Container, order: Order) -> None:
        self._container, self._order = container, order
        options, context = order.target.options, order.target.context
        self._environment = {name: os.environ[name] for name in bakefile.PROXIES if os.environ.get(name)}
        files = {"tools/pack_layer.py": (context / "tools/pack_layer.py").read_bytes()}
        container.put("/", {**files, "run/secrets/ca": options.ca_bundle.read_bytes() if options.ca_bundle else b""})
        container.start()
        if options.netrc:
            container.execute(["sh", "-c", _WRITE_NETRC], {"TEXT": options.netrc}, lambda _: None)

    def python(self, on_line: Callable[[str], None]) -> Any:
        return self._report([_PYTHON, "/tools/pack_layer.py"], {}, on_line)

    def give_locks(self, layers: Mapping[str, Layer]) -> None:
        """They share /locks, since a wheel of the project's records the path that it was installed from."""
        sources = {}
        for inputs, layer in layers.items():
            for path in (self._order.target.context / "locks" / layer.name).iterdir():
                sources["locks/" + path.name.replace("pylock.", f"pylock.{inputs}-", 1)] = path
        self._container.copy_in("/", sources)

    @contextlib.contextmanager
    def packed(
        self, inputs: str, layer: Layer, on_line: Callable[[str], None]
    ) -> Iterator[tuple[Blob, Iterable[bytes]]]:
        folder, plan = f"{_SCRATCH}/{inputs}", self._order.plan
        targets = [f"{part.venv.path}=/locks/pylock.{inputs}-{part.venv.name}.toml" for part in layer.parts]
        command = ["/tools/online", _PYTHON, "/tools/install_wheels.py", *plan.cross_arguments, *targets]
        command.append(f"--pack={self._order.target.options.compression}")
        try:
            made = self._report(command, {"IMGTOOL_LAYER_FOLDER": folder, "TMPDIR": _SCRATCH}, on_line)
            yield Blob(inputs, **made), self._container.read(f"{folder}.layer")
        finally:
            self._container.execute(["rm", "-rf", folder, f"{folder}.layer"], {}, on_line)

    def _report(self, command: list[str], environment: Mapping[str, str], on_line: Callable[[str], None]) -> Any:
        reports: list[str] = []

        def sort(line: str) -> None:
            (reports.append if line.startswith(_REPORT) else on_line)(line)

        if status := self._container.execute(command, {**self._environment, **environment}, sort):
            raise StepFailed(f"The step did not complete successfully: exit code: {status}")
        return json.loads(reports[-1].removeprefix(_REPORT))


class Supply:
    """The images of one run share this, so that a layer which several of them have is made once."""

    def __init__(self, daemon: Daemon, workshop: Workshop, jobs: int | None) -> None:
        self._daemon, self._images, self._workshop = daemon, ReadyImages(daemon), workshop
        # While one job waits for a download or for Docker, another has a use for its core.
        self._pool = process.threads(jobs or min(daemon.cpu_count() + 1, _MOST_JOBS))
        self._containers = contextlib.ExitStack()
        self._packers: dict[Order, Packer] = {}
        self._futures: dict[str, Future[Blob]] = {}
        self._in_docker: dict[str, Blob] | None = None
        # Each thread keeps its blobs in an image, from which a build that was interrupted can go on.
        self._holders: dict[str, Sequence[Blob]] = {}
        self._run, self._piled = uuid.uuid4().hex[:12], set[Blob]()
        self.packed: set[str] = set()
        """These are the inputs of the layers whose wheels were installed in this run."""

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._containers.close()
        self._pool.shutdown()
        for name, blobs in self._holders.items():
            if self._piled.issuperset(blobs):
                self._images.remove(name)

    def request(self, order: Order, tools: Ready, layers: Iterable[Layer]) -> dict[str, "Future[Blob]"]:
        """Begin to get these layers, in this order."""
        packer = self._packers[order] = self._start(order, tools)
        with self._workshop.step("tools", "pack_layer.py") as on_line:
            python = packer.python(on_line)
        named = {store.digest([own_inputs(order, layer), python])[:24]: layer for layer in layers}
        afresh = order.target.options.no_cache
        if self._in_docker is None:
            images = [] if afresh else self._images.all()
            self._in_docker = {blob.inputs: blob for image in images for blob in image.contents.blobs}
            self._holders |= {x.name: x.contents.blobs for x in images if x.name.startswith(ready.name_of("blobs", ""))}
        for inputs in named.keys() & self._in_docker.keys() - self._futures.keys():
            self._futures[inputs] = Future()
            self._futures[inputs].set_result(self._in_docker[inputs])
        if lacking := {inputs: layer for inputs, layer in named.items() if inputs not in self._futures}:
            cached = {} if afresh else shared.listed(order)
            packer.give_locks(lacking)
            for inputs, layer in lacking.items():
                self._futures[inputs] = self._pool.submit(self._get, order, inputs, layer, cached.get(inputs))
        return {layer.name: self._futures[inputs] for inputs, layer in named.items()}

    def replace(self, order: Order, layer: Layer, blob: Blob) -> "Future[Blob]":
        """Pack a layer again that Docker cannot unpack. Its blob goes only with the last image that has it."""
        for image in self._images.all():
            if blob in image.contents.blobs:
                self._images.remove(image.name)
                self._holders.pop(image.name, None)
        self._packers[order].give_locks({blob.inputs: layer})
        self._futures[blob.inputs] = self._pool.submit(self._get, order, blob.inputs, layer, None)
        return self._futures[blob.inputs]

    def release(self, blobs: Iterable[Blob]) -> None:
        """A finished image has these now."""
        self._piled.update(blobs)

    def _hold(self, blob: Blob, chunks: Iterable[bytes]) -> None:
        name = ready.name_of("blobs", f"{self._run}-{threading.get_native_id()}")
        blobs = [*self._holders.get(name, ()), blob]
        self._images.hold(name, blobs, chunks)
        self._holders[name] = blobs

    def _start(self, order: Order, tools: Ready) -> Packer:
        image, host = self._daemon.find_image(tools.name), {"network_mode": order.target.options.network or "default"}
        created = self._daemon.container(
            image, ["sleep", "infinity"], user="0", host=host, volumes={_SCRATCH: {}}, workdir="/", proxies=True
        )
        with self._workshop.step("tools", "starting a container"), as_failed_step():
            return Packer(self._containers.enter_context(created), order)

    def _get(self, order: Order, inputs: str, layer: Layer, cached: tuple[Blob, CachePlace] | None) -> Blob:
        if cached:
            with self._workshop.step(layer.name, "downloading it from the cache") as on_line, as_failed_step():
                try:
                    self._hold(cached[0], shared.content(order, *cached))
                    return cached[0]
                except shared.Unusable as error:
                    on_line(f"The cache's copy cannot be used, so the layer is packed again. {error}")
                    shared.forget(order, cached[0])
        with (
            self._workshop.step(layer.name, f"RUN install_wheels.py {' '.join(layer.targets)}") as on_line,
            as_failed_step(),
            self._packers[order].packed(inputs, layer, on_line) as (blob, chunks),
        ):
            self._hold(blob, chunks)
        self.packed.add(inputs)
        return blob


@contextlib.contextmanager
def as_failed_step() -> Iterator[None]:
    try:
        with failures_explained():
            yield
    except MachineLacks as error:
        raise StepFailed(error.cause) from error
