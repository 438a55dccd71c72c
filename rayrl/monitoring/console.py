"""rayrl's messages on the terminal."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rayrl import redaction
from rayrl.notices import logger

# All control characters but tab and newline, the overrides of text direction, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            # Looked up each time: a live progress bar replaces sys.stderr with a file that prints above it.
            sys.stderr.write(prefix + printable(redaction.mask(self.format(record))) + "\n")
            sys.stderr.flush()
        except OSError:  # a closed terminal or a full disk must not keep the run from saving
            self.handleError(record)


@contextmanager
def console_logging() -> Iterator[None]:
    """Prints rayrl's messages to stderr as plain lines, within the block. Blocks may nest."""
    if any(isinstance(handler, _Handler) for handler in logger.handlers):
        yield
        return
    redaction.learn()
    handler, level, propagate = _Handler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False  # some libraries give the root logger a handler, which would print each line again
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
