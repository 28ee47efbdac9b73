"""What a command sets up for its process, and puts back: its log, and its answer to Ctrl-C and `kill`."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from edgerun.cli.common import printable

_EXIT_SIGNALLED = 128  # plus the signal's number, as shells report it


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), lines=True)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("edgerun"), logging.StreamHandler()
    level, propagate = logger.level, logger.propagate
    handler.setFormatter(_PrintableFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """SIGINT and SIGTERM unwind the command, so that it cleans up, and it exits with no traceback."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    # A shell has a background job ignore Ctrl-C.
    earlier = {
        number: signal.signal(number, interrupt) for number in numbers if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    except BaseException:
        # Whatever arrives: libraries turn an interrupt into an ImportError, or an error of their own.
        if not received:
            raise
        print("interrupted", file=sys.stderr)
        sys.exit(_EXIT_SIGNALLED + received[0])
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
