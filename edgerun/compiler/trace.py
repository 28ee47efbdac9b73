"""One `torch.onnx.export` of the whole model, with markers where it decides."""

import inspect
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from edgerun.compiler import pin
from edgerun.compiler.program import OPSET
from edgerun.compiler.sink import sink
from edgerun.compiler.support import describe_module
from edgerun.compiler.translations import translations
from edgerun.errors import EdgerunError, ExportError, InputError, first_line
from edgerun.nn import tracing
from edgerun.plan import Array


class _Traced(nn.Module):
    """Gives the exporter flat arguments and results, and keeps the markers alive."""

    def __init__(self, model: nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.add_module(pin.TRACED_ROOT, model)
        # A closure, because the exporter undoes changes to a module's attributes.
        output_names: list[str] = []
        self.names: Callable[[], tuple[list[str], list[str]]] = lambda: (input_names, output_names)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        input_names, output_names = self.names()
        with tracing.recording() as tokens:
            # Copies let the model change its inputs in place.
            arguments = {name: tensor.clone() for name, tensor in zip(input_names, inputs, strict=True)}
            outputs = _named_outputs(self.get_submodule(pin.TRACED_ROOT)(**arguments))
        output_names[:] = outputs
        return (*outputs.values(), *tokens)


def _named_outputs(result: Any) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {"output": result}
    if isinstance(result, tuple | list):
        result = dict(zip(getattr(result, "_fields", [f"output_{i}" for i in range(len(result))]), result, strict=True))
    if not isinstance(result, Mapping) or not result or not all(isinstance(item, Tensor) for item in result.values()):
        raise ExportError("forward must return a tensor, or a dict or tuple of tensors")
    return dict(result)


def trace(model: nn.Module, example: Mapping[str, Array]) -> ir.Model:
    """The model with If and Loop nodes, and with the user's names on its inputs and outputs."""
    try:
        inspect.signature(model.forward).bind(**example)
    except TypeError as error:
        raise InputError(f"the inputs ({', '.join(example)}) do not fit the model's forward: {error}") from error
    device = next(model.parameters(), torch.empty(0)).device
    traced = _Traced(model, list(example))
    arguments = tuple(torch.tensor(array, device=device) for array in example.values())
    try:
        with _evaluating(traced), _quiet(), torch.no_grad():
            program = torch.export.export(traced, arguments, strict=False)
            exported = torch.onnx.export(
                program, opset_version=OPSET, custom_translation_table=translations(), optimize=False, verbose=False
            )
    except EdgerunError:
        raise
    except Exception as error:  # the model's own code runs here, and may raise anything
        raise _explain(model, error) from error
    assert exported is not None and exported.exported_program is not None
    if changed := [*exported.exported_program.graph_signature.buffers_to_mutate.values()]:
        raise ExportError(
            f"forward changes the buffer '{changed[0].removeprefix(pin.TRACED_ROOT + '.')}'; "
            "pass memory across frames as an input and an output, and name them in `state`"
        )
    input_names, output_names = traced.names()
    if shared := set(input_names) & set(output_names):
        raise ExportError(f"'{min(shared)}' names both an input and an output; rename the output")
    graph = exported.model.graph
    results = graph.outputs[: len(output_names)]
    graph.outputs.clear()
    for name, result in zip(output_names, results, strict=True):
        graph.append(ir.node("Identity", [result], outputs=[ir.Value(name=name, type=result.type, shape=result.shape)]))
        graph.outputs.append(graph[-1].outputs[0])
    for name, value in zip(input_names, graph.inputs, strict=True):
        value.name = name
    sink(exported.model)
    return exported.model


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own deprecations and prints half a graph on failure. A user can act on neither."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        logger.setLevel(level)


def _explain(model: nn.Module, error: BaseException) -> ExportError:
    paths = {id(module): path for path, module in model.named_modules()}
    where = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if id(frame.f_locals.get("self")) in paths and frame.f_code.co_name == "forward":
            where = f" in {describe_module(paths[id(frame.f_locals['self'])])} ({frame.f_code.co_filename}:{line})"
    if isinstance(error, GuardOnDataDependentSymNode):
        return ExportError(
            f"Python code{where} depends on a tensor's value; decide with edgerun.nn.gated, switch, pruned or repeat"
        )
    if not isinstance(error, torch.onnx.OnnxExporterError):
        return ExportError(f"tracing failed{where}: {type(error).__name__}: {first_line(error)}")
    while error.__cause__ is not None:
        node = next(
            (frame.f_locals["node"] for frame, _ in traceback.walk_tb(error.__traceback__) if "node" in frame.f_locals),
            None,
        )
        if stack := getattr(node, "meta", {}).get("nn_module_stack"):
            path = [*stack.values()][-1][0].removeprefix(pin.TRACED_ROOT).lstrip(".")
            where = f" {getattr(node, 'target', '')} in {describe_module(path)}"
        error = error.__cause__
    return ExportError(
        f"PyTorch cannot export{where or ' the model'} to ONNX ({first_line(error)}); write it with simpler operators"
    )
