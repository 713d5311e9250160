"""The package indexes that uv is set up to use, and the logins and certificate authorities that reach them."""

import hashlib
import os
import re
import ssl
from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from requests.utils import DEFAULT_CA_BUNDLE_PATH

from imgprobe import files, masking
from imgprobe.errors import BadInput
from imgtool import store
from imgtool.access import logins, placeholders
from imgtool.access.logins import Login
from imgtool.access.placeholders import Placeholders, without_credentials
from imgtool.config import config_file, field_types
from imgtool.config.pyproject import Pyproject

_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")
_DEFAULTS = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_IN_URL = "%/:=&?~+!$,;@()*[]"

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


@dataclass(frozen=True)
class Index:
    name: str
    url: str = field(repr=False)
    default: bool = False


@dataclass(frozen=True)
class Access:
    ca_bundle: Path | None = None
    logins: dict[str, Login] = field(default_factory=dict, repr=False)
    """This maps a host to its user name and password."""
    other_secrets: tuple[str, ...] = field(default=(), repr=False)
    index_logins: dict[str, Login] = field(default_factory=dict, repr=False)
    """This maps the start of an index's addresses to its login. The default index comes first."""
    placeholders: Placeholders = field(default_factory=Placeholders)

    def netrc(self, urls: Iterable[str]) -> str:
        """Return a netrc file with only the logins for these URLs, so that a build sees no others."""
        urls = list(urls)
        # These comments are for docker/runtime/online.
        values = [
            f"#value {name} {quote(value, safe=_IN_URL)}\n" for name, value in placeholders.needed_by(urls).items()
        ]
        return "".join(values) + logins.netrc_text(map(placeholders.expanded, urls), self.logins, self.index_logins)

    def login_for(self, url: str) -> Login | None:
        host = urlsplit(url).hostname or ""
        on_host = [prefix for prefix in self.index_logins if urlsplit(prefix).hostname == host]
        if matching := [prefix for prefix in on_host if f"{url}/".startswith(prefix)]:
            return self.index_logins[max(matching, key=len)]
        return self.logins.get(host) or (self.index_logins[on_host[0]] if on_host else None)

    def redact(self, text: str) -> str:
        return masking.mask_secrets(text, self._forms)

    @cached_property
    def _forms(self) -> set[str]:
        """Return every form in which a secret may appear in a log."""
        forms = masking.secret_lines(self.other_secrets, shortest=4)
        for user, password in (*self.logins.values(), *self.index_logins.values()):
            secret = password or user
            forms |= {secret, quote(secret, safe=""), b64encode(f"{user}:{password}".encode()).decode()}
        return forms


def configured(project: Pyproject | None = None) -> list[Index]:
    """Return the package indexes in uv's order of precedence."""
    found = []
    for variable in _VARIABLES:
        for word in os.environ.get(variable, "").split():
            name, url = "", word
            if named := re.fullmatch(r"([\w.-]+)=(.*)", word):
                name, url = named.groups()
            found.append(Index(name, _checked(url, variable), variable in _DEFAULTS))
    configs = [config_file.read_toml(path, kind="uv.toml") for path in _config_files() if os.access(path, os.R_OK)]
    if project:
        # Beside a uv.toml, the indexes of pyproject.toml still serve the packages whose sources name them.
        named_only = [{**each, "default": False} for each in project.uv.get("index", ())]
        configs[:0] = [project.uv_settings, {"index": named_only}]
    for config in configs:
        found += [Index(x.get("name", ""), x.get("url", ""), x.get("default", False)) for x in config.get("index", ())]
        if "index-url" in config:
            found.append(Index("", config["index-url"], default=True))
        found += [Index("", url) for url in config.get("extra-index-url", ())]
    return found


def _checked(url: str, where: str) -> str:
    try:
        field_types.split_address(url)
    except ValueError as error:
        raise BadInput(f"{where} names an index, and {error}.", "Correct that address.") from None
    return url


def without_logins(content: bytes, secrets: Placeholders | None = None) -> bytes:
    """Return a file's content with the login removed from each web address in it, and the secrets concealed."""
    text = config_file.decode(content, "replace")
    # The login ends at the last @ before the path, as it does for uv, since the user may be an e-mail address.
    cleaned = re.sub(r'(https?://)[^/?#\s"]*@', r"\1", text, flags=re.IGNORECASE)
    cleaned = secrets.conceal(cleaned) if secrets else cleaned
    return content if cleaned == text else cleaned.encode()


def default(project: Pyproject | None) -> str | None:
    url = next((x.url for x in configured(project) if x.default and "://" in x.url), None)
    return url and placeholders.of([url]).conceal(without_credentials(url))


def python_mirror() -> str | None:
    return next((placeholders.of().conceal(without_credentials(index.url)) for index in _python_mirrors()), None)


def _python_mirrors() -> list[Index]:
    """A build cannot reach a mirror that is a folder of this machine."""
    url = os.environ.get("UV_PYTHON_INSTALL_MIRROR", "")
    return [Index("", _checked(url, "UV_PYTHON_INSTALL_MIRROR"))] if url.startswith(("http:", "https:")) else []


def fingerprint() -> str:
    return " ".join(without_credentials(index.url) for index in configured())


def access(ca_bundle: Path | None, project: Pyproject | None = None, extra_urls: Iterable[str] = ()) -> Access:
    """`extra_urls` are further addresses, such as those in a requirements file, with their variables unexpanded."""
    if ca_bundle and not ca_bundle.is_file():
        raise BadInput(f"The CA bundle {ca_bundle} is not a file.", "Give --ca-bundle a file of PEM certificates.")
    inherited = (Path(os.environ.get(name) or "") for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"))
    bundle = extended_bundle(ca_bundle) if ca_bundle else next(filter(Path.is_file, inherited), None)

    texts = []
    if project:
        others = filter(Path.is_file, [project.folder / "uv.toml", *sorted(project.folder.glob("pylock*.toml"))])
        texts = [project.text, *map(config_file.read_text, others)]
    words = [*extra_urls, *(word for text in texts for word in re.findall(r"https?://[^/\s\"']*\$\{[^\s\"']+", text))]
    secrets = placeholders.of([*words, *texts])
    urls = [url for word in words for url in re.findall(r"https?://\S+", placeholders.expanded(word))]
    extra = [Index("", _checked(url, "A requirement")) for url in urls if "${" not in url]
    by_host, by_prefix = logins.of_netrc(netrc_path()), dict[str, Login]()
    for index in sorted([*extra, *configured(project), *_python_mirrors()], key=lambda each: not each.default):
        parts = urlsplit(index.url)
        prefix = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", index.name.upper())
        user = os.environ.get(f"{prefix}_USERNAME") or unquote(parts.username or "")
        password = os.environ.get(f"{prefix}_PASSWORD") or unquote(parts.password or "")
        if parts.hostname and (user or password):
            by_prefix.setdefault(logins.prefix_of(index.url), (user, password))
    # uv looks at the address and its variables first, then at netrc, and then at what `uv auth login` stored.
    for prefix, login in logins.of_uv_auth().items():
        if urlsplit(prefix).hostname not in by_host:
            by_prefix.setdefault(prefix, login)
    return Access(bundle.absolute() if bundle else None, by_host, index_logins=by_prefix, placeholders=secrets)


def _config_files() -> list[Path]:
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [Path(named)]
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [] if os.environ.get("UV_NO_CONFIG") else [user / "uv" / "uv.toml", Path("/etc/uv/uv.toml")]


def netrc_path() -> Path:
    return Path(os.environ.get("NETRC") or Path.home() / ".netrc").absolute()


def extended_bundle(*bundles: Path) -> Path:
    """Return a file with both, since uv, curl, git and apt each take one file in place of all that they trust."""
    if not (added := [each for bundle in bundles for each in _certificates(bundle)]):
        raise BadInput(
            f"The CA bundle {bundles[0]} has no PEM certificate.",
            "Give --ca-bundle a file of PEM certificates. `openssl x509 -inform der -in FILE` converts a binary one.",
        )
    system = ssl.get_default_verify_paths().cafile
    usual = (system, os.environ.get("REQUESTS_CA_BUNDLE"), DEFAULT_CA_BUNDLE_PATH)
    trusted = [each for path in usual if path for each in _certificates(Path(path))]
    content = "".join(f"{each}\n" for each in dict.fromkeys([*added, *trusted])).encode()
    path = store.cache_folder("authorities") / f"{hashlib.sha256(content).hexdigest()[:16]}.pem"
    files.write(path, content)
    return path


def _certificates(path: Path) -> list[str]:
    """A private key in the same file is passed over."""
    try:
        data = path.read_bytes()
    except OSError:
        return []
    return _CERTIFICATE.findall(config_file.decode(data, "ignore").replace("\r", ""))
