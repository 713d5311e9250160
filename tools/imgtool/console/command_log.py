"""Shows the docker and uv commands that imgtool runs, for --verbose."""

import contextlib
import logging
import os
from collections.abc import Iterator

from imgprobe.masking import mask
from imgtool.console import note


class _MaskingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"+ {mask(record.getMessage(), os.environ)}")


@contextlib.contextmanager
def shown() -> Iterator[None]:
    logger, handler = logging.getLogger("imgtool.commands"), _MaskingHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
