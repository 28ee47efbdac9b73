"""One race, from a workload to its figures."""

import logging
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import edgerun
from benchmarks.race.entrants import ENTRIES, admit, gpu_used_bytes, warm_outputs
from benchmarks.race.own_entrants import edgerun_entrant
from benchmarks.race.solo import peak_gflops_per_s, solo_figures
from benchmarks.race.terms import Track, Workload
from benchmarks.race.timing import interleave, paired_ratio
from edgerun.bench.machine import describe_machine

_SOLO_SHARES = {"cpu": 0.1, "cuda": 2.0}  # of the interleaved time; a GPU's p99.9 takes thousands of frames
_log = logging.getLogger("race")


def race(
    workload: Workload,
    device: str,
    names: Sequence[str] | None,
    seconds: float,
    *,
    bundle: Path | None = None,
    precision: str = "auto",
    end_s: float | None = None,
) -> dict[str, Any]:
    """`names` are keys of ENTRIES. Set-up stops in time for the race to be over by `end_s`, on the monotonic clock."""
    place = torch.device(device if torch.cuda.is_available() else "cpu")
    names = [name for name, entry in ENTRIES.items() if device == "cuda" or entry.on_cpu] if names is None else names
    solo_s = seconds * _SOLO_SHARES[place.type]
    with tempfile.TemporaryDirectory(prefix="edgerun-race-") as folder:
        bundle = bundle or Path(folder) / "model.edgerun"
        if not bundle.exists():
            _log.info("exporting %s", workload.name)
            edgerun.export(path=bundle, **workload.export_arguments)
        began_s, used_bytes = time.monotonic(), gpu_used_bytes(place)
        with edgerun.load(bundle, device=device, precision=precision) as runtime:
            track = Track(workload, runtime, place, Path(folder))
            entrants = {"edgerun": edgerun_entrant(track)}
            expected = warm_outputs(track, entrants["edgerun"])
            own = {"peer": False, "status": "raced", "setup_s": time.monotonic() - began_s}
            records = {"edgerun": own | {"gpu_bytes": gpu_used_bytes(place) - used_bytes if track.on_gpu else None}}
            for name in names:
                limit_s = None if end_s is None else end_s - time.monotonic() - seconds - solo_s
                entrant, records[name] = admit(track, name, expected, limit_s)
                _log.info("%s: %s", name, records[name])
                entrants |= {name: entrant} if entrant else {}

            times_ms = interleave(entrants, workload.budgets, len(workload.frames), seconds)
            peak, rows = peak_gflops_per_s(track), []
            for budget in workload.budgets:
                solo, own_ms = solo_figures(track, budget, solo_s / len(workload.budgets)), times_ms["edgerun"][budget]
                rows.append(
                    {
                        "budget": budget,
                        "frames": len(own_ms),
                        "median_ms": {name: statistics.median(times_ms[name][budget]) for name in entrants},
                        "over_edgerun": {name: paired_ratio(times_ms[name][budget], own_ms) for name in entrants},
                        "floor_ms": 1000 * solo["gflops"] / peak,
                        **solo,
                    }
                )
            return {
                "workload": workload.name,
                "note": workload.note,
                **{name: getattr(runtime, name) for name in ("engine", "precision", "dispatch", "device")},
                "machine": describe_machine(),
                "peak_gflops_per_s": peak,
                "entrants": records,
                "budgets": rows,
            }
