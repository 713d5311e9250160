"""The package indexes that uv is set up to use, and the secrets that a build needs in order to reach them."""

import netrc
import os
import re
import tomllib
from base64 import b64encode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from imgprobe.errors import BadInput
from imgtool.plan.packages import without_credentials

_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")


@dataclass(frozen=True)
class Index:
    name: str
    url: str = field(repr=False)


@dataclass(frozen=True)
class Access:
    ca_bundle: Path | None = None
    logins: dict[str, tuple[str, str]] = field(default_factory=dict, repr=False)
    """User and password by host."""

    def netrc(self, urls: Iterable[str]) -> str:
        """Only the logins for these addresses, so that a build sees no others."""
        hosts = sorted({urlsplit(url).hostname or "" for url in urls} & self.logins.keys())
        return "".join(
            "machine {} login {} password {}\n".format(host, *map(_netrc_word, self.logins[host])) for host in hosts
        )

    def redact(self, text: str) -> str:
        for user, password in self.logins.values():
            secret = password or user
            forms = {secret, quote(secret, safe=""), b64encode(f"{user}:{password}".encode()).decode()}
            for form in sorted(filter(None, forms), key=len, reverse=True):
                text = text.replace(form, "****")
        return re.sub(r"(?<=://)[^/@\s]+@", "****@", text)


def configured() -> list[Index]:
    found = []
    for word in " ".join(os.environ.get(variable, "") for variable in _VARIABLES).split():
        named = re.fullmatch(r"([\w.-]+)=(.*)", word)
        found.append(Index(named[1], named[2]) if named else Index("", word))
    for path in _config_files():
        try:
            config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError):
            continue  # uv reports a broken file of its own better
        found += [Index(each.get("name", ""), each.get("url", "")) for each in config.get("index", ())]
        found += [Index("", url) for url in (config.get("index-url"), *config.get("extra-index-url", ())) if url]
    return found


def fingerprint() -> str:
    return " ".join(without_credentials(index.url) for index in configured())


def access(ca_bundle: Path | None) -> Access:
    if ca_bundle and not ca_bundle.is_file():
        raise BadInput(f"The CA bundle {ca_bundle} is not a file.", "Give --ca-bundle a file of PEM certificates.")
    inherited = (Path(os.environ.get(name) or "") for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"))
    bundle = ca_bundle or next((path for path in inherited if path.is_file()), None)

    logins = dict(_netrc_logins())
    for index in reversed(configured()):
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


def _netrc_logins() -> Iterator[tuple[str, tuple[str, str]]]:
    path = Path(os.environ.get("NETRC") or Path.home() / ".netrc")
    try:
        hosts = netrc.netrc(path).hosts
    except OSError:
        return
    except (netrc.NetrcParseError, UnicodeError):
        # The parser's own message quotes the token, which may be a password.
        raise BadInput(f"{path} is not a valid netrc file.", "Mend it, or name another in NETRC.") from None
    for host, (user, _, password) in hosts.items():
        yield host, (user, password or "")


def _netrc_word(text: str) -> str:
    return text if re.fullmatch(r'[^\s"\\#]+', text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
