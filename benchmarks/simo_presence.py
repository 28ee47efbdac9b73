"""Whether SiMO's time follows what is present, and its weights do not.

python -m benchmarks.simo_presence simo-tiny [--engine E] [--seconds S] [--bundle FIVE_VEHICLES.edgerun]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import edgerun
from benchmarks.race.simo_workload import timing_model
from benchmarks.race.timing import paired_ratio
from benchmarks.result_files import Result, save_result
from edgerun.bench.machine import describe_machine
from edgerun.bundle import WEIGHT_FOLDER, open_bundle
from edgerun.models.arithmetic import route_gflops
from edgerun.models.simo.config import CONFIGS
from edgerun.models.simo.exporting import export_simo
from edgerun.models.simo.sources import frame_inputs, open_scenes
from edgerun.plan import Run, walk

BASE = "five vehicles"
# Case -> its condition, and the most that it may take of the base's time.
CASES = {
    BASE: ("both", None),
    "one vehicle": ("alone", 0.3),
    "LiDAR only": ("lidar", 0.5),
    "cameras only": ("camera", None),
}
WEIGHT_TARGET = 1.1
_FEWEST_ROUNDS = 3


def footprint(path: Path) -> dict[str, int]:
    """A device holds these weights, with an engine for each stage and a context for each call site."""
    bundle = open_bundle(path)
    plan, files = bundle.plan, bundle.manifest.checksums
    return {
        "weight_bytes": sum(bundle.file(name).stat().st_size for name in files if name.startswith(WEIGHT_FOLDER)),
        "engines": sum(stage.kernel is None for stage in plan.stages.values()),
        "call_sites": sum(isinstance(step, Run) for step in walk(plan.steps)),
    }


def time_cases(runtime: edgerun.Runtime, name: str, seconds: float) -> dict[str, Result]:
    """The cases take turns on one scene, so that whatever disturbs the machine falls on all of them."""
    config = CONFIGS[name]
    scene = open_scenes(config, None, count=1, seed=0, training=False)[0]
    inputs = {case: frame_inputs(scene, config, condition) for case, (condition, _) in CASES.items()}
    routes = {case: runtime.run(inputs[case]).route for case in CASES}
    assert routes[BASE]["vehicles"] == config.vehicles
    times_ms: dict[str, list[float]] = {case: [] for case in CASES}
    end_s = time.monotonic() + seconds
    while len(times_ms[BASE]) < _FEWEST_ROUNDS or time.monotonic() < end_s:
        for case in CASES:
            times_ms[case].append(runtime.run(inputs[case]).latency_ms)
    return {
        case: {
            "gflops": route_gflops(runtime.workspace.plan, routes[case]),
            "frames": len(times_ms[case]),
            "median_ms": statistics.median(times_ms[case]),
            "ratio": paired_ratio(times_ms[case], times_ms[BASE]),
            "target": target,
        }
        for case, (_, target) in CASES.items()
    }


def measure(name: str, engine: str = "auto", seconds: float = 10.0, bundle: Path | None = None) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        paths = {1: Path(folder) / "one.edgerun", 5: bundle or Path(folder) / "five.edgerun"}
        for vehicles, path in paths.items():
            if not path.exists():
                export_simo(timing_model(name, vehicles), path)
        one, five = map(footprint, paths.values())
        with edgerun.load(paths[5], engine=engine) as runtime:
            device = runtime.workspace.device
            setting = {"device": device.name, "engine": runtime.engine, "precision": runtime.precision}
            cases = time_cases(runtime, name, seconds)
    ratio = five["weight_bytes"] / one["weight_bytes"]
    weights = {"one vehicle": one, BASE: five, "ratio": ratio, "target": WEIGHT_TARGET}
    command = f"python -m benchmarks.simo_presence {name}{f' --engine {engine}' * (engine != 'auto')}"
    result = {"model": name, "machine": describe_machine(), "command": command, **setting}
    return save_result(f"presence_{name}_{device.kind}", result | {"time": cases, "weights": weights})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CONFIGS)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("--bundle", type=Path, help="keep the bundle of five vehicles here, or reuse it")
    print(json.dumps(measure(**vars(parser.parse_args())), indent=1))
