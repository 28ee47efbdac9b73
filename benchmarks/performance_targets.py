"""The project's speed targets, each read from the results."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.result_files import WORKLOADS, Result

NOT_MEASURED = "not measured"
Reader = Callable[[Result], list[float]]


class Target(NamedTuple):
    what: str
    workload: str
    on_gpu: bool
    read: Reader  # a figure for each budget; none where the result lacks what it takes
    bound: float
    is_floor: bool = False
    unit: str = "x"


def _over_edgerun(name: str) -> Reader:
    return lambda result: [row["over_edgerun"][name] for row in result["budgets"] if name in row["over_edgerun"]]


def _edgerun_over(name: str) -> Reader:
    return lambda result: [1 / ratio for ratio in _over_edgerun(name)(result)]


def _field(name: str) -> Reader:
    return lambda result: [row[name] for row in result["budgets"] if name in row]


def _fastest_peer(result: Result) -> list[float]:
    """A peer that failed or ran out of time might have been the fastest, so then there is no figure."""
    peers = {name: entry["status"] for name, entry in result["entrants"].items() if entry["peer"]}
    raced = [_over_edgerun(name)(result) for name, status in peers.items() if status == "raced"]
    complete = set(peers.values()) <= {"raced", "cannot run"} and "--entrants" not in result["command"]
    return [min(ratios) for ratios in zip(*raced, strict=True)] if complete else []


def _tail(result: Result) -> list[float]:
    enough = not any("p99_9" in row["too_few_frames_for"] for row in result["budgets"])
    return _field("p99_9_over_median")(result) if enough else []


def _memory(result: Result) -> list[float]:
    eager_bytes = result["entrants"].get("eager", {}).get("gpu_bytes")
    return [result["entrants"]["edgerun"]["gpu_bytes"] / eager_bytes] if eager_bytes else []


def _share_of_time(fewer: float, more: float) -> Reader:
    def read(result: Result) -> list[float]:
        times_ms = {row["budget"]: row["median_ms"]["edgerun"] for row in result["budgets"]}
        return [times_ms[fewer] / times_ms[more]]

    return read


def _export(name: str, unit: float) -> Reader:
    return lambda result: [result["verbs"]["export"][name] / unit]


RACE_TARGETS = [
    Target("Eager PyTorch's time over edgerun's", "swan", True, _over_edgerun("eager"), 4, True),
    Target("The fastest peer's time over edgerun's", "swan", True, _fastest_peer, 2, True),
    Target("Host dispatch's time over edgerun's", "swan", True, _over_edgerun("host-dispatch"), 1.15, True),
    Target("edgerun's time over its static route's", "swan", True, _edgerun_over("static-route"), 1.05),
    Target("p99.9 over the median", "swan", True, _tail, 1.15),
    Target("Host time to launch a frame", "swan", True, _field("launch_us"), 50, unit=" µs"),
    Target("GPU memory over eager PyTorch's", "swan", True, _memory, 0.7),
    Target("The fastest peer's time over edgerun's", "smollm", True, _fastest_peer, 2, True),
    Target("Eager PyTorch's time over edgerun's", "swan-tiny", False, _over_edgerun("eager"), 1.5, True),
    *(
        Target("edgerun's time over stock ONNX Runtime's", name, False, _edgerun_over("onnxruntime"), 1.05)
        for name in WORKLOADS
    ),
    Target("3 layers' time over 12 layers'", "vit", False, _share_of_time(3, 12), 0.35),
    Target("15 layers' time over 30 layers'", "smollm", False, _share_of_time(15, 30), 0.65),
    *(
        Target("edgerun's own time a plan step", name, False, _field("own_us_per_step"), 10, unit=" µs")
        for name in WORKLOADS
    ),
]
VERB_TARGETS = [
    Target("Export time", "swan", False, _export("seconds", 1), 180, unit=" s"),
    Target("Export memory", "swan", False, _export("peak_bytes", 1e9), 8, unit=" GB"),
]


def target_rows(targets: Sequence[Target], results: Sequence[Result]) -> Iterator[list[str]]:
    """A row for each target and each device that has a result, with the worst budget's figure."""
    for target in targets:
        wanted = f"at {'least' if target.is_floor else 'most'} {target.bound:g}{target.unit}"
        measured = [
            (result["device"], figures)
            for result in results
            if result.get("workload", result.get("model")) == target.workload
            and (result["device"] != "CPU") == target.on_gpu
            and (figures := target.read(result))
        ]
        for device, figures in measured or [("GPU" if target.on_gpu else "CPU", [])]:
            outcome = [NOT_MEASURED, ""]
            if figures:
                worst = min(figures) if target.is_floor else max(figures)
                met = worst >= target.bound if target.is_floor else worst <= target.bound
                outcome = [f"{worst:.3g}{target.unit}", "met" if met else "**missed**"]
            yield [target.what, f"`{target.workload}`", device, wanted, *outcome]
