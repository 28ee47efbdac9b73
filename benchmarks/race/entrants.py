"""Who races, and their admission: set up in time, warmed, and in agreement with edgerun on every case."""

import gc
import logging
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.race import onnx_peers, own_entrants, torch_peers
from benchmarks.race.terms import Arrays, CannotRun, Case, Entrant, Track
from edgerun.errors import first_line

TOLERANCES = {"fp32": 5e-3, "fp16": 5e-2}  # one token that rounding flips is a share of 3e-3 in the smallest model
_GPU_WARM_PASSES = 3  # torch.compile records its CUDA graphs on a route's second run
_log = logging.getLogger("race")


class Entry(NamedTuple):
    make: Callable[[Track], Entrant]
    is_peer: bool  # off the shelf, and so not edgerun's own engines
    on_cpu: bool  # raced there by default
    on_one_thread: Callable[[Track], Entrant] | None = None  # where threads can give wrong results


# Those that are slow to set up come last, where a time limit costs the least.
ENTRIES = {
    "host-dispatch": Entry(own_entrants.host_dispatch, False, False),
    "static-route": Entry(own_entrants.static_route, False, True),
    "eager": Entry(torch_peers.eager, True, True),
    "onnxruntime": Entry(onnx_peers.onnx_runtime, True, True, partial(onnx_peers.onnx_runtime, one_thread=True)),
    "dense-graph": Entry(partial(torch_peers.dense_graph, fused=False), True, False),
    "cond-graph": Entry(torch_peers.conditional_graph, True, False),
    "tensorrt": Entry(onnx_peers.tensorrt, True, False),
    "dense-compiled": Entry(partial(torch_peers.dense_graph, fused=True), True, False),
    "torch-compile": Entry(torch_peers.compiled, True, False),
}


class _OutOfTime(BaseException):
    """Not an Exception, which a compiler would catch and carry on from."""


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    def expire(*ignored: object) -> None:
        raise _OutOfTime

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, 0 if seconds is None else max(seconds, 1e-3))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def release_unused(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def gpu_used_bytes(device: torch.device) -> int:
    """As the driver counts them, so that every library's memory is seen alike. 0 on the CPU."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)
    return total_bytes - free_bytes


def warm_outputs(track: Track, entrant: Entrant) -> dict[Case, Arrays]:
    """Each case's outputs. The GPU then holds what steady frames need, without what set-up left behind."""
    cases = track.workload.cases
    for case in cases * _GPU_WARM_PASSES if track.on_gpu else ():
        entrant(case)()
    release_unused(track.device)
    return {case: {name: array.copy() for name, array in entrant(case)().items()} for case in cases}


def admit(
    track: Track, name: str, expected: Mapping[Case, Arrays], limit_s: float | None
) -> tuple[Entrant | None, dict[str, Any]]:
    """The entrant, unless it cannot run or disagrees, and what to record of it."""
    entry = ENTRIES[name]
    entrant, record = _admit(track, name, entry, expected, limit_s)
    if record["status"] == "disagrees" and entry.on_one_thread and not track.on_gpu:
        reason = f"on one thread, since at its fastest it {record['reason']}"
        entrant, record = _admit(track, name, entry._replace(make=entry.on_one_thread), expected, limit_s)
        record.setdefault("reason", reason)
    return entrant, record


def _admit(
    track: Track, name: str, entry: Entry, expected: Mapping[Case, Arrays], limit_s: float | None
) -> tuple[Entrant | None, dict[str, Any]]:
    record: dict[str, Any] = {"peer": entry.is_peer}
    release_unused(track.device)
    began_s, used_bytes = time.monotonic(), gpu_used_bytes(track.device)
    try:
        with _time_limit(limit_s):
            entrant = entry.make(track)
            found = warm_outputs(track, entrant)
    except _OutOfTime:
        return None, record | {"status": "out of time", "reason": f"not set up in {time.monotonic() - began_s:.0f} s"}
    except CannotRun as error:
        return None, record | {"status": "cannot run", "reason": _without_paths(first_line(error))}
    except Exception as error:  # another library's, of any class; the other entrants still race
        _log.exception("%s failed", name)
        reason = _without_paths(f"{type(error).__name__}: {first_line(error)}")
        return None, record | {"status": "failed", "reason": reason}
    difference = float(np.max([track.workload.difference(found[case], outputs) for case, outputs in expected.items()]))
    tolerance = TOLERANCES[track.runtime.precision]
    if not difference <= tolerance:
        return None, record | {"status": "disagrees", "reason": f"differs by {difference:.2g}, over {tolerance:g}"}
    return entrant, record | {
        "status": "raced",
        "difference": difference,
        "setup_s": time.monotonic() - began_s,
        "gpu_bytes": gpu_used_bytes(track.device) - used_bytes if track.on_gpu else None,
    }


def _without_paths(message: str) -> str:
    return re.sub(r"(/[\w.+-]+)+/", "", message)[:300]
