"""Parses the address of an index or a repository, which may contain a password that no message may repeat."""

from urllib.parse import SplitResult, urlsplit


def split(address: str) -> SplitResult:
    """Raises ValueError if it is malformed. A path, such as that of a folder of wheels, is an address too."""
    try:
        parts = urlsplit(address)
        if parts.scheme in ("http", "https") and (not parts.hostname or parts.port == 0):
            raise ValueError
    except ValueError:
        raise ValueError(
            "it is not an address such as https://HOST:PORT/simple, with any / ? # [ ] in its login percent-encoded"
        ) from None
    return parts
