"""What a gate costs on the GPU: the frame's graph against a static graph of the same stages and copies.

python -m benchmarks.gate_cost
"""

import json
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import edgerun
from benchmarks.race.own_entrants import without_conditions
from edgerun.devices import Device, cuda_graph, upload
from edgerun.devices.graph_nodes import Action, Conditional, Node, chain
from edgerun.nn import gated
from edgerun.runtime.lowering import lower

GATES = 24
TARGET_US = 5.0


class Gates(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(GATES))

    def forward(self, x: Tensor, on: Tensor) -> Tensor:
        x = x.sin()
        for index, layer in enumerate(self.layers):
            x = gated(on[index], layer, x, name=f"gate{index}")
        return x


def _route_only(nodes: Sequence[Node], on: Sequence[bool]) -> Iterator[Action]:
    decisions = iter(on)
    for node in nodes:
        if isinstance(node.action, Conditional):
            yield from [inner.action for inner in node.action.body] if next(decisions) else []
        elif action := without_conditions(node.action):
            yield action


def _launch_us(device: Device, launch: Callable[[], None], count: int) -> float:
    device.begin_frame()
    for _ in range(count):
        launch()
    device.end_frame()
    return 1000 * (device.wait_frame(None) or 0) / count


def measure(engine: str = "auto", rounds: int = 21, launches: int = 50) -> dict[str, dict[str, float]]:
    """For each route, the two graphs' median times, taken in turns, and their difference for one gate."""
    routes = {
        "all open": np.ones(GATES, bool),
        "half open": np.arange(GATES) % 2 == 0,
        "all closed": np.zeros(GATES, bool),
    }
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        bundle = edgerun.export(Gates(), Path(folder) / "gates", {"x": torch.randn(8, 64), "on": routes["all open"]})
        with edgerun.load(bundle, engine=engine, dispatch="host") as runtime, runtime.workspace.device.active():
            space = runtime.workspace
            gpu, nodes, stages = space.engine.gpu, lower(space, None), space.record_stages()
            adaptive = cuda_graph.instantiate(gpu, nodes, stages)
            for name, on in routes.items():
                upload(gpu, space.address(space.plan.inputs["on"]), on)
                static = cuda_graph.instantiate(gpu, chain(list(_route_only(nodes, on.tolist()))), stages)
                pairs = [[_launch_us(gpu, launch, launches) for launch in (adaptive, static)] for _ in range(rounds)]
                gated_us, static_us = map(statistics.median, zip(*pairs, strict=True))
                results[name] = {
                    "gated_us": gated_us,
                    "static_us": static_us,
                    "per_gate_us": (gated_us - static_us) / GATES,
                }
    return results


if __name__ == "__main__":
    print(json.dumps({"target_per_gate_us": TARGET_US, **measure()}, indent=1))
