"""Sends requests to a registry's HTTP API, with the logins, authorities and insecure registries that Docker has."""

import base64
import contextlib
import http.client
import ipaddress
import json
import os
import socket
import ssl
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit
from urllib.request import parse_http_list, parse_keqv_list

import docker.auth
import docker.errors
import requests
import truststore
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InsecureRequestWarning

from imgprobe.errors import MachineLacks, ToolError
from imgtool import process
from imgtool.config import references
from imgtool.engine import daemon

# These are for connecting and for an answer. A registry may take minutes to check a large upload.
_SECONDS = 20
_SECONDS_FOR_AN_UPLOAD = 900


@dataclass(frozen=True)
class RegistryLogin:
    user: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)


class HelperFailed(MachineLacks):
    def __init__(self, host: str, said: str) -> None:
        super().__init__(
            f"Docker's credential helper for {host} failed: {said}",
            "Install that helper, or remove it from `credHelpers` and `credsStore` in Docker's config.json.",
        )


def find_logins(reference: str) -> list[RegistryLogin]:
    """Return the logins to try. Docker's client takes DOCKER_AUTH_CONFIG's from 28.3, and config.json's before that."""
    host = references.registry(reference)
    given = _listed(_parsed(os.environ.get("DOCKER_AUTH_CONFIG", "")), host)
    stored: dict[str, Any] = {}
    with contextlib.suppress(OSError):
        stored = _parsed((_config_folder() / "config.json").read_bytes())
    try:
        return [*given, *(_from_helper(stored, host) or _listed(stored, host)), *_of_podman(host)]
    except HelperFailed:
        if not given:
            raise
        return given


def _of_podman(host: str) -> Iterator[RegistryLogin]:
    """skopeo and Apptainer's `registry login --authfile` write the same file as `podman login`."""
    folders = (os.environ.get("XDG_RUNTIME_DIR"), _user_config())
    paths = [os.environ.get("REGISTRY_AUTH_FILE"), *(f"{each}/containers/auth.json" for each in folders if each)]
    for path in filter(None, [*paths, f"/run/containers/{os.getuid()}/auth.json"]):
        with contextlib.suppress(OSError):
            yield from _listed(_parsed(Path(path).read_bytes()), host)


def _user_config() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _parsed(text: str | bytes) -> dict[str, Any]:
    """Docker warns of settings that it cannot read, and goes on without them."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(text))
    return {}


def _listed(config: Mapping[str, Any], host: str) -> list[RegistryLogin]:
    """The SDK's own reader drops an entry that has `username` and `password` in place of `auth`."""
    logins = []
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        for address, entry in config.get("auths", {}).items():
            if docker.auth.resolve_index_name(address) == docker.auth.resolve_index_name(host):
                user, _, password = base64.b64decode(entry.get("auth") or "").decode().partition(":")
                logins += _login({**entry, "username": user, "password": password} if user else entry)
    return logins


def _from_helper(config: Mapping[str, Any], host: str) -> list[RegistryLogin]:
    helpers = docker.auth.AuthConfig({key: config[key] for key in ("credsStore", "credHelpers") if config.get(key)})
    try:
        # The SDK warns of a missing helper, and then raises for it.
        with warnings.catch_warnings(action="ignore"):
            return _login(helpers.resolve_authconfig(host) or {})
    except docker.errors.DockerException as error:
        raise HelperFailed(host, str(error)) from None


def _login(entry: Mapping[str, str]) -> list[RegistryLogin]:
    values = {key.lower(): value or "" for key, value in entry.items()}
    login = RegistryLogin(values.get("username", ""), values.get("password", ""), values.get("identitytoken", ""))
    return [login] if login.password or login.identity_token else []


def authorities(reference: str) -> list[Path]:
    """Return the certificates that Docker or Podman also trusts for this registry, as root or as a user."""
    folders = [top / name for top in (Path("/etc"), _user_config()) for name in ("docker", "containers")]
    folders.append(_config_folder())
    return [
        path for each in folders for path in sorted((each / "certs.d" / references.registry(reference)).glob("*.crt"))
    ]


def _config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


class RequestFailed(Exception):
    def __init__(self, said: str, status: int | None = None) -> None:
        super().__init__(said)
        self.said, self.status = said, status


class _SystemTrust(HTTPAdapter):
    """Trusts what the operating system does, such as macOS's keychain, as well as the request's own bundle."""

    def __init__(self) -> None:
        super().__init__()
        self._context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {**pool, "ssl_context": self._context} if verify else pool


class Repository:
    """One repository of a registry. It keeps the token that it was last given."""

    def __init__(self, reference: str, trusted: Path | None) -> None:
        self._reference = reference
        self.host, self.path = _address(reference)
        self._scheme, self._has_answered = "https", False
        self._verify: bool | str = str(trusted) if trusted else True
        self._authorization: dict[str, str] = {}
        self._session = requests.Session()
        self._session.mount("https://", _SystemTrust())

    def send(self, method: str, path: str, *, reading: "Repository | None" = None, **options: Any) -> requests.Response:
        """`path` is below the repository's, or is an address that it gave. `reading` is one that a blob comes from."""
        scopes = [f"repository:{self.path}:{'pull' if method in ('GET', 'HEAD') else 'pull,push'}"]
        scopes += [f"repository:{reading.path}:pull"] if reading else []
        try:
            answer = self._reach(method, path, options)
            if answer.status_code in (401, 403) and hasattr(options.get("data"), "read"):
                # A stream cannot be sent twice, so the whole upload has to begin again.
                raise RequestFailed("The token expired during an upload.", answer.status_code)
            if answer.status_code == 401:
                answer = self._with_a_login(method, path, options, answer.headers.get("WWW-Authenticate", ""), scopes)
            elif answer.status_code == 403 and self._authorization:
                # The token may be for less than this request needs. With none, the registry says where to get one.
                self._authorization = {}
                return self.send(method, path, reading=reading, **options)
        except requests.RequestException as error:
            raise RequestFailed(_first_cause(error)) from None
        if not answer.ok:
            raise _failure(answer)
        return answer

    def _reach(self, method: str, path: str, options: Mapping[str, Any]) -> requests.Response:
        """As Docker does, try an insecure registry with any certificate, and then with none."""
        try:
            return self._request(method, path, options)
        except requests.ConnectionError as error:
            if self._has_answered:
                raise
            first_error, secure = error, (self._scheme, self._verify)
        if _is_listed_as_insecure(self.host):
            schemes = ["https", "http"]
        else:
            schemes = (
                ["http"] if references.is_loopback(self.host) and "certificate" not in _first_cause(first_error) else []
            )
        for scheme in schemes:
            self._scheme, self._verify = scheme, False
            with contextlib.suppress(requests.ConnectionError):
                return self._request(method, path, options)
        self._scheme, self._verify = secure
        raise first_error

    def _with_a_login(
        self, method: str, path: str, options: Mapping[str, Any], challenge: str, scopes: Sequence[str]
    ) -> requests.Response:
        kind, _, text = challenge.partition(" ")
        for login in find_logins(self._reference) or [RegistryLogin()]:
            self._authorization = _basic(login)
            if kind.lower() == "bearer":
                if not (answer := self._token(login, parse_keqv_list(parse_http_list(text)), scopes)).ok:
                    self._authorization = {}
                    continue
                given = answer.json()
                self._authorization = {"Authorization": f"Bearer {given.get('token') or given.get('access_token')}"}
            if (answer := self._request(method, path, options)).status_code not in (401, 403):
                break
        return answer

    def _token(self, login: RegistryLogin, challenge: Mapping[str, str], scopes: Sequence[str]) -> requests.Response:
        realm = challenge.get("realm", "")
        is_secure = self._verify and not references.is_loopback(self.host)
        if is_secure and not realm.startswith("https:"):
            raise RequestFailed(f"It asks for the login to be sent unencrypted, to {realm}.")
        service = challenge.get("service", "")
        if token := login.identity_token:
            form = {"service": service, "scope": " ".join(scopes), "client_id": "imgtool"}
            return self._http("POST", realm, data={**form, "grant_type": "refresh_token", "refresh_token": token})
        return self._http("GET", realm, headers=_basic(login), params={"service": service, "scope": scopes})

    def _request(self, method: str, path: str, options: Mapping[str, Any]) -> requests.Response:
        url = urljoin(f"{self._scheme}://{self.host}/v2/{self.path}/", path)
        # A registry may send an upload to another host, which must not be given the login.
        is_own = urlsplit(url).netloc.lower().removesuffix(":443") == self.host.lower().removesuffix(":443")
        headers = {**options.get("headers", {}), **(self._authorization if is_own else {})}
        answer = self._http(method, url, **{**options, "headers": headers})
        self._has_answered = True
        return answer

    def _http(self, method: str, url: str, **options: Any) -> requests.Response:
        process.LOG.info("Registry API: %s %s", method, url.partition("?")[0])
        timeout = (_SECONDS, _SECONDS_FOR_AN_UPLOAD if method == "PUT" else _SECONDS)
        with warnings.catch_warnings(action="ignore", category=InsecureRequestWarning):
            # With no `auth`, requests would take a login from ~/.netrc, which Docker does not.
            return self._session.request(method, url, auth=lambda x: x, timeout=timeout, verify=self._verify, **options)


def _address(reference: str) -> tuple[str, str]:
    repository = references.repository(reference)
    host = references.named_registry(repository)
    path = repository.partition("/")[2] if host else repository
    if host in (None, "docker.io", "index.docker.io"):
        return "registry-1.docker.io", path if "/" in path else f"library/{path}"
    return str(host), path


def _basic(login: RegistryLogin) -> dict[str, str]:
    encoded = base64.b64encode(f"{login.user}:{login.password}".encode()).decode()
    return {"Authorization": f"Basic {encoded}"} if login.password else {}


def _is_listed_as_insecure(host: str) -> bool:
    try:
        with daemon.connect() as current:
            names, networks = current.insecure_registries()
    except ToolError:
        return False
    return host in names or any(each in ipaddress.ip_network(x) for each in _addresses(host) for x in networks)


def _addresses(host: str) -> Iterator[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    with contextlib.suppress(OSError, ValueError):
        for *_, address in socket.getaddrinfo(urlsplit(f"//{host}").hostname, None):
            yield ipaddress.ip_address(address[0])


def _first_cause(error: BaseException) -> str:
    """requests wraps it in several errors, whose text has the whole address."""
    if isinstance(error, requests.Timeout):
        return "There was no answer before the timeout."
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error)


def _failure(answer: requests.Response) -> RequestFailed:
    causes = ""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        causes = " ".join(f"{each['code']}: {each.get('message', '')}" for each in answer.json()["errors"])
    # HTTP lets a server leave out the status's phrase.
    phrase = http.client.responses.get(answer.status_code, "Error")
    return RequestFailed(f"{answer.status_code} {phrase}: {causes}".rstrip(": "), answer.status_code)
