"""The plan: static tensors, and a tree of Run, Copy, If and While steps. Everything adaptive lowers to these."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Precision = Literal["fp32", "fp16"]

BUDGET_INPUT = "budget"
MAX_LOOP_TRIPS = 65_536
_HUGE_MULTIPLY_ADDS = 1 << 32
_HUGE_BYTES = 1 << 26

# The status word is the minimum over all checks, so it names the first that failed: an index into `Plan.failures`.
STATUS_CLEAN = 2**31 - 1
STATUS_STATE_NOT_FINITE = STATUS_CLEAN - 1


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    half: bool = False  # a float32 tensor that FP16 engines store as float16

    def numpy_dtype(self, precision: Precision = "fp32") -> np.dtype[Any]:
        return np.dtype("float16" if self.half and precision == "fp16" else self.dtype)

    def size_bytes(self, precision: Precision = "fp32") -> int:
        return math.prod(self.shape) * self.numpy_dtype(precision).itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Kernel:
    """The CUDA kernel that serves a stage on the GPU, in place of an engine."""

    name: Literal["compact", "prefix_sum", "scatter"]
    options: dict[str, int | str]

    @property
    def overwrites_rows(self) -> bool:
        """A scatter with no reduction. Its output may be the very tensor that is its first input."""
        return self.options.get("reduction") == "none"

    @property
    def adds_rows(self) -> bool:
        """A scatter that sums. Its updates may be half, though its table may not."""
        return self.options.get("reduction") == "add"


@dataclass(frozen=True)
class Stage:
    """A straight run of operators: one ONNX file a precision, with inputs `in0`.. and outputs `out0`.."""

    files: dict[Precision, str]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    decided: tuple[bool, ...]  # for each output: it follows a threshold or a ranking, which rounding may flip
    multiply_adds: int
    kernel: Kernel | None = None
    shared_weights: int = 0  # how many of the last inputs are weights, which other stages read too

    @property
    def data_inputs(self) -> tuple[Tensor, ...]:
        return self.inputs[: len(self.inputs) - self.shared_weights]

    @property
    def port_bytes(self) -> int:
        return sum(port.size_bytes() for port in self.inputs + self.outputs)

    @property
    def is_huge(self) -> bool:
        """On the CPU it takes tens of milliseconds at least, and its scratch may be gigabytes."""
        return self.multiply_adds >= _HUGE_MULTIPLY_ADDS or self.port_bytes >= _HUGE_BYTES


@dataclass(frozen=True)
class Run:
    """One call site of a stage. A tensor is only bytes to it: the stage states the shapes."""

    name: str
    stage: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Copy:
    source: str
    target: str


@dataclass(frozen=True)
class If:
    """Runs its body when the bool `predicate[index]` is true, or false for the kind `else`."""

    name: str
    kind: Literal["gate", "arm", "else"]
    predicate: str
    index: int
    body: tuple[Step, ...]
    label: int = 0  # what the route reports for an arm: a switch's index or a bucket's size
    # The deadline guard may keep such a gate closed. Its `else`, marked too, then runs whatever the predicate says.
    optional: bool = False

    @property
    def guarded(self) -> bool:
        return self.optional and self.kind == "gate"


@dataclass(frozen=True)
class While:
    """Runs its body while the bool `predicate` is true, `max_trips` times at most."""

    name: str
    predicate: str
    max_trips: int
    body: tuple[Step, ...]


Step = Run | Copy | If | While


@dataclass(frozen=True)
class Output:
    tensor: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    tensors: dict[str, Tensor]
    stages: dict[str, Stage]
    steps: tuple[Step, ...]
    inputs: dict[str, str]  # name -> tensor; no step writes one
    outputs: dict[str, Output]
    constants: dict[str, str]  # tensor -> file; also the initial value of each state input
    state: dict[str, str]  # input -> the output that feeds it on the next frame
    row_counts: dict[str, str]  # input with a capacity -> the input that receives its number of rows
    persistent: tuple[str, ...]
    budgets: tuple[int | float, ...]
    status: str | None  # the int32 tensor that holds the status word
    failures: tuple[str, ...]
    # So many of the first steps depend on persistent inputs alone. They run when one changes, and not in each frame.
    setup_step_count: int = 0

    @property
    def setup_steps(self) -> list[Run]:
        return [step for step in self.steps[: self.setup_step_count] if isinstance(step, Run)]

    @property
    def frame_steps(self) -> tuple[Step, ...]:
        return self.steps[self.setup_step_count :]

    @property
    def kept_tensors(self) -> list[str]:
        """Those that the next frame reads as they are."""
        return [*self.inputs.values(), *self.constants, *(name for run in self.setup_steps for name in run.outputs)]

    @property
    def state_copies(self) -> list[Copy]:
        """What follows a clean frame."""
        return [Copy(self.outputs[source].tensor, self.inputs[name]) for name, source in self.state.items()]

    @property
    def given_inputs(self) -> dict[str, Tensor]:
        """The inputs that a caller supplies."""
        filled = {*self.state, *self.row_counts.values(), *([BUDGET_INPUT] if self.budgets else [])}
        return {name: self.tensors[tensor] for name, tensor in self.inputs.items() if name not in filled}

    @property
    def results(self) -> list[str]:
        """The tensors that the host reads after a frame."""
        outputs = [output.tensor for output in self.outputs.values()]
        return list(dict.fromkeys([*([self.status] if self.status else []), *outputs]))

    def output_type(self, name: str) -> Tensor:
        output = self.outputs[name]
        return Tensor(output.shape, self.tensors[output.tensor].dtype)

    def failure(self, status: int) -> str | None:
        return self.failures[status] if status < len(self.failures) else None


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step in program order, each If and While before its body."""
    for step in steps:
        yield step
        if isinstance(step, If | While):
            yield from walk(step.body)


def reads(step: Step) -> tuple[str, ...]:
    """What a step itself reads, its body left out."""
    if isinstance(step, Run):
        return step.inputs
    return (step.source,) if isinstance(step, Copy) else (step.predicate,)


def writes(step: Step) -> tuple[str, ...]:
    """What a step itself writes, its body left out."""
    if isinstance(step, Run):
        return step.outputs
    return (step.target,) if isinstance(step, Copy) else ()
