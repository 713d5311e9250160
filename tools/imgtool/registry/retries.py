"""Decides which registry errors are worth another try, and waits between tries."""

import re
import time
from collections.abc import Callable

PAUSES_IN_SECONDS = (1, 3, 9)
_TEMPORARY = re.compile(
    r"\b(429|500|502|503|504)\b[ :]|toomanyrequests|timeout"
    r"|connection re(set|fused)|broken pipe|\bEOF\b|closed network",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"\b40[13]\b[ :]|unauthorized|denied|no basic auth|authorization failed", re.IGNORECASE)


def is_refusal(error: str) -> bool:
    return bool(_REFUSED.search(error))


def is_expiry(error: str) -> bool:
    return bool(re.search(r"token.{0,40}expired|expired.{0,20}token|invalid_token", error, re.IGNORECASE))


def is_temporary(error: str) -> bool:
    """Each new try asks for a new token."""
    return is_expiry(error) or (bool(_TEMPORARY.search(error)) and not is_refusal(error))


class Retries:
    """The tries that are left for one operation."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._pauses = list(PAUSES_IN_SECONDS)

    def wait_for_another(self, error: str, announcement: str) -> bool:
        """Wait and return True if the error is temporary and a try is left."""
        return is_temporary(error) and self.wait(announcement)

    def wait(self, announcement: str) -> bool:
        """Wait and return True if a try is left."""
        if not self._pauses:
            return False
        pause = self._pauses.pop(0)
        self._note(f"{announcement} (a temporary error; trying again in {pause} s)")
        time.sleep(pause)
        return True
