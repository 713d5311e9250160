"""Keeps the values of environment variables out of addresses. A lock and a Dockerfile have `${NAME}` in their place.

A variable that holds a whole address gives a name to each token in it, such as `${NAME__1}`, since an index may keep
its files under another path. `${NAME__QUOTED}` stands for the value with percent-encoding. A token that is written
out in one of the project's files is named for its hash, and is read from that file again.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from imgprobe import masking
from imgprobe.errors import BadInput

# These are the names that uv and pip expand.
_REFERENCE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_DERIVED = re.compile(r"__(\d+|QUOTED)$")
_OF_UV = (
    "UV_DEFAULT_INDEX",
    "UV_INDEX",
    "UV_INDEX_URL",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
    "UV_PYTHON_INSTALL_MIRROR",
)
_TOKEN = re.compile(r"(?=.*[0-9])[^.]{12,}|.{32,}")
_VERSION = re.compile(r"v?\d+(\.\w+)+(\+\w+)?")
_FILE_NAME = re.compile(r"(/[^/?#\s\"']+\.(?:whl|zip|tar\.\w+)(?![\w/]))")

_written_out: dict[str, str] = {}


@dataclass(frozen=True)
class Placeholders:
    values: Mapping[str, str] = field(default_factory=dict, repr=False)

    def conceal(self, text: str) -> str:
        """Replace each value in the text's web addresses. A file keeps its name, which says what package it is."""
        if not any(value in text for value in self.values.values()):
            return text
        # Where two names have one value, the first wins.
        names = {value: name for name, value in reversed([*self.values.items()])}
        any_value = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

        def concealed(address: re.Match[str]) -> str:
            parts = _FILE_NAME.split(address[0])
            parts[::2] = [any_value.sub(lambda value: f"${{{names[value[0]]}}}", part) for part in parts[::2]]
            return "".join(parts)

        return re.sub(r"(?<=://)[^\s\"']+", lambda m: m[0] if m[0].startswith("/") else concealed(m), text)


def of(texts: Iterable[str] = ()) -> Placeholders:
    """Return the secrets of uv's variables, and of those that these files' addresses name. Logs mask them from now."""
    texts = list(texts)
    names: set[str] = set()
    for word in (word for text in texts if "${" in text for word in re.findall(r"[^\s\"']+", text)):
        if address := re.search(r"https?://(?:[^/]*@)?([^/]*)", expanded(word)):
            named = (_DERIVED.sub("", name) for name in _REFERENCE.findall(word))
            names.update(name for name in named if _may_be_secret(name, host=address[1]))
    others = (name for name, value in os.environ.items() if len(value) >= 12 and masking.is_secret_name(name))
    others = (name for name in others if masking.is_secret(name, os.environ[name]))
    usable = (name for name in (*sorted(names), *sorted(others), *_OF_UV) if _REFERENCE.fullmatch(f"${{{name}}}"))
    values = {key: value for name in usable for key, value in _forms(name)}
    for token in {token for text in texts for token in _tokens_in(text)} - set(values.values()):
        name = f"URL_SECRET_{hashlib.sha256(token.encode()).hexdigest()[:6].upper()}"
        values[name] = _written_out[name] = token
    masking.register(*values.values())
    return Placeholders(values)


def _tokens_in(text: str) -> Iterator[str]:
    for path, query in re.findall(r"https?://[^/\s\"']+([^?#\s\"']*)(?:\?([^#\s\"']*))?", text):
        if masking.has_secret(path):
            yield from filter(masking.has_secret, path.split("/"))
        for name, _, value in (pair.partition("=") for pair in query.split("&")):
            if len(value) >= 4 and "${" not in value and masking.has_secret(f"?{name}={value}"):
                yield value


def expanded(text: str) -> str:
    """Put in the value of each placeholder whose variable is set."""
    return _REFERENCE.sub(lambda reference: _value(reference[1]) or reference[0], text)


def needed_by(urls: Iterable[str]) -> dict[str, str]:
    """Return the value of each placeholder in these addresses."""
    found = {}
    for url in sorted(urls):
        for name in _REFERENCE.findall(url):
            if not (value := _value(name)):
                variable = _DERIVED.sub("", name)
                raise BadInput(
                    f"The address {url} needs a value from the environment variable {variable}, which has none.",
                    f"Export {variable}, and run the command again.",
                )
            found[name] = value
    masking.register(*found.values())
    return found


def _value(name: str) -> str | None:
    return os.environ.get(name) or _written_out.get(name) or dict(_forms(_DERIVED.sub("", name))).get(name)


def _may_be_secret(name: str, host: str) -> bool:
    """Variables also choose a host, a version, or a build such as cu128."""
    value = os.environ.get(name, "")
    if masking.is_secret_name(name):
        return len(value) >= 4
    return len(value) >= 8 and value not in host and not _VERSION.fullmatch(value)


def _forms(name: str) -> Iterator[tuple[str, str]]:
    value = os.environ.get(name, "").strip()
    if "://" in value:
        below_hosts = re.sub(r"\S*://[^/\s]*", "", _FILE_NAME.sub("", value))
        tokens = filter(_TOKEN.fullmatch, re.split(r"[/?&=#\s]", below_hosts))
        yield from ((f"{name}__{number}", token) for number, token in enumerate(tokens, 1))
    elif value and name not in _OF_UV:
        yield name, value
        if (quoted := quote(value, safe="")) != value:
            yield f"{name}__QUOTED", quoted


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    # ssh's user is part of the address, and no secret.
    return url if parts.scheme == "ssh" else url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)
