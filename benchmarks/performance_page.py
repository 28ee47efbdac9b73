"""Writes docs/performance.md from the results in benchmarks/results: python -m benchmarks.performance_page"""

from pathlib import Path

from benchmarks.performance_tables import (
    presence_section,
    race_section,
    scale_section,
    soak_section,
    table,
    verbs_section,
)
from benchmarks.performance_targets import NOT_MEASURED, RACE_TARGETS, VERB_TARGETS, target_rows
from benchmarks.result_files import RESULTS, WORKLOADS, read_results
from edgerun.files import write_atomically

PAGE = Path(__file__).parent.parent / "docs/performance.md"

_INTRODUCTION = """# Performance

`python -m benchmarks.performance_page` writes this page from the JSON in `benchmarks/results/`.
[Benchmarking](bench.md#the-race) tells what each entrant is and how it is timed.

## Targets

Each figure is that of the worst budget. Its hardware and command are in the sections below."""

_RACES = """## Races

An entrant's column is its time over edgerun's on the same frames, so above 1 edgerun is faster. The floor is the
route's arithmetic at the rate of a large matrix product on the same device. That rate is measured once, after the
race, so on a shared machine the floor can come out too high.

edgerun's own time a step grows with the model, while its share of the frame falls. The
[copies that remain](architecture.md#the-plan) grow with the activations: SiMO copies each vehicle's inputs into its
loop, and the sums over vehicles back."""

_VERBS = """## Verbs and the Python API

Each command is a new process, so its time includes Python's start. Frames are at the largest budget. Resident memory
is what loading and four frames add to the process. ONNX Runtime keeps no engines, so its cold and cached builds are the
same; TensorRT-RTX builds without a GPU."""

_PRESENCE = """## What is present

[SiMO](simo.md) on one scene, with vehicles or sensors left out. The cases take turns, and a ratio is the
median over pairs."""

_SOAK = """## Soak

A small model with two gates, a loop and state runs on the CPU, with changing routes. Every frame's outputs, state and
route are checked against NumPy, and one in a thousand is made to fail. Growth is the most over the run after its first
tenth."""

_SCALE = """## Scale

How each time grows with ten times the gates, the stages or the tokens, on the CPU. The layers are tiny, so that they do
not hide edgerun's own time. The target is a growth no larger than the work's."""


def page(folder: Path = RESULTS) -> str:
    races, verbs = read_results(folder, "race"), read_results(folder, "verbs")
    targets = [*target_rows(RACE_TARGETS, races), *target_rows(VERB_TARGETS, verbs)]
    raced = {(result["workload"], result["device"] != "CPU") for result in races}
    missing = [
        [f"`{name}`", device, NOT_MEASURED, f"`python -m benchmarks.race {name}{flag}`"]
        for device, flag in (("GPU", " --device cuda"), ("CPU", ""))
        for name in WORKLOADS
        if (name, device == "GPU") not in raced
    ]
    parts = [_INTRODUCTION, table(["Figure", "Workload", "Device", "Target", "Measured", ""], targets), _RACES]
    parts += [table(["Workload", "Device", "Result", "Command"], missing)] if missing else []
    parts += [*map(race_section, races), _VERBS, *map(verbs_section, verbs)]
    for prefix, heading, section in (
        ("presence", _PRESENCE, presence_section),
        ("soak", _SOAK, soak_section),
        ("scale", _SCALE, scale_section),
    ):
        parts += [heading, *([*map(section, read_results(folder, prefix))] or [f"{NOT_MEASURED.capitalize()}."])]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    write_atomically(PAGE, page().encode())
