"""Keeps every reading of a sensor for the length of a benchmark."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from edgerun.power import Sample, Sampler

_POLL_INTERVAL_S = 0.05  # half the sampler's own


@contextmanager
def collecting(sampler: Sampler | None) -> Iterator[list[Sample]]:
    """A list that grows by the clock and not by the frame, which would miss the idle time. Closes the sampler."""
    samples: list[Sample] = []
    if sampler is None:
        yield samples
        return
    ending = threading.Event()

    def collect() -> None:
        while not ending.is_set():
            if (latest := sampler.latest) and not (samples and samples[-1] is latest):
                samples.append(latest)
            ending.wait(_POLL_INTERVAL_S)

    thread = threading.Thread(target=collect, name="edgerun-bench-telemetry", daemon=True)
    with closing(sampler):
        thread.start()
        try:
            yield samples
        finally:
            ending.set()
            thread.join()
