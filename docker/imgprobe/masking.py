"""Knows what a secret looks like, by a variable's name or by its value, and masks secrets in text."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, quote_plus

MASK = "****"
# This environment variable lists further environment variables to mask, separated by commas.
EXTRA = "IMGPROBE_MASK"
# Shorter values are switches, such as 1 or false, and masking those would garble everything.
_SHORTEST = 6
_SHORTEST_REGISTERED = 4

# These match a name in capitals with _ between its words. Training code has many tokens, keys and passes of its own.
_SECRET_NAME = re.compile(
    r"PASSW(OR)?D|PASSPHRASE|(SECRETS?|TOKEN|CREDENTIALS?|(API|ACCESS|PRIVATE|ACCOUNT|LICENSE)_?KEYS?)\d*(_|$)"
    r"|(^|_)(JWT|CREDS|AUTHORIZATION|WEBHOOK|CONNECTION_STRING|AUTH_CONFIG)(_|$)"
    r"|((^|_)(PAT|PASS|AUTH|COOKIE|SAS|DSN)|_(KEY|PWD|PW)|^KEY|(SSH|DB|PG)PASS)(_(ID|B64|BASE64|PROD|DEV)|_?\d+)?$"
)
_HARMLESS_NAME = re.compile(
    r"_(FILE|PATH|DIR|TYPE|SIZE|LEN|LENGTH|COUNT|LIMIT|NAME|ENV|VAR|MODE|POLICY|PROVIDER|HELPER|STDIN|TIMEOUT)$"
    r"|(^|_)(EOS|BOS|EOD|EOT|PAD|UNK|MASK|SEP|CLS|MAX|PER|NEXT|LAST|SPECIAL|STOP|START|END|IMAGE|VIDEO|MOE)_TOKEN"
    r"|(PUB|PUBLIC|GPG|CACHE|SORT|INPUT|OUTPUT|JSON|TEXT|LABEL|PROMPT|ANSWER|DATA|METRIC|MODEL|CONFIG|S3|RNG)_KEY$"
    r"|(FORWARD|BACKWARD|FIRST|SECOND|SINGLE|MULTI|PRE|POST|GRAD)_PASS$|^(NO|USE|DISABLE)_(?!AUTH_TOKEN)"
)
# A switch, a small number, a path, a placeholder, or the name of a variable or a command that gives the value.
_HARMLESS_VALUE = re.compile(
    r"(?i:true|false|yes|no|on|off|none|null|auto)?|[-\d.]{1,3}|(~|\.{0,2})/([a-z0-9_.-]+|Users)(/[\w.-]*)*"
    r"|\*+|\.\.\.|<.*>|\$[A-Z_][A-Z0-9_]*|\$[a-z_]+|\$\{\w+(:?[-?])?\}|\$\{\{.*|\{\{?[\w. ]*\}\}?|\$\(.*|`.*"
)
# Services begin their tokens with a mark of their own, so that the tokens can be recognised.
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|api_org|gh[pousr]|npm|[sr]k_live|gsk|r8)_[A-Za-z0-9]{24,}"
    r"|(?:github_pat_|gl(?:pat|dt|rt|cbt|ptt)-|nvapi-|pypi-Ag|dckr_pat_|wandb_v1_|xox[abeprs]-|ya29\.|hvs\.)[\w-]{20,}"
    r"|sk-(?:(?:ant|proj|svcacct|or)-[\w-]{20,}|[A-Za-z0-9]{32,})"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|dapi[0-9a-f]{32}|AKCp[A-Za-z0-9]{60,}"
    r"|(?<![_-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*"
    r"|(?<=hooks\.slack\.com/services/)[\w/]{20,}"
    r")"
)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\[rn])+[\w+/=:,\s\\-]{32,}?(?:-----END [A-Z0-9 ]*-----|\Z)"
)
# A login ends at the last @, since the user may be an e-mail address.
_URL_LOGIN = re.compile(r'(?<=://)(?!git@[^/@\s"]*(?:[/\s"]|$))[^/\s"]+(?=@)')

_VALUE = r"""(?P<value>"[^"\n]*"|'[^'\n]*'|\$\{\{.*?\}\}|[^\s"'&;|]+)"""
_SAME_COMMAND = r"[^\n;&|]{0,300}?"
# In these the name says whether the value is a secret.
_NAMED_VALUES = [
    re.compile(pattern)
    for pattern in (
        rf"(?<![\w.-])(?P<name>[\w.-]+)={_VALUE}",
        rf"(?<![\w-])(?P<name>--[\w.-]+)[ \t]+(?![-<>]){_VALUE}",
        rf"""["'](?P<name>[\w.-]+)["']: ?(?=["']){_VALUE}""",
        rf"""["'](?P<name>--[\w.-]+)["'], ?(?=["'][^-]){_VALUE}""",
        r"""(?:-H|--header)[ =]?["'](?P<name>[\w-]+): ?(?:(?i:bearer|basic|token) )?(?P<value>[^"'\n]+)""",
        rf"\b(?:config|configure|config --global) set (?P<name>\S+) {_VALUE}",
    )
]
# In these the place does.
_PLACED_VALUES = [
    re.compile(pattern)
    for pattern in (
        r"""(?:\bBearer|\b(?i:authorization: ?(?:basic|token))) (?!token\b)(?P<value>[^\s"']{6,})""",
        r"""[?&](?i:sig|signature|x-(?:amz|goog)-signature|key)=(?P<value>[^\s"'&#]+)""",
        rf"\bcurl\b{_SAME_COMMAND} (?:-[a-zA-Z]*[uU] ?|--(?:proxy-)?user[ =]){_VALUE}",
        rf"\b(?:wandb|swanlab|comet) login(?: --(?:host \S+|[\w-]+(?:=\S+)?))* (?![-<>]){_VALUE}",
        rf"\b(?:sshpass|(?:docker|podman|oras|skopeo|az|registry) login|twine upload)\b{_SAME_COMMAND} -p ?{_VALUE}",
        rf"\b(?:mysql\w*|mariadb)\b{_SAME_COMMAND} -p{_VALUE}",
        rf"\becho (?:-n )?{_VALUE} ?\|{_SAME_COMMAND}(?:\blogin\b|\bchpasswd\b)",
        rf"\becho (?:-n )?{_VALUE} ?>>? ?\S*(?i:token|secret|password|[_.]key)\b",
        r"""\blogin[ \t]+\S+(?:\s|\\n)+password[ \t]+(?P<value>[^\s"'\\]+)""",
        rf"\b(?:login|save_token)\((?=[\"']){_VALUE}",
        rf"\bconfig (?:http-basic\.\S+ \S+|pypi-token\.\S+) {_VALUE}",
    )
]

_registered: set[str] = set()


def register(*values: str) -> None:
    """Mask these values in all that this process masks from now on, also as a URL or JSON spells them."""
    for line in secret_lines(values, _SHORTEST_REGISTERED):
        _registered.update((line, quote(line), quote(line, safe=""), quote_plus(line), json.dumps(line)[1:-1]))


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether a variable, an option or a key with this name is meant for a secret."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").upper()
    # In lower case these are ordinary words of Python and of English.
    if name in ("key", "--key", "pass", "auth"):
        return False
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable's value must not be shown or written."""
    return (is_secret_name(name) and not _is_harmless(value)) or has_secret(value)


def has_secret(text: str) -> bool:
    """Return whether a text, such as a command line or a URL, has a registered value or what looks like a secret."""
    return mask_secrets(text, ()) != text


def has_token(text: str) -> bool:
    """Return whether a text has a private key or a well-known service's token, which nothing else looks like."""
    return bool(_PRIVATE_KEY.search(text) or _TOKEN.search(text))


def mask(text: str, env: Mapping[str, str] = os.environ) -> str:
    """Mask what `mask_secrets` does, and the values of the variables in `env` whose names say that they are secrets."""
    named = env.get(EXTRA, "").split(",")
    values = [v for name, v in env.items() if name in named or (is_secret_name(name) and not _is_harmless(v))]
    return mask_secrets(text, secret_lines(values, _SHORTEST))


def mask_secrets(text: str, secrets: Iterable[str]) -> str:
    """Replace with asterisks these secrets, the registered ones, and whatever looks like one."""
    for secret in sorted({*filter(None, secrets), *_registered}, key=len, reverse=True):
        text = text.replace(secret, MASK)
    for pattern in (_PRIVATE_KEY, _TOKEN, _URL_LOGIN):
        text = pattern.sub(MASK, text)
    for pattern in (*_PLACED_VALUES, *_NAMED_VALUES):
        text = pattern.sub(_without_value, text)
    return text


def secret_lines(secrets: Iterable[str], shortest: int) -> set[str]:
    """Logs are masked line by line, so each line of a secret counts as one if it has at least `shortest` characters."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    return {line for line in lines if len(line) >= shortest}


def _is_harmless(value: str) -> bool:
    return _HARMLESS_VALUE.fullmatch(value.strip()) is not None


def _without_value(match: re.Match[str]) -> str:
    before, value = match.string[match.start() : match.start("value")], match["value"]
    after = match.string[match.end("value") : match.end()]
    mark = value[0] if value[0] in "\"'" else ""
    bare = value.strip(mark) if mark else value.rstrip(",)")
    if "name" in match.re.groupindex and not is_secret_name(match["name"]):
        # The value may have a secret in it, as in --env=TOKEN=x. Long runs of = are not worth following.
        return before + (match.re.sub(_without_value, value) if value.count("=") < 20 else value) + after
    if _is_harmless(bare) or _is_harmless(value):
        return match[0]
    return before + value.replace(bare, MASK, 1) + after
