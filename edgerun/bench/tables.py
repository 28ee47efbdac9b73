"""A summary as tables of text, for the terminal and the HTML report alike."""

from typing import Any, NamedTuple

from edgerun.bench.distribution import PERMILLES, frames_needed

_STATISTICS = ("min", "max", "mean", "median", *PERMILLES)
_UNKNOWN = "-"


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


def headline(summary: dict[str, Any]) -> str:
    machine = summary["machine"]
    device = summary["device"] if summary["driver_cuda"] else f"{machine['cpu']} ({machine['cores']} cores)"
    mode = f", mode {summary['mode']}" if summary["mode"] else ""
    pace = f"at {summary['rate_hz']:g} Hz" if summary["rate_hz"] else "back to back"
    return (
        f"{summary['library']}, {summary['precision']}, {summary['dispatch']} dispatch on {device}{mode}; "
        f"{summary['frames']} frames {pace}"
    )


def tables(summary: dict[str, Any]) -> list[Table]:
    return [
        _times(summary),
        _totals(summary),
        *([_sweep(summary)] if len(summary["budgets"]) > 1 else []),
        *([_stages(summary)] if summary["stages"] else []),
    ]


def _compute_name(summary: dict[str, Any]) -> str:
    return "GPU Compute Time" if summary["driver_cuda"] else "Compute Time"


def _heading(statistic: str, figures: dict[str, Any]) -> str:
    return statistic.replace("_", ".") + "*" * (statistic in figures["too_few_frames_for"])


def _shortfall(figures: dict[str, Any]) -> str:
    needs = [f"{name.replace('_', '.')} takes {frames_needed(name):,}" for name in figures["too_few_frames_for"]]
    return f"* Too few frames to trust: {'; '.join(needs)}." if needs else ""


def _times(summary: dict[str, Any]) -> Table:
    names = {
        "latency_ms": "End-to-End Latency",
        "device_latency_ms": "Latency",
        "enqueue_ms": "Enqueue Time",
        "h2d_ms": "H2D Latency",
        "compute_ms": _compute_name(summary),
        "d2h_ms": "D2H Latency",
    }
    rows = [[name, *(f"{summary[key][statistic]:.3f}" for statistic in _STATISTICS)] for key, name in names.items()]
    return Table(["ms", *(_heading(statistic, summary) for statistic in _STATISTICS)], rows, _shortfall(summary))


def _totals(summary: dict[str, Any]) -> Table:
    memory = {name: size and f"{size / 2**20:.1f} MiB" for name, size in summary["memory_bytes"].items()}
    misses = summary["deadline_ms"] and (
        f"{summary['deadline_misses']} over {summary['deadline_ms']:g} ms, longest run {summary['longest_miss_run']}"
    )
    rows = {
        "Throughput": f"{summary['throughput_qps']:.2f} qps",
        "Total Host Walltime": f"{summary['total_host_walltime_s']:.3f} s",
        f"Total {_compute_name(summary)}": f"{summary['total_compute_s']:.3f} s",
        "Deadline Misses": misses,
        "Frames Cut by the Guard": str(summary["frames_cut"]) if summary["governed"] else None,
        "Energy a Frame": _energy(summary) or "no power reading",
        "Power": _range(summary["power_w"], "W"),
        "Temperature": _range(summary["temp_c"], "C"),
        "GPU Clock": _range(summary["gpu_mhz"], "MHz"),
        "Throttled": "yes" if summary["throttled"] else None,
        "Peak Host Memory": memory["host_peak"],
        "GPU Memory in Use": memory["gpu_in_use"],
        "Load Time": f"{summary['load_s']:.3f} s",
        "First Frame": f"{summary['first_frame_ms']:.3f} ms",
    }
    return Table(["Figure", "Value"], [[name, value] for name, value in rows.items() if value])


def _energy(figures: dict[str, Any]) -> str | None:
    return None if figures["energy_per_frame_j"] is None else f"{figures['energy_per_frame_j']:.4g} J"


def _range(reading: dict[str, float] | None, unit: str) -> str | None:
    return f"{reading['mean']:.1f} {unit} ({reading['min']:.1f} to {reading['max']:.1f})" if reading else None


def _sweep(summary: dict[str, Any]) -> Table:
    shown, shortest = ("median", "p99", "p99_9", "max"), min(summary["budgets"], key=lambda row: row["frames"])
    rows = [
        [
            str(row["budget"]),
            str(row["frames"]),
            *(f"{row['latency_ms'][statistic]:.3f}" for statistic in shown),
            str(row["deadline_misses"]) if summary["deadline_ms"] else _UNKNOWN,
            _energy(row) or _UNKNOWN,
        ]
        for row in summary["budgets"]
    ]
    headings = [f"{_heading(statistic, shortest)} ms" for statistic in shown]
    return Table(["Budget", "Frames", *headings, "Misses", "Energy a frame"], rows, "End-to-end latency.")


def _stages(summary: dict[str, Any]) -> Table:
    total_ms = sum(stage["per_frame_ms"] for stage in summary["stages"]) or 1.0
    rows = [
        [
            stage["name"],
            f"{stage['time_ms']:.3f}",
            f"{stage['runs_per_frame']:.2f}",
            f"{stage['per_frame_ms']:.3f}",
            f"{100 * stage['per_frame_ms'] / total_ms:.1f}",
        ]
        for stage in summary["stages"]
    ]
    note = "Each stage is timed alone, after the frames."
    return Table(["Stage", "Median(ms)", "Runs a frame", "Avg.(ms)", "Time(%)"], rows, note)
