"""The table of a detector's demo: a row for each leg of its drive."""

import statistics
from collections.abc import Sequence
from typing import Any


def leg_columns(layers_heading: str) -> dict[str, tuple[str, str]]:
    return {
        "Leg": ("leg", ""),
        "Budget": ("budget", ""),
        layers_heading: ("layers", ""),
        "MFLOPs": ("mflops", ""),
        "Median ms": ("latency_ms", ""),
    }


def leg_rows(legs: Sequence[Any], moments: Sequence[Any]) -> list[dict[str, Any]]:
    """Of one family's `Leg`s and `Moment`s."""
    rows = []
    for leg in legs:
        own = [moment for moment in moments if moment.leg == leg]
        rows.append(
            {
                "leg": leg.title,
                "budget": leg.budget,
                "layers": round(statistics.fmean(moment.ran.sum() for moment in own), 1),
                "mflops": round(1e3 * statistics.fmean(moment.gflops for moment in own)),
                "latency_ms": round(statistics.median(moment.latency_ms for moment in own), 2),
            }
        )
    return rows
