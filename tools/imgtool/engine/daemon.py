"""The engine, through Docker's API: its images, containers and build cache. Only this package uses Docker's SDK."""

import contextlib
import io
import json
import re
import shutil
import socket
import tarfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import docker
import docker.errors
import requests
from docker.types import DeviceRequest

from imgprobe.errors import BadInput, MachineLacks
from imgtool import process
from imgtool.config import references
from imgtool.engine import buildcache, client, compatibility, containers
from imgtool.engine.containers import read_tar

# Creating the first container of a large image can mean unpacking it.
_TIMEOUT = 1800
_LARGEST_MANIFEST = 2**18
# A volume whose name begins like this has a copy of an image's venv, for `run`.
VENV_VOLUME = "imgtool-venv-"
_LISTING_TRIES = 5
_PODMANS_CACHE: dict[str, Any] = {"dangling": True, "label": f"{buildcache.PODMAN_LABEL}=1"}
_LOOK = "Check the engine's log and its disk."


@dataclass(frozen=True)
class Image:
    id: str
    name: str
    labels: dict[str, str]
    tags: list[str]
    user: str
    env: dict[str, str]
    machine: str
    entrypoint: list[str]
    digests: list[str]
    """These are its id, and each digest by which a registry knows it."""
    cmd: list[str] = field(default_factory=list)
    workdir: str = ""
    volumes: list[str] = field(default_factory=list)
    layer_ids: list[str] = field(default_factory=list)
    """These are the digests of its uncompressed layers, lowest first."""

    @classmethod
    def configured(cls, config: Mapping[str, Any], machine: str, name: str, digests: Sequence[str]) -> "Image":
        """`config` has the same keys in an engine and in a registry. The first digest is the image's id."""
        return cls(
            id=digests[0],
            name=name,
            labels=config.get("Labels") or {},
            tags=[],
            user=config.get("User") or "",
            env=dict(each.partition("=")[::2] for each in config.get("Env") or ()),
            machine=machine,
            entrypoint=config.get("Entrypoint") or [],
            digests=list(dict.fromkeys(digests)),
            cmd=config.get("Cmd") or [],
            workdir=config.get("WorkingDir") or "",
            volumes=sorted(config.get("Volumes") or ()),
        )

    @property
    def title(self) -> str:
        """Return the name that it was asked for by, or one of its tags if that was its id."""
        return self.tags[0] if self.name == self.id and self.tags else self.name


@dataclass(frozen=True)
class HistoryLayer:
    bytes: int
    """This is its size when unpacked."""
    created_by: str


class ContainerRefused(MachineLacks):
    """Docker would not create or start a container."""

    def __init__(self, explanation: str) -> None:
        super().__init__(f"{_title()} refused to run a container: {explanation}", _LOOK)
        self.explanation = explanation


class LoadFailed(MachineLacks):
    def __init__(self, explanation: str) -> None:
        super().__init__(f"Docker could not load a layer: {explanation}", _LOOK)


class Daemon:
    def __init__(self, api: docker.APIClient, context: str | None = None) -> None:
        self._api = api
        self.context = context
        """The Docker context that reaches this daemon, if it is not the current one."""

    @cached_property
    def _info(self) -> Mapping[str, Any]:
        return dict(self._api.info())

    @cached_property
    def _version(self) -> Mapping[str, Any]:
        return dict(self._api.version())

    def version(self) -> str:
        return str(self._version["Version"])

    def id(self) -> str | None:
        # Podman makes up a new one for each request.
        found: str | None = self._info.get("ID" if client.current().program == "docker" else "DockerRootDir")
        return found

    def machine(self) -> str:
        """Return its CPU's name as `uname -m` prints it."""
        return str(self._info["Architecture"])

    def architecture(self) -> str:
        """Return its CPU's name as an image has it."""
        return str(self._version["Arch"])

    def runs_natively(self, image: Image) -> bool:
        return image.machine == self.architecture()

    def keeps_compressed_layers(self) -> bool:
        """Only the containerd image store does. The classic one compresses with gzip as it pushes."""
        return compatibility.has_containerd_store(self._info)

    def free_space(self) -> tuple[str, int] | None:
        """Return the folder of Docker's images and its free bytes, or None if it is on another machine or a VM."""
        info = self._info
        with contextlib.suppress(OSError):
            if info.get("Name") == socket.gethostname():
                folder = compatibility.image_folder(info)
                return folder, shutil.disk_usage(folder).free
        return None

    def gpu_routes(self) -> Iterator[str]:
        """Describe each way that this daemon has of giving a container a GPU."""
        info = self._info
        # `--gpus` needs only the toolkit's hook, whether or not a runtime is configured.
        has_hook = "nvidia" in (info.get("Runtimes") or ()) or shutil.which("nvidia-container-runtime-hook")
        if has_hook and not compatibility.is_podman(self._version):
            yield "NVIDIA's container runtime"
        for folder in compatibility.cdi_folders(info, self._version):
            for path in Path(folder).glob("*"):
                with contextlib.suppress(OSError):
                    if re.search(rb"kind\W+nvidia\.com/gpu", path.read_bytes()):
                        yield f"the CDI spec {path}"

    def has_only_cdi(self) -> bool:
        """Return whether a GPU must be asked for as a CDI device, and not with `docker run --gpus`."""
        routes = list(self.gpu_routes())
        return compatibility.is_podman(self._version) or (bool(routes) and "CDI" in routes[0])

    def insecure_registries(self) -> tuple[list[str], list[str]]:
        """Return the hosts, and then the networks, that it reaches with any certificate or with none."""
        config = self._info.get("RegistryConfig") or {}
        hosts = [host for host, each in (config.get("IndexConfigs") or {}).items() if not each.get("Secure", True)]
        return hosts, config.get("InsecureRegistryCIDRs") or []

    def cpu_count(self) -> int:
        return int(self._info["NCPU"])

    def is_over_ssh(self) -> bool:
        return bool(self._api.base_url.endswith("://ssh"))

    def is_rootless(self) -> bool:
        return "name=rootless" in (self._info.get("SecurityOptions") or ())

    def gpu_requests(self, chosen: Sequence[str] = ()) -> Iterator[Mapping[str, Any]]:
        """Yield the device requests that may give a container these GPUs, or all, in the order to try them."""
        # Podman accepts the request of `docker run --gpus`, and ignores it.
        is_podman = compatibility.is_podman(self._version)
        if not is_podman:
            yield DeviceRequest(count=0 if chosen else -1, device_ids=list(chosen), capabilities=[["gpu"]])
        if is_podman or self._info.get("CDISpecDirs"):
            yield DeviceRequest(driver="cdi", device_ids=[f"nvidia.com/gpu={each}" for each in chosen or ["all"]])

    def find_image(self, name: str) -> Image:
        """Never pulls: an image of many gigabytes should not arrive because of a typing mistake."""
        if image := self.image(name):
            return image
        program = client.current().program
        raise BadInput(
            f"{_title()} has no image {name!r}.",
            f"Build it, fetch it with `{program} pull`, or see `{program} images`.",
        )

    def image(self, name: str) -> Image | None:
        try:
            found = self._api.inspect_image(name)
        except (docker.errors.APIError, docker.errors.NullResource) as error:
            if isinstance(error, docker.errors.APIError) and error.is_server_error():
                raise
            return None
        digests = (each.rpartition("@")[2] for each in found.get("RepoDigests") or ())
        return replace(
            Image.configured(found["Config"], found["Architecture"], name, [found["Id"], *digests]),
            # Podman spells out the registry that Docker leaves off.
            tags=list(map(references.shortened, found.get("RepoTags") or ())),
            layer_ids=(found.get("RootFS") or {}).get("Layers") or [],
        )

    def tag(self, image: Image, name: str) -> None:
        repository, version = references.split(name)
        self._api.tag(image.id, repository, version or "latest", force=True)

    def untag(self, name: str) -> None:
        with contextlib.suppress(docker.errors.APIError):
            self._api.remove_image(name, noprune=True)

    def largest_layer(self, image: Image, limit: int) -> int:
        """Return the largest layer's size. Its compressed size is measured only if it is over the limit unpacked."""
        unpacked = max((int(step["Size"]) for step in self._api.history(image.id)), default=0)
        if 0 < unpacked <= limit:
            return unpacked
        with read_tar(self._api.get_image(image.id)) as archive:
            return max(member.size for member in archive)

    def unpacked_size(self, image: Image) -> int:
        return sum(layer.bytes for layer in self.layers(image))

    def layers(self, image: Image) -> list[HistoryLayer]:
        """Return the layers that contain something, lowest first."""
        steps = reversed(self._api.history(image.id))
        return [HistoryLayer(int(step["Size"]), step["CreatedBy"]) for step in steps if step["Size"]]

    def stored_sizes(self, image: Image) -> list[int]:
        """Return each layer's size: as it is pushed under the containerd store, and uncompressed under the classic.

        Only the image's manifest has these, and Docker sends that only somewhere in a stream of the whole image.
        """
        with contextlib.closing(self._api.get_image(image.id)) as chunks, read_tar(chunks) as archive:
            for member in archive:
                if member.size < _LARGEST_MANIFEST and (file := archive.extractfile(member)):
                    with contextlib.suppress(ValueError, LookupError, TypeError):
                        sizes = [each["size"] for each in json.load(file)["layers"] if "tar" in each["mediaType"]]
                        if len(sizes) == len(image.layer_ids):
                            return sizes
        raise MachineLacks(f"Docker gave no manifest for {image.title}.", "Use Docker Engine 25 or later.")

    def load(self, archive: Iterable[bytes]) -> None:
        """The archive may lack the blobs that Docker has. Only the layers that are new to it are unpacked."""
        try:
            said = [each.get("error") or each.get("stream", "") for each in self._api.load_image(archive, quiet=True)]
        except docker.errors.APIError as error:
            said = [str(error.explanation)]
        # Docker 28 reports a layer that it cannot unpack as mere progress.
        if errors := [line.strip() for line in said if line.strip() and not line.startswith("Loaded image")]:
            raise LoadFailed(errors[0])

    def saved(self, name: str) -> Iterable[bytes]:
        yield from self._api.get_image(name)

    def _images(self, **options: Any) -> list[Any]:
        """Docker's listing fails if another client removes or replaces an image meanwhile."""
        for _ in range(_LISTING_TRIES - 1):
            with contextlib.suppress(docker.errors.APIError):
                return list(self._api.images(**options))
        return list(self._api.images(**options))

    def names_in(self, repository: str) -> list[str]:
        found = self._images(filters={"reference": repository})
        return [tag for each in found for tag in each["RepoTags"] or () if tag.startswith(f"{repository}:")]

    def image_ids(self) -> list[str]:
        return list(dict.fromkeys(self._images(all=True, quiet=True)))

    def has_image_with(self, labels: list[str]) -> bool:
        return bool(self._images(all=True, filters={"label": labels}, quiet=True))

    def remove_image(self, id: str, tags: Sequence[str]) -> str | None:
        """Return Docker's reason if it refuses, such as that a container uses the image."""
        try:
            for name in (*tags, id):
                self._api.remove_image(name)
        except docker.errors.NotFound:
            pass
        except docker.errors.APIError as error:
            return str(error.explanation)
        return None

    def run(
        self, image: Image, command: list[str], on_stderr: Callable[[str], None] = lambda _: None, **settings: Any
    ) -> tuple[int, bytes]:
        """Run a command in a temporary container, and return its exit status and standard output."""
        with self.container(image, command, **settings) as container:
            return container.run(on_stderr)

    @contextlib.contextmanager
    def container(
        self,
        image: Image,
        command: list[str],
        *,
        environment: Mapping[str, str] | None = None,
        user: str | None = None,
        host: Mapping[str, Any] | None = None,
        volumes: Mapping[str, Mapping[str, bytes]] | None = None,
        hostname: str | None = None,
        workdir: str | None = None,
        name: str | None = None,
        proxies: bool = False,
    ) -> Iterator[containers.Container]:
        """Create a temporary container. A caller that names it must remove it if this process is killed.

        `host` is the SDK's host config. `volumes` gives each volume's folder, and the files to put in it. With
        `proxies`, it gets those of Docker's config.json, as a build's steps do.
        """
        volumes = volumes or {}
        if not (host and host.get("device_requests")):
            # Where NVIDIA's runtime is the default, it would obey the image's own value and fail with no GPU.
            environment = {**(environment or {}), "NVIDIA_VISIBLE_DEVICES": "void"}
        with contextlib.ExitStack() as stack:
            if not name:
                name = containers.new_name()
                stack.enter_context(containers.if_killed(remove_abandoned, name, self.context))
            created = containers.temporary(
                self._api,
                image.id,
                command,
                host,
                name=name,
                user=user,
                volumes=list(volumes) or None,
                environment=environment,
                hostname=hostname,
                working_dir=workdir,
                use_config_proxy=proxies,
                platform=None if self.runs_natively(image) else f"linux/{image.machine}",
            )
            try:
                with created as id:
                    for folder, files in volumes.items():
                        containers.put_files(self._api, id, folder, files)
                    yield containers.Container(self._api, id)
            except docker.errors.APIError as error:
                raise ContainerRefused(str(error.explanation)) from error

    def end_container(self, name: str) -> bool:
        """Remove it even if it is running. Return False if Docker has no such container, or is removing it already."""
        try:
            self._api.remove_container(name, v=True, force=True)
        except docker.errors.APIError as error:
            if error.is_server_error():
                raise
            return False
        return True

    def volumes(self, prefix: str) -> dict[str, str]:
        """Return when each volume whose name begins with the prefix was created, by name."""
        found = self._api.volumes(filters={"name": prefix})["Volumes"] or ()
        return {each["Name"]: each["CreatedAt"] for each in found if each["Name"].startswith(prefix)}

    def remove_volume(self, name: str) -> bool:
        """Return False if Docker refuses, as it does while a container uses the volume."""
        try:
            self._api.remove_volume(name)
        except docker.errors.APIError:
            return False
        return True

    def read_file(self, image: Image, path: str) -> bytes | None:
        with self._unstarted_container(image) as container:
            try:
                chunks, _ = self._api.get_archive(container, path)
            except docker.errors.NotFound:
                return None
            with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as tar:
                file = tar.extractfile(tar.getmembers()[0])
                return file.read() if file else None

    @contextlib.contextmanager
    def exported(self, image: Image) -> Iterator[Iterable[bytes]]:
        """Yield the image's files as the chunks of a tar archive."""
        # Podman does not remove a container while it is exporting it, so the stream is closed first.
        with (
            failures_explained(),
            self._unstarted_container(image) as container,
            self._get(f"/containers/{container}/export") as response,
        ):
            yield response.iter_content(2**21)

    def _get(self, path: str, **query: str) -> requests.Response:
        """This is for what the SDK cannot ask, and for a stream that it gives no way to close."""
        url = f"{self._api.base_url}/v{self._api.api_version}{path}"
        response = self._api.get(url, params=query, stream=True, timeout=_TIMEOUT)
        try:
            response.raise_for_status()
        except requests.HTTPError as error:
            docker.errors.create_api_error_from_http_exception(error)
        return response

    def _unstarted_container(self, image: Image) -> contextlib.AbstractContextManager[str]:
        """It is only read from, so it may be for any CPU."""
        return containers.temporary(self._api, image.id, ["unused"], platform=f"linux/{image.machine}")

    def leftover_containers(self, older_than_seconds: float) -> list[str]:
        filters: dict[str, Any] = {"label": containers.LABEL, "status": ["created", "exited"]}
        stopped = self._api.containers(all=True, filters=filters)
        return [each["Id"] for each in stopped if time.time() - each["Created"] > older_than_seconds]

    def own_build_cache(self) -> dict[str, int]:
        """Return the size of each unused cache record that imgtool's steps made, by id."""
        if compatibility.is_podman(self._version):
            # Each size includes the layers below, which others share.
            return {each["Id"]: each["Size"] for each in self._images(filters=_PODMANS_CACHE)}
        usage = self._get("/system/df", type="build-cache", verbose="1").json()
        records = buildcache.own(compatibility.cache_records(usage))
        return {record["ID"]: record["Size"] for record in records}

    def remove_build_cache(self, ids: Collection[str]) -> int:
        """Return the bytes freed. A record that another still builds on stays."""
        if not ids:
            return 0
        if compatibility.is_podman(self._version):
            return int(self._api.prune_images(_PODMANS_CACHE)["SpaceReclaimed"] or 0)
        # Docker takes one id, and reads it as a pattern.
        filters: Any = {"id": f"^({'|'.join(ids)})$"}
        return int(self._api.prune_builds(filters=filters, all=True)["SpaceReclaimed"])


@contextlib.contextmanager
def connect(context: str | None = None) -> Iterator[Daemon]:
    """Connect to a context's daemon, or to the current engine. Its failures inside the block become messages."""
    with client.current().api(context) as address, contextlib.closing(_api_at(address)) as api, failures_explained():
        yield Daemon(api, context)


def _api_at(address: dict[str, str]) -> docker.APIClient:
    try:
        api = docker.from_env(timeout=20, use_ssh_client=True, environment=address).api
        api.ping()
    except (docker.errors.DockerException, OSError) as error:
        if "PermissionError" in repr(error) or "Permission denied" in str(error):
            raise MachineLacks(
                "This user may not use the Docker engine.",
                "Add the user to the `docker` group, or use rootless Docker or Podman.",
            ) from error
        raise MachineLacks(
            f"No {_title()} engine answers.",
            "Start Docker, set DOCKER_HOST, or install Podman. In a checkout of imgtool, `tools/dev` starts Docker.",
        ) from error
    api.timeout = _TIMEOUT
    api.hooks["response"].append(_log_request)
    return api


@contextlib.contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise MachineLacks(f"{_title()} refused: {error.explanation}", _LOOK) from error
    except requests.RequestException as error:
        raise MachineLacks(f"{_title()} stopped answering.", "Restart it, and run the command again.") from error


def _title() -> str:
    return client.current().title


def remove_abandoned(name: str, context: str | None = None) -> None:
    """Remove the container of a process that was killed. Docker may still be creating it."""
    with connect(context) as daemon:
        for _ in range(120):
            if daemon.end_container(name):
                return
            time.sleep(0.5)


def _log_request(response: requests.Response, **_: object) -> None:
    process.LOG.info("Docker API: %s %s", response.request.method, response.request.path_url)
