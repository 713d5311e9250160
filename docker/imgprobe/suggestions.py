"""Suggests the right spelling of a mistyped name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Returns the choice most like the word. `cutoff` is the least similarity that counts, from 0 to 1."""
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns "Did you mean X? ", ready to go in front of a remedy, or "" if no choice is close."""
    match = closest(word, choices, cutoff)
    return f"Did you mean {match}? " if match else ""
