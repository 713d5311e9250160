"""Keeps secrets out of logs and reports. A probe sees the user's environment, and so can print it."""

from __future__ import annotations

import re
from collections.abc import Mapping

# Names further variables to mask, with commas between them.
EXTRA = "IMGPROBE_MASK"
_SECRET_NAME = re.compile(r"TOKEN(?!IZER|S)|SECRET|PASSW|CREDENTIAL|JWT|(^|_)(API)?KEY($|_)", re.IGNORECASE)
# Shorter values are switches, such as 1 or false, and masking those would garble everything.
_SHORTEST = 6


def mask(text: str, env: Mapping[str, str]) -> str:
    named = env.get(EXTRA, "").split(",")
    values = (value for name, value in env.items() if name in named or _SECRET_NAME.search(name))
    parts = {line.strip() for value in values for line in value.splitlines() if len(line.strip()) >= _SHORTEST}
    for part in sorted(parts, key=len, reverse=True):
        text = text.replace(part, "****")
    return re.sub(r"(?<=://)(?!git@)[^/@\s]+@", "****@", text)
