"""Report the progress of long work to the logger "dimly", at level INFO."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("dimly")


@contextmanager
def log_to(handler: logging.Handler) -> Iterator[None]:
    """Send progress messages to a logging handler within a `with` block."""
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def log_to_stderr(verbose: bool) -> Iterator[None]:
    """Print progress messages to standard error within a `with` block, if `verbose` is true."""
    if not verbose:
        yield
        return
    with log_to(logging.StreamHandler(sys.stderr)):
        yield
