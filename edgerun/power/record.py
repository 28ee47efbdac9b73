"""The per-frame record, as JSON Lines. A thread does the writing, so a slow disk costs lines and never a frame."""

import logging
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from operator import methodcaller
from pathlib import Path
from typing import BinaryIO

import msgspec

from edgerun.errors import InputError
from edgerun.power.sample import Sample, fresh
from edgerun.power.terms import Decision, Observation

_log = logging.getLogger(__name__)
_FLUSH_S = 0.25
_CLOSE_TIMEOUT_S = 5.0


class Recorder:
    """Replaces `path` at the first frame. Call `write` from one thread at a time, and `close` to save the rest."""

    def __init__(self, path: Path, max_pending: int = 10_000) -> None:
        try:
            file = path.open("ab")
        except OSError as error:
            raise InputError(f"cannot write the record {path}: {error.strerror}") from error
        self.dropped = 0  # lines lost while `max_pending` were waiting for the disk
        self._path = path
        self._max_pending = max_pending
        self._frames = 0
        self._pending: deque[bytes] = deque()
        self._encode = msgspec.json.Encoder(enc_hook=methodcaller("item")).encode  # the hook unwraps NumPy scalars
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(file,), name="edgerun-record", daemon=True)
        self._thread.start()

    def write(
        self,
        decision: Decision,
        frame: Observation,
        sample: Sample | None,
        *,
        budget: float | None,
        route: Mapping[str, int],
        cut: Sequence[str],
    ) -> None:
        """`budget` is the value that the model was given, where the governor knows only its index."""
        self._frames += 1
        if len(self._pending) >= self._max_pending:
            self.dropped += 1
            return
        sample = fresh(sample, frame.time_ns)
        # Encoded here: a batch encoded on the writer's thread would hold the GIL against some later frame.
        line = {
            "frame": self._frames - 1,
            "time_ns": frame.time_ns,
            "budget": budget,
            "reason": decision.reason,
            "slowdown": decision.slowdown,
            "route": route,
            "cut": cut,
            "waited_ms": frame.waited_ms,
            "latency_ms": frame.latency_ms,
            "power_w": sample.power_w,
            "temp_c": sample.temp_c,
            "mode": sample.mode,
        }
        self._pending.append(self._encode(line) + b"\n")

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._thread.is_alive() or self.dropped:
            _log.warning("the record %s is incomplete: the disk did not keep up", self._path)

    def _run(self, file: BinaryIO) -> None:
        try:
            with file:
                closing, holds_old_lines = False, file.seekable() and file.tell() > 0
                while not closing:
                    closing = self._closing.wait(_FLUSH_S)
                    lines = [self._pending.popleft() for _ in range(len(self._pending))]
                    if lines and holds_old_lines:
                        file.truncate(0)
                        holds_old_lines = False
                    file.write(b"".join(lines))
                    file.flush()
        except OSError as error:
            _log.warning("the record %s stops here: %s", self._path, error.strerror)
