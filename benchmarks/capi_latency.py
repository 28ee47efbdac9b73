"""What the C API adds to a frame, and whether the interpreter shows in its tail.

    python -m benchmarks.capi_latency BUNDLE [--output benchmarks/results/capi_latency.json]

Overhead: a C program and this process take turns at BUNDLE's first example. Each copies the inputs in, runs, and
copies the outputs out. A frame's own latency, which is the same code in both, is taken off to leave less noise.

Tail: one thread calls a governed, recorded, one-layer model about 800 times a second, and its whole call counts as
outside the engines. A second thread runs BUNDLE back to back, and both runtimes sample a made-up Orin's sensors.
The calls during which neither thread waited for a core are also shown apart: their tail is the interpreter's.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import edgerun
from benchmarks.machine_report import publish
from edgerun.bundle import open_bundle
from edgerun.capi.library import build_library
from edgerun.plan import Array
from edgerun.runtime.self_test import write_gate_bundle

_OVERHEAD_S, _TAIL_S = 15, 25
_BLOCK_FRAMES = 10
_NEGLIGIBLE_QUEUEING_US = 50
_RAILS = ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0")
_ZONES = ("cpu", "gpu", "soc0", "soc1", "soc2", "tj")


def _example(bundle: Path) -> dict[str, Array]:
    opened = open_bundle(bundle)
    return opened.given_inputs(opened.manifest.examples[0])


def _input_files(bundle: Path, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for position, array in enumerate(_example(bundle).values()):
        array.tofile(folder / str(position))
    return folder


def _python_frame_us(runtime: edgerun.Runtime, inputs: dict[str, Array], buffers: dict[str, Array]) -> list[float]:
    began_ns = time.monotonic_ns()
    for name, buffer in buffers.items():
        np.copyto(buffer, inputs[name])
    frame = runtime.run(buffers)
    whole_us = (time.monotonic_ns() - began_ns) / 1e3
    return [whole_us, whole_us - frame.latency_ms * 1e3]


def overhead(driver: Path, bundle: Path, folder: Path) -> dict[str, Any]:
    inputs, command = _example(bundle), [driver, "blocks", bundle, _input_files(bundle, folder / "inputs")]
    samples_us: dict[str, list[list[float]]] = {"c": [], "python": []}
    with (
        subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program,
        edgerun.load(bundle) as runtime,
    ):
        assert program.stdin and program.stdout
        buffers = {name: runtime.input_buffer(name) for name in inputs}
        buffers |= {name: buffers[name][: len(inputs[name])] for name in runtime.workspace.plan.row_counts}
        end_s = time.monotonic() + _OVERHEAD_S
        while time.monotonic() < end_s:
            print(_BLOCK_FRAMES, file=program.stdin, flush=True)
            samples_us["c"] += [[*map(float, program.stdout.readline().split()[1:])] for _ in range(_BLOCK_FRAMES)]
            samples_us["python"] += [_python_frame_us(runtime, inputs, buffers) for _ in range(_BLOCK_FRAMES)]
        choice = f"{runtime.engine} on {runtime.device}"
    medians_us = {side: np.median(rows, axis=0).round(1).tolist() for side, rows in samples_us.items()}
    return {
        "engine": choice,
        "frames_each": len(samples_us["c"]),
        "whole_call_median_us": {side: pair[0] for side, pair in medians_us.items()},
        "outside_the_frame_median_us": {side: pair[1] for side, pair in medians_us.items()},
        "c_adds_us": round(medians_us["c"][1] - medians_us["python"][1], 1),
    }


def _made_up_sensors(root: Path) -> str:
    """Writes a sysfs tree. Returns the code that makes a runtime read it."""
    contents: dict[str, str] = {}
    for channel, rail in enumerate(_RAILS, 1):
        readings = {f"in{channel}_label": rail, f"in{channel}_input": "5000", f"curr{channel}_input": "1000"}
        contents |= {f"hwmon/hwmon1/{name}": text for name, text in readings.items()}
    for number, zone in enumerate(_ZONES):
        readings = {"type": f"{zone}-thermal", "temp": "55000"}
        contents |= {f"thermal/thermal_zone{number}/{name}": text for name, text in readings.items()}
    for name, text in contents.items():
        (path := root / "sys/class" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return (
        "import pathlib, edgerun.power, edgerun.runtime.steering as steering\n"
        f"steering.open_sensor = lambda *_, **__: edgerun.power.open_sensor(sysfs_root=pathlib.Path({str(root)!a}))"
    )


def tail(driver: Path, bundle: Path, folder: Path) -> dict[str, Any]:
    small, record, matrix = folder / "small.edgerun", folder / "record.jsonl", np.eye(8, dtype=np.float32)
    write_gate_bundle(small, matrix, matrix)
    models = (small, _input_files(small, folder / "small"), bundle, _input_files(bundle, folder / "inputs"))
    command = [driver, "tail", _TAIL_S, record, _made_up_sensors(folder), *models]
    with (folder / "samples").open("w+") as samples:  # not a pipe, whose reader would compete for the cores
        subprocess.run(list(map(str, command)), stdout=samples, check=True)
        samples.seek(0)
        rows = [line.split() for line in samples]
    assert json.loads(record.read_text().splitlines()[-1])["power_w"], "the sensors were not sampled"

    first_us, queued_us, second_us = (
        np.array([float(row[1]) for row in rows if row[0] == label]) for label in ("first", "queued", "second")
    )
    return {
        "every_call_us": _summary(first_us),
        "calls_that_had_a_core_us": _summary(first_us[queued_us < _NEGLIGIBLE_QUEUEING_US]),
        "second_runtime_us": _summary(second_us),
    }


def _summary(times_us: Array) -> dict[str, float]:
    quantiles_us = np.percentile(times_us, [50, 99, 99.9, 100]).round().tolist()
    return {"calls": len(times_us), **dict(zip(("median", "p99", "p99.9", "max"), quantiles_us, strict=True))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), Path(__file__).with_name("capi_driver.c")
        library, driver = build_library(folder), folder / "driver"
        flags = [*library.cflags, *library.libs, "-O2", "-pthread", "-ldl"]
        subprocess.run(["cc", str(source), *flags, "-o", str(driver)], check=True)
        figures = {part.__name__: part(driver, arguments.bundle, folder) for part in (overhead, tail)}
    publish({"bundle": arguments.bundle.name, **figures}, arguments.output)


if __name__ == "__main__":
    main()
