"""Export, load and frame time at the usual size and at ten times the gates, the stages or the tokens.

    python -m benchmarks.scale [--axes gates stages tokens] [--output benchmarks/results/scale.json]

The layers are tiny, so that edgerun's own time is not hidden behind theirs. `growth` is each time's ratio between the
sizes, beside that of the multiply-adds. Export is split into PyTorch's tracing and edgerun's compiling.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import edgerun
from benchmarks.machine_report import publish
from edgerun.bundle import open_bundle
from edgerun.compiler import to_onnx
from edgerun.nn import gated, pruned, top_mask

_WIDTH, _FACTOR, _FRAMES, _ROUNDS = 32, 10, 30, 5


class Gates(nn.Module):
    """One controller opens half of the layers."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.tokens, self.scorer = 16, nn.Linear(_WIDTH, count)
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        chosen = top_mask(self.scorer(x.mean(0)), len(self.layers) // 2)
        for index, layer in enumerate(self.layers):
            x = gated(chosen[index], layer, x, name=f"layer{index}", optional=True)
        return x


class Stages(nn.Module):
    """A prefix sum parts each layer from the next, and every layer's result lives until the end."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.tokens = 16
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(count // 2))

    def forward(self, x: Tensor) -> Tensor:
        results = []
        for layer in self.layers:
            results.append(x := layer(x).tanh().cumsum(0))
        return torch.cat(results)


class Tokens(nn.Module):
    """A layer runs on the tokens that a scorer keeps, about half of them."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.tokens, self.scorer = count, nn.Linear(_WIDTH, 1, bias=False)
        self.layer = nn.Sequential(nn.Linear(_WIDTH, 8 * _WIDTH), nn.ReLU(), nn.Linear(8 * _WIDTH, _WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        keep, buckets = self.scorer(x)[:, 0] > 0, [self.tokens // 4, self.tokens * 5 // 8]
        kept: Tensor = pruned(lambda rows, _: self.layer(rows), x, keep, buckets=buckets, name="tokens", scatter=True)
        return kept


AXES: dict[str, tuple[type[Gates | Stages | Tokens], int]] = {
    "gates": (Gates, 24),
    "stages": (Stages, 50),
    "tokens": (Tokens, 2000),
}


def _timed(work: Callable[[], object], rounds: int = 1, repeats: int = 1) -> dict[str, float]:
    """The best round's time for one repeat."""
    times = []
    for _ in range(rounds):
        began = np.array([time.perf_counter(), time.process_time()])
        for _ in range(repeats):
            work()
        times.append([time.perf_counter(), time.process_time()] - began)
    return dict(zip(("wall_ms", "cpu_ms"), (np.min(times, 0) * 1000 / repeats).round(3).tolist(), strict=True))


def measure(axis: str, size: int, folder: Path) -> dict[str, Any]:
    torch.manual_seed(0)
    model, source, bundle = AXES[axis][0](size), folder / f"{axis}{size}.onnx", folder / f"{axis}{size}.edgerun"
    inputs = {"x": np.random.default_rng(0).standard_normal((model.tokens, _WIDTH), np.float32)}
    times = {
        "trace": _timed(partial(to_onnx, model, source, inputs)),
        "compile": _timed(partial(edgerun.export, source, bundle, inputs)),
        "load": _timed(lambda: edgerun.load(bundle, precision="fp32").close(), _ROUNDS),
    }
    with edgerun.load(bundle, precision="fp32") as runtime, torch.no_grad():
        times["frame"] = _timed(partial(runtime.run, inputs), _ROUNDS, _FRAMES)
        found, expected = runtime.run(inputs).outputs["output"], model(torch.tensor(inputs["x"])).numpy()
    stages = open_bundle(bundle).plan.stages.values()
    return {
        "size": size,
        "distinct_stages": len(stages),
        "multiply_adds": sum(stage.multiply_adds for stage in stages),
        "relative_error": float(f"{np.abs(found - expected).max() / np.abs(expected).max():.2g}"),
        "times": times,
    }


def compare(axis: str, size: int, folder: Path) -> dict[str, Any]:
    usual, large = (measure(axis, size * factor, folder) for factor in (1, _FACTOR))
    growth = {
        name: {clock.removesuffix("_ms"): round(large["times"][name][clock] / ms, 1) for clock, ms in clocks.items()}
        for name, clocks in usual["times"].items()
    }
    work = round(large["multiply_adds"] / usual["multiply_adds"], 1)
    return {"usual": usual, "large": large, "growth": {"work": work, **growth}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--axes", nargs="+", choices=AXES, default=[*AXES])
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure("gates", 2, Path(folder))  # the first export pays for imports and caches
        figures = {axis: compare(axis, AXES[axis][1], Path(folder)) for axis in arguments.axes}
    publish(figures, arguments.output)


if __name__ == "__main__":
    main()
