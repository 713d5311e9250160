"""Knows what a secret looks like, by a file's name, a variable's name or a value, and masks secrets in text."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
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
    r"|(PUB|PUBLIC|PUBLISHABLE|WRITE|GPG|CACHE|SORT|INPUT|OUTPUT|JSON|TEXT|LABEL|PROMPT|ANSWER|DATA|METRIC|MODEL|CONFIG|S3|RNG)_KEY$"
    r"|(FORWARD|BACKWARD|FIRST|SECOND|SINGLE|MULTI|PRE|POST|GRAD)_PASS$|^(NO|USE|DISABLE)_(?!AUTH_TOKEN)"
    r"|^NOPASSWD$|^GIT_CONFIG_KEY"
)
# A switch, a small number, a path, a placeholder, or the name of a variable or a command that gives the value.
_HARMLESS_VALUE = re.compile(
    r"(?i:basic|bearer|true|false|yes|no|on|off|none|null|auto)?|[-\d.]{1,3}|(~|\.{0,2})/([a-z0-9_.-]+|Users)(/[\w.-]*)*"
    r"|\*+|\.\.\.|<.*>|\$[A-Z_][A-Z0-9_]*|\$[a-z_]+|\$\{\w+(:?[-?])?\}|\$\{\{.*|\{\{?[\w. ]*\}\}?|\$\(.*|`.*"
    r"|PASSWORD|TOKEN|VALUE|YOUR_\w+|(id|type|realm)=.*"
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
        rf"(?<![\w-])(?P<name>--[\w.-]+)[ \t]+(?![-<>])(?=\S{{4}}){_VALUE}",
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

# Settings files also write `name: value` and `name = value`, which in a log would be ordinary English or Python.
_SETTINGS = [
    re.compile(rf"""(?<![\w.-])(?P<name>[\w.-]+)(?:["']\]?)?[ \t]*(?:=|:(?=[ \t"']))[ \t]*{_VALUE}"""),
    re.compile(rf"^(?i:env) +(?P<name>\w+) +{_VALUE}", re.MULTILINE),
    re.compile(r'://(?:[^/\s":]*:)?(?!git@)(?P<value>[^/\s"]+)@'),
]
_PLACEHOLDER = re.compile(
    r"(?i:change.?(me|this|it)|example|your|placeholder|dummy|replace|xxxx|\$[{(]|\{\{)"
    r"|^(password|postgres|secret|admin)$|^https?://|^ENC\["
)

# Each of these variables names a file or a folder of credentials, which CI often puts inside the checkout.
CREDENTIAL_PATHS = (
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "DOCKER_CONFIG",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "HF_TOKEN_PATH",
    "KUBECONFIG",
    "REGISTRY_AUTH_FILE",
    "UV_CREDENTIALS_DIR",
)
# The files of these names are for credentials.
_SECRET_FILE = re.compile(
    r"(^|/)(\.?secrets/[^./]+(\.txt)?|\.kube/config|[._]netrc|\.git-credentials|\.pgpass|\.htpasswd|\.passwd-s3fs"
    r"|\.vault-token"
    r"|\.docker/config\.json|\.dockercfg|containers/auth\.json|kubeconfig|kaggle\.json|huggingface/stored_tokens"
    r"|id_(rsa|dsa|ecdsa|ed25519)[\w-]*|\.\w+_history|[^/]*\.(pem|key|ppk|p12|pfx|jks|keystore|keytab|token|secret)"
    r"|\.?((hf|api|auth|access|wandb|github|gh|ngc)[_-])?(token|api[_-]?key|password|secrets?|credentials)(\.txt)?"
    r"|\.?(wandb|ngc|deploy|ssh|private)[_-]key(\.txt)?)$"
)
# These hold settings, and often credentials among them. A project may share one that has none.
_SETTINGS_FILE = re.compile(
    r"(^|/)(\.env(\.[^/]*)?|[^/]*\.env|\.envrc|\.npmrc|\.pypirc|\.s3cfg|\.boto|\.databrickscfg|\.my\.cnf|rclone\.conf"
    r"|(\.ssh|\.aws|\.azure|\.gnupg|\.kube|\.oci|\.config/(gcloud|gh|rclone)|\.?(secrets?|credentials))/.+"
    r"|\.ngc/config|\.modal\.toml|\.comet\.config|\.dvc/config\.local|[^/]*\.tf(state(\.backup)?|vars)"
    r"|([^/]*[._-])?(secrets?|credentials)\.(ya?ml|json|toml|ini|cfg|conf)|secrets\.sh|client_secret[^/]*\.json)$"
)
# These are harmless unless they spell out a login.
_MAY_HAVE_LOGIN = re.compile(
    r"(^|/)(\.gitmodules|\.gitconfig|\.git/(.+/)?config|\.lfsconfig|\.yarnrc(\.yml)?|\.condarc|\.dvc/config|auth\.toml"
    r"|\.(ssh|aws)/config|(Docker|Container)file[^/]*|[^/]*\.[Dd]ockerfile)$"
)
_NO_SECRET_BY_NAME = re.compile(
    r"\.(py|pyi|md|rst|go|rs|[jt]s|pub|crt)$|[._-](example|sample|template|dist)(\.\w+)?$"
    r"|/(known_hosts|authorized_keys|\.git(ignore|keep))$"
)
_FOR_TESTS = re.compile(
    r"(?i)(^|[/_.-])((unit)?test(s|ing|data|certs?|keys?)?|fixtures?|(ex|s)amples?|demos?|dummy\w*|mocks?|fakes?"
    r"|docs?|e2e|localhost|snakeoil)($|[/_.-])"
)
_CODE_OR_PROSE = re.compile(r"\.(py|pyi|pyx|ipynb|c|cc|cpp|cu|cuh|h|hpp|rs|go|java|[jt]sx?|html|svg|mdx?|rst)$")
# A larger file is data, and reading all of that would slow every build.
_LARGEST_READ = 2**18
_SHORTEST_RANDOM = 16
_WORD_BYTES = bytes(ord("a" if re.match(rb"[A-Za-z0-9+-]", bytes([byte])) else " ") for byte in range(256))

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
    """Return whether a text has a well-known service's token, which nothing else looks like."""
    return _TOKEN.search(text) is not None


def is_secret_path(path: str) -> bool:
    """Return whether a file of this name, or a file in a folder of this name, is meant for credentials."""
    return any(each.search(path) or each.search(f"{path}/config.json") for each in (_SECRET_FILE, _SETTINGS_FILE))


def is_secret_file(top: Path, path: str, is_tracked: bool) -> bool:
    """Return whether a file is a credential or has one in it. What git tracks is shared on purpose, so needs proof."""
    if is_tracked and (_FOR_TESTS.search(path) or _CODE_OR_PROSE.search(path)):
        return False
    by_name = not _NO_SECRET_BY_NAME.search(path)
    if by_name and _SECRET_FILE.search(path):
        content = _beginning(top / path)
        is_public = re.search(rb"-----BEGIN [A-Z0-9 ]*(CERTIFICATE|PUBLIC KEY|PARAMETERS|CRL)", content)
        # Other programs use the suffix .key too, as for slides and for lists of samples.
        if is_public or (path.endswith(".key") and len(content) > 4096):
            return b"PRIVATE KEY" in content
        return bool(content.strip()) or not is_tracked
    is_settings = by_name and _SETTINGS_FILE.search(path)
    if _MAY_HAVE_LOGIN.search(path) or (is_settings and is_tracked):
        return _has_value(_beginning(top / path).decode(errors="replace"), _is_no_placeholder)
    if is_settings:
        return True
    content = _beginning(top / path, only_if_whole=True)
    if b"PRIVATE KEY" in content and _PRIVATE_KEY.search(content.decode(errors="replace")):
        return True
    lines = (line.decode(errors="replace") for line in _lines_with_long_words(content))
    return _has_value("\n".join(line for line in lines if _TOKEN.search(line) or _has_random_word(line)), _is_random)


def mask(text: str, env: Mapping[str, str] = os.environ) -> str:
    """Mask what `mask_secrets` does, and the values of the variables in `env` whose names say that they are secrets."""
    return masker(env)(text)


def masker(env: Mapping[str, str]) -> Callable[[str], str]:
    """Return `mask` for one environment, for many texts."""
    named = env.get(EXTRA, "").split(",")
    values = [v for name, v in env.items() if name in named or (is_secret_name(name) and not _is_harmless(v))]
    return functools.cache(functools.partial(mask_secrets, secrets=secret_lines(values, _SHORTEST)))


def mask_secrets(text: str, secrets: Iterable[str]) -> str:
    """Replace with asterisks these secrets, the registered ones, and whatever looks like one."""
    for secret in sorted({*filter(None, secrets), *_registered}, key=len, reverse=True):
        text = text.replace(secret, MASK)
    for pattern in (_PRIVATE_KEY, _TOKEN, _URL_LOGIN):
        text = pattern.sub(MASK, text)
    # Most of a report's texts are single names and paths.
    if not re.search(r"[\s=(:]", text):
        return text
    for pattern in (*_PLACED_VALUES, *_NAMED_VALUES):
        text = pattern.sub(_without_value, text)
    return text


def secret_lines(secrets: Iterable[str], shortest: int) -> set[str]:
    """Logs are masked line by line, so each line of a secret counts as one if it has at least `shortest` characters."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    return {line for line in lines if len(line) >= shortest}


def _is_harmless(value: str) -> bool:
    return _HARMLESS_VALUE.fullmatch(value.strip()) is not None


def _is_no_placeholder(value: str) -> bool:
    return not _PLACEHOLDER.search(value)


def _is_random(value: str) -> bool:
    return _has_random_word(value) and _is_no_placeholder(value)


def _has_random_word(text: str) -> bool:
    """No name or phrase goes back and forth between letters and digits."""
    words = re.findall(rf"[A-Za-z0-9+/]{{{_SHORTEST_RANDOM},}}", text)
    return any(len(re.findall(r"\d[A-Za-z]", word)) > 1 for word in words)


def _beginning(path: Path, only_if_whole: bool = False) -> bytes:
    """A file that cannot be read is reported when it is copied."""
    try:
        if not path.is_file() or (only_if_whole and (path.is_symlink() or path.stat().st_size > _LARGEST_READ)):
            return b""
        with path.open("rb") as file:
            content = file.read(_LARGEST_READ)
    except OSError:
        return b""
    # What is looked for is ASCII, which this leaves readable in UTF-16 too.
    return content.replace(b"\0", b"")


def _lines_with_long_words(content: bytes) -> Iterator[bytes]:
    """Only these can have a token, and finding them is many times quicker than the patterns."""
    words, end = content.translate(_WORD_BYTES), 0
    while (found := words.find(b"a" * _SHORTEST_RANDOM, end)) >= 0:
        end = content.find(b"\n", found) % (len(content) + 1)
        yield content[content.rfind(b"\n", 0, found) + 1 : end]


def _has_value(text: str, counts: Callable[[str], bool]) -> bool:
    # Google's keys and web tokens are often public ones.
    tokens = (token for token in _TOKEN.findall(text) if not token.startswith(("AIza", "eyJ")))
    if _PRIVATE_KEY.search(text) or any(map(_is_no_placeholder, tokens)):
        return True
    without = functools.partial(_without_value, counts=counts)
    return any(each.sub(without, text) != text for each in (*_SETTINGS, *_PLACED_VALUES, *_NAMED_VALUES))


def _without_value(match: re.Match[str], counts: Callable[[str], bool] = bool) -> str:
    before, value = match.string[match.start() : match.start("value")], match["value"]
    after = match.string[match.end("value") : match.end()]
    mark = value[0] if value[0] in "\"'" else ""
    bare = value.strip(mark) if mark else value.rstrip(",)`")
    if "name" in match.re.groupindex and not is_secret_name(match["name"]):
        # The value may have a secret in it, as in --env=TOKEN=x. Long runs of = are not worth following.
        if value.count("=") + value.count(":") < 20:
            value = match.re.sub(functools.partial(_without_value, counts=counts), value)
        return before + value + after
    if _is_harmless(bare) or _is_harmless(value) or not counts(bare):
        return match[0]
    return before + value.replace(bare, MASK, 1) + after
