"""Keeps secrets out of logs and reports. A probe sees the user's environment, and so can print it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

# This environment variable lists further environment variables to mask, separated by commas.
EXTRA = "IMGPROBE_MASK"
_SECRET_NAME = re.compile(r"TOKEN(?!IZER|S)|SECRET|PASSW|CREDENTIAL|JWT|(^|_)(API)?KEY($|_)", re.IGNORECASE)
# Shorter values are switches, such as 1 or false, and masking those would garble everything.
_SHORTEST = 6


def mask(text: str, env: Mapping[str, str]) -> str:
    """Masks the values of the environment variables that contain secrets, judging by their names."""
    named = env.get(EXTRA, "").split(",")
    values = [value for name, value in env.items() if name in named or _SECRET_NAME.search(name)]
    return mask_secrets(text, secret_lines(values, _SHORTEST))


def mask_secrets(text: str, secrets: Iterable[str]) -> str:
    """Replaces each secret, and the login in any URL, with asterisks."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "****")
    # A login ends at the last @, since the user may be an e-mail address.
    return re.sub(r'(?<=://)(?!git@[^/@\s"]*(?:[/\s"]|$))[^/\s"]+@', "****@", text)


def secret_lines(secrets: Iterable[str], shortest: int) -> set[str]:
    """Logs are masked line by line, so each line of a secret counts as one if it has at least `shortest` characters."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    return {line for line in lines if len(line) >= shortest}
