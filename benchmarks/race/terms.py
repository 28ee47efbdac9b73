"""What is raced, and what an entrant is."""

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from edgerun import Runtime
from edgerun.compiler.examples import Interface, checked_budgets, complete_examples
from edgerun.plan import BUDGET_INPUT, Array

Arrays = Mapping[str, Array]
Timed = Callable[[], Arrays]


class Case(NamedTuple):
    budget: float
    frame: int  # a position in the workload's frames


# Puts a case's inputs where the entrant reads them, as a sensor's driver would, and returns what is timed:
# from inputs in (pinned) host memory to outputs in host memory.
Entrant = Callable[[Case], Timed]


class CannotRun(Exception):
    """This entrant has no place on this machine or this model."""


def import_recipe(name: str) -> Any:
    """The recipes are scripts that import their neighbours."""
    if (folder := str(Path(__file__).parents[2] / "export")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


def relative_error(found: Array, expected: Array) -> float:
    return float(np.abs(found.astype(np.float64) - expected).max() / max(np.abs(expected).max(), 1e-30))


def largest_error(found: Arrays, expected: Arrays) -> float:
    return float(np.max([relative_error(found[name], array) for name, array in expected.items()]))


@dataclass(frozen=True)
class Workload:
    name: str
    note: str
    export_arguments: dict[str, Any]  # those of `edgerun.export`, less the path
    frames: list[dict[str, Array]]
    budgets: list[float]
    difference: Callable[[Arrays, Arrays], float] = largest_error
    unpadded: nn.Module | None = None  # the model with dynamic shapes, where the exported one pads to buckets
    needs_autocast: bool = False  # it holds arithmetic that FP16 cannot, such as coordinates
    self_compiling: nn.Module | None = None  # it calls `torch.compile` in its own way

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self.export_arguments["model"]
        return model

    @property
    def cases(self) -> list[Case]:
        return [Case(budget, frame) for budget in self.budgets for frame in range(len(self.frames))]

    def arguments(self, case: Case, padded: bool) -> dict[str, Array]:
        """Every argument of `forward`, with the budget, the row counts and the state at its initial value."""
        frame, capacities = self.frames[case.frame], self.export_arguments.get("capacities", {})
        interface = Interface(checked_budgets(self.budgets), {}, capacities, ())
        if not padded:
            interface = replace(interface, capacities={name: len(frame[name]) for name in capacities})
        examples = self.export_arguments["inputs"]
        first = examples if isinstance(examples, Mapping) else examples[0]
        state = {name: first[name] for name in self.export_arguments.get("state", ())}
        return complete_examples({**frame, **state, BUDGET_INPUT: case.budget}, interface, {})[0]


@dataclass(frozen=True)
class Track:
    """What every entrant is given."""

    workload: Workload
    runtime: Runtime
    device: torch.device
    folder: Path  # for files that last as long as the race

    @property
    def half(self) -> bool:
        return self.runtime.precision == "fp16"

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"
