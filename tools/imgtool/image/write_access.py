"""Asks a registry whether the user's login may write to a repository. No Docker command asks that without pushing."""

import contextlib
import ipaddress
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urljoin, urlsplit
from urllib.request import parse_http_list, parse_keqv_list

import requests

from imgtool.engine.registry_credentials import RegistryLogin
from imgtool.image import references

_SECONDS = 20


def refusal(tag: str, login: RegistryLogin | None, trusted: Path | None) -> str | None:
    """Begin an upload and cancel it. Return the registry's refusal, or None if it agreed or gave no clear answer."""
    host, path = _address(tag)
    for scheme in ("https", "http") if _is_loopback(host) else ("https",):
        with contextlib.suppress(requests.RequestException, ValueError, KeyError), requests.Session() as session:
            return _Upload(session, login, trusted).attempt(f"{scheme}://{host}/v2/{path}/blobs/uploads/", path)
    return None


def _address(tag: str) -> tuple[str, str]:
    repository = references.repository(tag)
    host = references.named_registry(repository)
    path = repository.partition("/")[2] if host else repository
    if host in (None, "docker.io", "index.docker.io"):
        return "registry-1.docker.io", path if "/" in path else f"library/{path}"
    return str(host), path


def _is_loopback(host: str) -> bool:
    """Docker speaks plain HTTP to these."""
    name = urlsplit(f"//{host}").hostname or ""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


class _Upload:
    def __init__(self, session: requests.Session, login: RegistryLogin | None, trusted: Path | None) -> None:
        self._session, self._login, self._trusted = session, login or RegistryLogin(), trusted
        self._basic = (self._login.user, self._login.password) if self._login.password else None

    def attempt(self, url: str, path: str) -> str | None:
        headers: dict[str, str] = {}
        basic = None
        answer = self._send("POST", url)
        if answer.status_code == 401:
            kind, _, text = answer.headers.get("WWW-Authenticate", "").partition(" ")
            if kind.lower() == "bearer":
                answer = self._token(url, parse_keqv_list(parse_http_list(text)), f"repository:{path}:pull,push")
                if not answer.ok:
                    return _said(answer)
                headers["Authorization"] = f"Bearer {answer.json().get('token') or answer.json()['access_token']}"
            else:
                basic = self._basic
            answer = self._send("POST", url, headers, basic)
        upload = urljoin(url, answer.headers.get("Location", ""))
        if answer.status_code == 202 and urlsplit(upload).netloc == urlsplit(url).netloc:
            self._send("DELETE", upload, headers, basic)
        return _said(answer)

    def _token(self, url: str, challenge: Mapping[str, str], scope: str) -> requests.Response:
        realm = challenge["realm"]
        if url.startswith("https:") and not realm.startswith("https:"):
            raise ValueError("The login would be sent unencrypted.")
        asked = {"service": challenge.get("service", ""), "scope": scope}
        if token := self._login.identity_token:
            form = {**asked, "grant_type": "refresh_token", "refresh_token": token, "client_id": "imgtool"}
            return self._send("POST", realm, form=form)
        return self._send("GET", realm, basic=self._basic, query=asked)

    def _send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        basic: tuple[str, str] | None = None,
        form: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
    ) -> requests.Response:
        # With no `auth`, requests would take a login from ~/.netrc, which Docker does not.
        auth = basic or (lambda request: request)
        verify = str(self._trusted) if self._trusted else True
        return self._session.request(method, url, query, form, headers, auth=auth, timeout=_SECONDS, verify=verify)


def _said(answer: requests.Response) -> str | None:
    causes = ""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        causes = " ".join(f"{each['code']}: {each.get('message', '')}" for each in answer.json()["errors"])
    if answer.status_code in (401, 403, 405) or "NAME_UNKNOWN" in causes:
        return f"{answer.status_code} {answer.reason}: {causes}".rstrip(": ")
    return None
