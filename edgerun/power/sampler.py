"""Reads a sensor on a thread of its own, so that no frame waits for it."""

import logging
import threading
import time
from dataclasses import replace

from edgerun.power.sample import Sample, Sensor

_log = logging.getLogger(__name__)
_PATIENCE_S = 0.5


class Sampler:
    """`latest` is a plain attribute. When the sensor hangs or fails it stays as it was, and so goes stale.

    The sampler owns the sensor and closes it.
    """

    def __init__(self, sensor: Sensor, interval_s: float = 0.1) -> None:
        self.latest: Sample | None = None
        self._tried = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(sensor, interval_s), name="edgerun-sensor", daemon=True)
        self._thread.start()
        # The first frame should already know the power mode.
        self._tried.wait(_PATIENCE_S)

    def close(self) -> None:
        """Returns even if the sensor hangs."""
        self._closing.set()
        self._thread.join(_PATIENCE_S)

    def _run(self, sensor: Sensor, interval_s: float) -> None:
        failing = False
        while not self._closing.is_set():
            # Stamped before the read: what a slow read returns is already old.
            asked_ns = time.monotonic_ns()
            try:
                self.latest = replace(sensor.read(), time_ns=asked_ns)
                failing = False
            except Exception as error:  # whatever a vendor's library raises, the next read may succeed
                if not failing:
                    _log.warning("the %s sensor failed, so its readings will go stale: %s", sensor.name, error)
                failing = True
            self._tried.set()
            self._closing.wait(interval_s)
        sensor.close()
