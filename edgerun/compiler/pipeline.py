"""From a model to a bundle: trace, sink, pin, cut and assemble."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from edgerun.bundle_writer import writing_bundle
from edgerun.compiler import onnx_file
from edgerun.compiler.assemble import assemble
from edgerun.compiler.cut import cut
from edgerun.compiler.examples import Interface, checked_budgets, complete_examples
from edgerun.compiler.pin import pin
from edgerun.errors import InputError
from edgerun.plan import Array
from edgerun.progress import Progress, silently

if TYPE_CHECKING:
    from torch import nn

Inputs = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def export(
    model: nn.Module | str | os.PathLike[str],
    path: str | os.PathLike[str],
    inputs: Inputs,
    *,
    budgets: Sequence[float] | None = None,
    state: Mapping[str, str] | None = None,
    capacities: Mapping[str, int] | None = None,
    persistent: Sequence[str] = (),
    progress: Progress = silently,
) -> Path:
    """Compile a module or an ONNX file into a bundle at `path`.

    `inputs` maps the model's input names to example arrays, or is a list of such maps. They pin the shapes and
    place FP16, so use real data. `budgets` lists the values of the input `budget`, cheapest first. `state` maps an
    input to the output that feeds it on the next frame. An input in `capacities` takes up to that many rows, and
    the input `<name>_count` receives their number. A `persistent` input keeps its value until it is given again.
    """
    interface = Interface(checked_budgets(budgets), dict(state or {}), dict(capacities or {}), tuple(persistent))
    with writing_bundle(path) as writer:
        source, examples = _read_source(model, inputs, interface)
        program = pin(source, examples[0], interface.state)
        assemble(writer, cut(program, interface.kept_inputs), interface, program.failures, examples, progress)
    return Path(path)


def to_onnx(model: nn.Module, path: str | os.PathLike[str], inputs: Mapping[str, Any]) -> None:
    """Save a module as standard ONNX with If and Loop nodes, for other runtimes. `inputs` has every argument."""
    source, _ = _read_source(model, inputs, Interface((), {}, {}, ()))
    ir.save(source, path, external_data=f"{Path(path).name}.data")


def _read_source(model: Any, inputs: Inputs, interface: Interface) -> tuple[ir.Model, list[dict[str, Array]]]:
    if isinstance(model, str | os.PathLike):
        source = onnx_file.read_onnx(Path(model))
        examples = complete_examples(inputs, interface, onnx_file.declared_types(source))
        onnx_file.check_example(source, examples[0])
        return source, examples
    from torch import nn

    from edgerun.compiler.trace import trace

    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module or a path to an ONNX file, not {type(model).__name__}")
    examples = complete_examples(inputs, interface, {})
    return trace(model, examples[0]), examples
