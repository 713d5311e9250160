"""The package indexes that uv is set up to use, and the secrets that a build needs in order to reach them."""

import netrc
import os
import re
import tomllib
from base64 import b64encode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from imgprobe import masking
from imgprobe.errors import BadInput
from imgtool.plan.packages import without_credentials

_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")
_DEFAULTS = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")


@dataclass(frozen=True)
class Index:
    name: str
    url: str = field(repr=False)
    default: bool = False


@dataclass(frozen=True)
class Access:
    ca_bundle: Path | None = None
    logins: dict[str, tuple[str, str]] = field(default_factory=dict, repr=False)
    """This maps a host to its user name and password."""
    other_secrets: tuple[str, ...] = field(default=(), repr=False)

    def netrc(self, urls: Iterable[str]) -> str:
        """Return a netrc file with only the logins for these URLs, so that a build sees no others."""
        hosts = sorted({urlsplit(url).hostname or "" for url in urls} & self.logins.keys())
        return "".join(
            "machine {} login {} password {}\n".format(host, *map(_netrc_word, self.logins[host])) for host in hosts
        )

    def redact(self, text: str) -> str:
        return masking.mask_secrets(text, self._forms)

    @cached_property
    def _forms(self) -> set[str]:
        """Return every form in which a secret may appear in a log."""
        forms = masking.secret_lines(self.other_secrets, shortest=4)
        for user, password in self.logins.values():
            secret = password or user
            forms |= {secret, quote(secret, safe=""), b64encode(f"{user}:{password}".encode()).decode()}
        return forms


def configured(project: Path | None = None) -> list[Index]:
    """Return the package indexes in uv's order of precedence."""
    found = []
    for variable in _VARIABLES:
        for word in os.environ.get(variable, "").split():
            name, url = "", word
            if named := re.fullmatch(r"([\w.-]+)=(.*)", word):
                name, url = named.groups()
            found.append(Index(name, url, variable in _DEFAULTS))
    own = [project / "uv.toml", project / "pyproject.toml"] if project else []
    for path in (*own, *_config_files()):
        try:
            config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError):
            continue  # uv reports a broken file of its own better
        config = config.get("tool", {}).get("uv", {}) if path.name == "pyproject.toml" else config
        found += [Index(x.get("name", ""), x.get("url", ""), x.get("default", False)) for x in config.get("index", ())]
        if "index-url" in config:
            found.append(Index("", config["index-url"], default=True))
        found += [Index("", url) for url in config.get("extra-index-url", ())]
    return found


def default(project: Path | None) -> str | None:
    return next((without_credentials(x.url) for x in configured(project) if x.default and "://" in x.url), None)


def fingerprint() -> str:
    return " ".join(without_credentials(index.url) for index in configured())


def access(ca_bundle: Path | None, project: Path | None = None) -> Access:
    if ca_bundle and not ca_bundle.is_file():
        raise BadInput(f"The CA bundle {ca_bundle} is not a file.", "Give --ca-bundle a file of PEM certificates.")
    inherited = (Path(os.environ.get(name) or "") for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"))
    bundle = ca_bundle or next((path for path in inherited if path.is_file()), None)

    logins = dict(_netrc_logins())
    for index in reversed(configured(project)):
        parts = urlsplit(index.url)
        prefix = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", index.name.upper())
        user = os.environ.get(f"{prefix}_USERNAME") or unquote(parts.username or "")
        password = os.environ.get(f"{prefix}_PASSWORD") or unquote(parts.password or "")
        if parts.hostname and (user or password):
            logins[parts.hostname] = (user, password)
    return Access(bundle.absolute() if bundle else None, logins)


def _config_files() -> list[Path]:
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [Path(named)]
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [] if os.environ.get("UV_NO_CONFIG") else [user / "uv" / "uv.toml", Path("/etc/uv/uv.toml")]


def netrc_path() -> Path:
    return Path(os.environ.get("NETRC") or Path.home() / ".netrc").absolute()


def _netrc_logins() -> Iterator[tuple[str, tuple[str, str]]]:
    path = netrc_path()
    try:
        hosts = netrc.netrc(path).hosts
    except OSError:
        return
    except (netrc.NetrcParseError, UnicodeError):
        # The parser's own message quotes the token, which may be a password.
        raise BadInput(
            f"{path} is not a valid netrc file.",
            "Write each entry as `machine HOST login USER password PASSWORD`, or set NETRC to another file.",
        ) from None
    for host, (user, _, password) in hosts.items():
        yield host, (user, password or "")


def _netrc_word(text: str) -> str:
    return text if re.fullmatch(r'[^\s"\\#]+', text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
