"""What each layer costs on this device, for the controller that takes a budget in milliseconds. Needs no torch."""

from collections.abc import Mapping

import numpy as np

from edgerun.errors import InputError
from edgerun.models.swan.layer_names import LAYER_NAMES
from edgerun.plan import Array
from edgerun.runtime.runtime import Runtime

# A cost of zero would exempt the layer from the budget and from SkipGate.
MIN_COST_MS = 1e-3


def measure_layer_costs(runtime: Runtime, frame: Mapping[str, Array], repeats: int = 30) -> Array:
    """`layer_costs_ms` for a bundle exported with budgets in milliseconds, on a typical frame.

    A layer's cost is how much longer the frame takes with that layer alone than with none. The two are timed in
    turn, so that a drifting clock cancels. Give the result to the next `run`; the runtime keeps it.
    """
    if "layer_costs_ms" not in runtime.inputs:
        raise InputError("this bundle counts layers; export it with --budgets-ms to measure their costs")
    budget = runtime.budgets[0]

    def latency_ms(slot: int | None) -> float:
        costs_ms = np.array([0 if i == slot else 2 * budget + 1 for i in range(len(LAYER_NAMES))], np.float32)
        result = runtime.run({**frame, "layer_costs_ms": costs_ms}, budget=budget)
        if slot is not None and not result.route.get(LAYER_NAMES[slot]):
            raise InputError(f"{LAYER_NAMES[slot]} did not run; measure with both sensors present and no deadline")
        return result.latency_ms

    extra_ms = [[latency_ms(slot) - latency_ms(None) for slot in range(len(LAYER_NAMES))] for _ in range(repeats)]
    costs_ms: Array = np.median(extra_ms, axis=0).clip(MIN_COST_MS).astype(np.float32)
    return costs_ms
