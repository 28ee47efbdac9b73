"""Turns what a user passes to `export` into complete example frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgerun.errors import InputError
from edgerun.plan import BUDGET_INPUT, Array, Tensor

ROW_COUNT_SUFFIX = "_count"


@dataclass(frozen=True)
class Interface:
    """How a model's inputs are filled, beyond being given on every frame."""

    budgets: tuple[int | float, ...]
    state: dict[str, str]
    capacities: dict[str, int]
    persistent: tuple[str, ...]

    @property
    def row_counts(self) -> dict[str, str]:
        return {name: name + ROW_COUNT_SUFFIX for name in self.capacities}

    @property
    def kept_inputs(self) -> list[str]:
        """Those that change only when a caller gives a persistent input."""
        filled = {*self.state, *self.row_counts.values(), *([BUDGET_INPUT] if self.budgets else [])}
        given = [name for name in self.persistent if name not in filled]
        return given + [count for name, count in self.row_counts.items() if name in given]


def checked_budgets(budgets: Sequence[float] | None) -> tuple[int | float, ...]:
    values = np.asarray([] if budgets is None else budgets)
    if (
        values.ndim != 1
        or values.dtype.kind not in "iuf"
        or not np.isfinite(values).all()
        or len(set(values)) < len(values)
    ):
        raise InputError(f"budgets must be distinct numbers, cheapest first, but are {budgets!r}")
    return tuple(values.tolist())


def complete_examples(inputs: Any, interface: Interface, declared: Mapping[str, Tensor]) -> list[dict[str, Array]]:
    """Every input of the model for each example. `declared` has the types that an ONNX file states."""
    given = [inputs] if isinstance(inputs, Mapping) else inputs
    if not isinstance(given, Sequence) or not given or not all(isinstance(example, Mapping) for example in given):
        raise InputError("inputs must map names to example arrays, or be a list of such maps")
    examples: list[dict[str, Array]] = []
    for example in given:
        arrays = {name: _as_array(name, value) for name, value in example.items()}
        for name in [*interface.state, *interface.persistent, *interface.capacities]:
            if name not in arrays:
                if not examples or name in interface.capacities:
                    raise InputError(f"input '{name}' needs an example; the example has {', '.join(arrays)}")
                arrays[name] = examples[0][name]
        filled = {BUDGET_INPUT: arrays.get(BUDGET_INPUT, interface.budgets[-1])} if interface.budgets else {}
        for name, capacity in interface.capacities.items():
            rows = arrays[name]
            if rows.ndim == 0 or len(rows) > capacity:
                raise InputError(
                    f"input '{name}' has a capacity of {capacity} rows, but its example is {[*rows.shape]}"
                )
            filled[interface.row_counts[name]] = len(rows)
            arrays[name] = np.concatenate([rows, np.zeros((capacity - len(rows), *rows.shape[1:]), rows.dtype)])
        for name, value in filled.items():
            budget_type = "float32" if any(isinstance(budget, float) for budget in interface.budgets) else "int64"
            default = Tensor(np.shape(value), budget_type if name == BUDGET_INPUT else "int32")
            tensor = declared.get(name, default)
            arrays[name] = np.full(tensor.shape, value, tensor.dtype)
        if empty := [name for name, array in arrays.items() if array.size == 0]:
            raise InputError(f"the example of '{empty[0]}' is empty; give an input of varying length a capacity")
        if examples and _types(arrays) != _types(examples[0]):
            raise InputError(f"the examples must agree, but one has {_types(examples[0])} and another {_types(arrays)}")
        examples.append(arrays)
    # The cheapest budget takes another route, whose ranges FP16 must hold too.
    if len(interface.budgets) > 1 and not any(BUDGET_INPUT in example for example in given):
        examples.append({**examples[0], BUDGET_INPUT: np.full_like(examples[0][BUDGET_INPUT], interface.budgets[0])})
    return examples


def _as_array(name: str, value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"the example of '{name}' is not an array that edgerun takes: {error}") from error
    if isinstance(value, float | list) and array.dtype == "float64":
        array = array.astype("float32")
    if array.dtype.name not in ("bool", "uint8", "int8", "int32", "int64", "float16", "float32"):
        remedy = "float32" if array.dtype.kind == "f" else "float32, int32 or bool"
        raise InputError(f"the example of '{name}' is {array.dtype}, which TensorRT lacks; convert it to {remedy}")
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _types(arrays: Mapping[str, Array]) -> dict[str, str]:
    return {name: str(Tensor(array.shape, array.dtype.name)) for name, array in arrays.items()}
