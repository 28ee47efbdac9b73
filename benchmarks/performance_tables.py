"""Results as Markdown tables."""

import math
from collections.abc import Iterable, Sequence

from benchmarks.result_files import Result

_SOLO_COLUMNS = {
    "Own µs a step": "own_us_per_step",
    "Of which copies": "copies_us_per_step",
    "Launch µs": "launch_us",
    "p99.9 / median": "p99_9_over_median",
}


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def hardware(result: Result) -> str:
    machine = result["machine"]
    return f"{machine['cpu']}, {machine['cores']} cores" if result["device"] == "CPU" else str(result["device"])


def _provenance(result: Result) -> str:
    machine = result["machine"]
    versions = machine["versions"]
    shown = ", ".join(f"{name} {versions[name]}" for name in ("onnxruntime", "torch", "tensorrt") if name in versions)
    return f"`{result['command']}` on {machine['date']}, with {shown}."


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:#.3g}".rstrip(".")


def race_section(result: Result) -> str:
    entrants, rows = result["entrants"], result["budgets"]
    others = [name for name in rows[0]["median_ms"] if name != "edgerun"]
    solo = {heading: key for heading, key in _SOLO_COLUMNS.items() if key in rows[0]}
    times = table(
        ["Budget", "Frames", "edgerun ms", *(f"`{name}`" for name in others), "Floor ms", *solo],
        [
            [
                row["budget"],
                row["frames"],
                _figure(row["median_ms"]["edgerun"]),
                *(f"{row['over_edgerun'][name]:.2f}x" for name in others),
                _figure(row["floor_ms"]),
                *(_figure(row[key]) for key in solo.values()),
            ]
            for row in rows
        ],
    )
    notes = [f"`{name}` {entry['status']}: {entry['reason']}." for name, entry in entrants.items() if "reason" in entry]
    if "own_us_per_step" in rows[0]:
        share = max(row["own_us_per_step"] * row["steps"] / 1000 / row["median_ms"]["edgerun"] for row in rows)
        notes.append(f"edgerun's own time is at most {math.ceil(1000 * share) / 10}% of a frame.")
    if any("p99_9" in row.get("too_few_frames_for", ()) for row in rows):
        notes.append("There were too few frames to trust p99.9.")
    if entrants["edgerun"]["gpu_bytes"]:
        compared = [name for name in ("edgerun", *others) if name == "edgerun" or entrants[name]["peer"]]
        used = [f"{name} {entrants[name]['gpu_bytes'] / 2**20:.0f}" for name in compared]
        notes.append(f"GPU memory in MiB: {', '.join(used)}.")
    setup = f"Engine `{result['engine']}`, {result['precision']}, {result['dispatch']} dispatch."
    parts = [f"### `{result['workload']}` on {hardware(result)}", f"{result['note']}. {setup}\n{_provenance(result)}"]
    return "\n\n".join([*parts, times, *(["\n".join(f"- {note}" for note in notes)] if notes else [])])


def verbs_section(result: Result) -> str:
    rows = [
        [f"`{name}`", _figure(row["seconds"]), f"{row['peak_bytes'] / 2**20:.0f}"]
        for name, row in result["verbs"].items()
    ]
    parts = [f"### `{result['model']}` on {hardware(result)}", _provenance(result)]
    parts.append(table(["Command", "Seconds", "Peak MiB"], rows))
    if api := result.get("api"):
        columns = ["`edgerun.load` s", "First frame ms", "Later frames ms", "Resident MiB", "Weights MiB"]
        figures = [api["load_s"], api["first_frame_ms"], api["frame_ms"]]
        figures += [api["resident_bytes"] / 2**20, api["weight_bytes"] / 2**20]
        parts.append(table(columns, [[_figure(figure) for figure in figures]]))
    return "\n\n".join(parts)


def presence_section(result: Result) -> str:
    def outcome(figures: Result) -> list[str]:
        ratio, target = figures["ratio"], figures["target"]
        verdict = "" if target is None else f"at most {target:g}x: {'met' if ratio <= target else '**missed**'}"
        return [f"{ratio:.2f}x", verdict]

    rows = [
        [case, row["frames"], _figure(row["gflops"]), _figure(row["median_ms"]), *outcome(row)]
        for case, row in result["time"].items()
    ]
    ratio, verdict = outcome(result["weights"])
    return "\n\n".join(
        [
            f"### `{result['model']}` on {hardware(result)}",
            _provenance(result),
            table(["Present", "Frames", "GFLOPs", "Median ms", "Of five vehicles' time", "Target"], rows),
            f"A bundle for five vehicles has {ratio} the weights of a bundle for one ({verdict}).",
        ]
    )


def soak_section(result: Result) -> str:
    growth, medians_us = result["growth"], result["median_us"]
    columns = ["Frames", "Wrong", "Failed on purpose", "Median µs, first and last third", "Resident growth KiB"]
    row = [f"{result['frames']:,}", result["wrong_frames"], result["failed_on_purpose"]]
    row += [f"{medians_us['first_third']}, {medians_us['last_third']}", growth["resident_kib"]]
    command = f"`python -m benchmarks.soak{' --governed' * result['governed']}` on {result['cpu']}."
    counts = [growth["descriptors"], growth["threads"]]
    return f"{command}\n\n{table([*columns, 'New descriptors', 'New threads'], [row + counts])}"


def scale_section(result: Result) -> str:
    def grown(growth: Result, name: str) -> str:
        return f"{growth[name]['wall']:g}x" + (" (**missed**)" if growth[name]["wall"] > growth["work"] else "")

    times = ("trace", "compile", "load", "frame")
    rows = [
        [
            f"{figures['usual']['size']:,} to {figures['large']['size']:,} {axis}",
            f"{figures['growth']['work']:g}x",
            *(grown(figures["growth"], name) for name in times),
        ]
        for axis, figures in result.items()
        if isinstance(figures, dict)
    ]
    columns = ["From", "Multiply-adds", "PyTorch's tracing", "Compiling", "Loading", "A frame"]
    return f"`python -m benchmarks.scale` on {result['cpu']}.\n\n{table(columns, rows)}"
