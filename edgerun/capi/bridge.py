"""Where the shim's calls arrive: exceptions become statuses, and log records go to the caller's callback."""

import ctypes
import gc
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgerun import errors
from edgerun.capi import abi
from edgerun.capi.library import source_digest
from edgerun.capi.session import Session

# How long a thread waits before it asks for the GIL. Python's own 5 ms would be a frame's tail latency.
_SWITCH_INTERVAL_S = 50e-6
_STATUSES = {
    errors.InputError: abi.Status.INPUT,
    errors.BundleError: abi.Status.BUNDLE,
    errors.EngineError: abi.Status.ENGINE,
    errors.CheckError: abi.Status.CHECK,
    errors.WaitTimeoutError: abi.Status.TIMEOUT,
    errors.ContextLostError: abi.Status.CONTEXT_LOST,
}
_METHODS: dict[int, Callable[[Session], None]] = {
    abi.Operation.LAUNCH: Session.launch,
    abi.Operation.WAIT: Session.wait,
    abi.Operation.RUN: Session.run,
    abi.Operation.ROUTE: Session.route,
    abi.Operation.RESET: Session.reset,
}

_log = logging.getLogger("edgerun")
_entry_points: list[Any] = []  # each shim calls its own until the process ends


class _CallbackHandler(logging.Handler):
    def __init__(self, address: int) -> None:
        super().__init__(logging.INFO)
        self._emit = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)(address)

    def emit(self, record: logging.LogRecord) -> None:
        self._emit(min(record.levelno, logging.ERROR), _encoded(self.format(record)))


class _Bridge:
    def __init__(self, owns_interpreter: bool) -> None:
        self._owns_interpreter = owns_interpreter
        self._sessions: dict[int, Session] = {}  # by the address of the shim's struct

    def perform(self, operation: int, address: int) -> None:
        try:
            if method := _METHODS.get(operation):
                method(session := self._sessions[address])
                session.shared.status = 0
                return
            if operation == abi.Operation.OPEN:
                self._sessions[address] = Session(abi.Shared.from_address(address))
            else:
                self._sessions.pop(address).close()
            if self._owns_interpreter:
                gc.collect()  # now, and not in the middle of some later frame
            abi.Shared.from_address(address).status = 0
        except BaseException as error:  # nothing may unwind into C
            _report(abi.Shared.from_address(address), error)


def attach(digest: str, log_address: int, owns_interpreter: bool) -> int | None:
    """Called once by the shim. Returns the address of the function that performs its operations."""
    if digest != source_digest():
        raise ImportError("libedgerun.so was built for another version of it")
    if owns_interpreter:
        _dedicate_interpreter()
    logging.getLogger(None if owns_interpreter else "edgerun").addHandler(_CallbackHandler(log_address))
    _entry_points.append(ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)(_Bridge(owns_interpreter).perform))
    return ctypes.cast(_entry_points[-1], ctypes.c_void_p).value


def _dedicate_interpreter() -> None:
    """Settings for an interpreter that serves edgerun alone. One that was joined keeps its owner's."""
    sys.stdout = sys.stderr = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115 (open for good)
    logging.captureWarnings(True)
    _log.setLevel(logging.INFO)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.freeze()  # a collection then passes over the imported modules, which are most of the heap


def _report(shared: abi.Shared, error: BaseException) -> None:
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), abi.Status.INTERNAL)
    message = str(error)
    if status == abi.Status.INTERNAL:
        message = f"{type(error).__name__}: {error}"
        _log.error("an unexpected error", exc_info=error)
    text = _encoded(message)[: abi.ERROR_BYTES - 1].decode(errors="ignore").encode() + b"\0"  # whole characters
    ctypes.memmove(shared.error, text, len(text))
    shared.status = status


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
