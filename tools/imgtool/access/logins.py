"""The secrets that a build is lent: the logins that uv would use, as a netrc file, and the config's own."""

import netrc
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from urllib.parse import quote, urlsplit

from imgprobe.errors import BadInput
from imgtool import uv
from imgtool.config import config_file
from imgtool.config.schema import Config, Secret

Login = tuple[str, str]
"""A login is a user name and a password."""

ANY_HOST = "default"


def prefix_of(index_url: str) -> str:
    """Return the start that an index's address shares with those of its files, with no login."""
    parts = urlsplit(index_url)
    path = re.sub(r"/\+?simple$", "", parts.path.rstrip("/"), flags=re.IGNORECASE)
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return f"{parts.scheme}://{host}{quote(path, safe='/%+@:~=,')}/"


def of_netrc(path: Path) -> dict[str, Login]:
    """Return the logins by host. The `default` entry is under ANY_HOST."""
    try:
        hosts = netrc.netrc(path).hosts
    except OSError:
        return {}
    except (netrc.NetrcParseError, UnicodeError):
        # The parser's own message quotes the token, which may be a password.
        raise BadInput(
            f"{path} is not a valid netrc file.",
            "Write each entry as `machine HOST login USER password PASSWORD`, or set NETRC to another file.",
        ) from None
    return {host.lower(): (user, password or "") for host, (user, _, password) in hosts.items()}


def of_uv_auth() -> dict[str, Login]:
    """Return the logins that `uv auth login` stored, by prefix."""
    try:
        path = Path(uv.remembered(Path("/"), "auth", "dir", "--no-config").strip(), "credentials.toml")
    except uv.UvFailed:
        return {}  # Whatever stops uv here is reported by the next command that needs it.
    stored = config_file.read_toml(path).get("credential", ())
    try:
        return {prefix_of(x["service"]): (str(x["username"]), str(x["password"])) for x in stored if "password" in x}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadInput(f"{path} is damaged.", "Remove it, and run `uv auth login` again.") from None


def netrc_text(urls: Iterable[str], by_host: Mapping[str, Login], by_prefix: Mapping[str, Login]) -> str:
    """Return a netrc file with only the logins for these URLs, so that a build sees no others."""
    hosts: dict[str, list[str]] = {}
    for url in urls:
        if (parts := urlsplit(url)).scheme in ("http", "https"):
            hosts.setdefault(parts.hostname or "", []).append(url)
    entries = {host: list(_entries(host, hosts[host], by_host, by_prefix)) for host in sorted(hosts)}
    # Comments go first, since some readers of netrc take one that follows an entry for a part of it.
    lines = sorted((line for each in entries.values() for line in each), key=lambda line: not line.startswith("#"))
    if ANY_HOST in by_host and not all(entries.values()):
        lines.append(f"default {_words(by_host[ANY_HOST])}")
    return "".join(f"{line}\n" for line in lines)


def _entries(host: str, urls: list[str], by_host: Mapping[str, Login], by_prefix: Mapping[str, Login]) -> Iterator[str]:
    """A netrc has one login for each host. Any others are comments, which the build's download scripts read."""
    prefixes = [prefix for prefix in by_prefix if urlsplit(prefix).hostname == host]
    matches = {max((x for x in prefixes if f"{url}/".startswith(x)), key=len, default=None) for url in urls}
    used = [prefix for prefix in prefixes if prefix in matches]
    if host in by_host and None in matches:
        main = by_host[host]
    elif prefixes:
        # An index may keep its files elsewhere on its host, and then uv tries the index's login too.
        main = by_prefix[(used or prefixes)[0]]
    else:
        return
    yield f"machine {host} {_words(main)}"
    if any(by_prefix[prefix] != main for prefix in used):
        for prefix in sorted(used, key=len):
            user, password = (quote(each, safe="") for each in by_prefix[prefix])
            yield f"#login {prefix} {prefix.replace('://', f'://{user}:{password}@', 1)}"


def _words(login: Login) -> str:
    return "login {} password {}".format(*map(_word, login))


def _word(text: str) -> str:
    return text if re.fullmatch(r'[^\s"\\#]+', text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def secret_file(folder: Path, secret: Secret) -> Path | None:
    return (folder / os.path.expanduser(secret.file)).absolute() if secret.file else None


def secret_sources(folder: Path, config: Config) -> dict[str, str | Path]:
    """Return where each secret is read from: the name of an environment variable, or a file."""
    return {name: secret_file(folder, secret) or secret.env or "" for name, secret in config.secrets.items()}


def secret_values(folder: Path, config: Config) -> list[str]:
    """Return the secrets' values, so that logs can be masked. A missing one is an error before the build starts."""
    found = []
    for name, source in secret_sources(folder, config).items():
        if isinstance(source, Path):
            if not source.is_file():
                cause = f"The secret {name} comes from {source}, which does not exist."
                raise BadInput(cause, f"Create that file, or change `secrets.{name}.file` in the config.")
            found.append(source.read_text(errors="replace"))
        else:
            if source not in os.environ:
                cause = f"The secret {name} comes from {source}, an environment variable that is not set."
                raise BadInput(cause, f"Export {source}, and build again.")
            found.append(os.environ[source])
    if config.ssh and not os.environ.get("SSH_AUTH_SOCK"):
        raise BadInput(
            "`ssh` is set, but there is no ssh agent.", "Run `eval $(ssh-agent) && ssh-add`, and build again."
        )
    return found
