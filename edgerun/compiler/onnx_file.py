"""Reads a user's ONNX file and brings it to one opset, with its functions inlined."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TypeGuard

import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass
from onnxscript import version_converter

from edgerun import markers
from edgerun.compiler.program import OPSET
from edgerun.errors import ExportError, InputError, first_line
from edgerun.plan import Array, Tensor


def read_onnx(path: Path) -> ir.Model:
    try:
        model = ir.load(path, format="protobuf")
        for graph in model.graphs():
            for value in graph.initializers.values():
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value.numpy()  # maps the file, so a missing or short one is found here
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror or error}") from error
    except (DecodeError, ValueError, ir.serde.SerdeError) as error:
        raise InputError(f"{path} or its external weights are not valid ONNX: {first_line(error)}") from error
    if not model.graph.outputs:
        raise InputError(f"{path} is not an ONNX model: it has no outputs")
    try:
        model.graph.sort()  # some quantisers leave nodes out of order
    except ValueError as error:
        raise InputError(f"{path} is not valid ONNX: {error}") from error
    if model.opset_imports.get("", OPSET) < OPSET:
        _refuse_ambiguous_resizing(model, path)
        _convert(model, path)
    InlinePass(criteria=lambda function: function.domain != markers.DOMAIN)(model)
    return model


def _refuse_ambiguous_resizing(model: ir.Model, path: Path) -> None:
    """Opset 10 does not say which pixel is nearest when shrinking, and runtimes disagree."""
    for node in model.graph.all_nodes() if model.opset_imports[""] == 10 else ():
        if node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest":
            scales = None if node.inputs[-1] is None else ir.convenience.get_const_tensor(node.inputs[-1])
            if scales is None or (scales.numpy() < 1).any():
                raise ExportError(
                    f"Resize (node '{node.name}') in {path} may shrink by nearest pixels, which opset 10 leaves "
                    "undefined; export the model at opset 11 or later"
                )


def _convert(model: ir.Model, path: Path) -> None:
    """The converter warns on every old opset, and gives its reason for a failure only in its log."""
    opset, logger = model.opset_imports[""], logging.getLogger(version_converter.__name__)
    causes: list[BaseException | None] = []

    def keep_quiet(record: logging.LogRecord) -> bool:
        causes.extend(record.exc_info[1:2] if record.exc_info else ())
        return False

    logger.addFilter(keep_quiet)
    try:
        version_converter.convert_version(model, OPSET, fallback=True)
    finally:
        logger.removeFilter(keep_quiet)
    if model.opset_imports[""] != OPSET:
        cause = f" ({first_line(causes[0]).rpartition('failed: ')[2]})" if causes and causes[0] else ""
        raise ExportError(f"{path} has opset {opset} and cannot be converted{cause}; export it at opset 18 to {OPSET}")


def declared_types(model: ir.Model) -> dict[str, Tensor]:
    """Each input's type, with 1 for an axis that the file leaves open."""
    types = {}
    for name, value in _inputs(model).items():
        if not isinstance(value.type, ir.TensorType):
            raise ExportError(f"input '{name}' is not a tensor; edgerun takes tensors of a fixed shape")
        shape = tuple(extent if _is_fixed(extent) else 1 for extent in value.shape or ())
        types[name] = Tensor(shape, value.type.dtype.numpy().name)
    return types


def check_example(model: ir.Model, example: Mapping[str, Array]) -> None:
    declared = declared_types(model)
    if declared.keys() != example.keys():
        raise InputError(f"the model's inputs are {', '.join(declared)}, but the example has {', '.join(example)}")
    for name, value in _inputs(model).items():
        array = example[name]
        shape = list(array.shape if value.shape is None else value.shape)
        fits = len(shape) == array.ndim and all(
            wanted == given or not _is_fixed(wanted) for wanted, given in zip(shape, array.shape, strict=True)
        )
        if not fits or declared[name].dtype != array.dtype.name:
            raise InputError(
                f"input '{name}' is {declared[name].dtype}{value.shape or []} in the model, "
                f"but its example is {array.dtype}{list(array.shape)}"
            )


def _inputs(model: ir.Model) -> dict[str, ir.Value]:
    """Old files list their weights as inputs too; those are left out."""
    return {str(value.name): value for value in model.graph.inputs if value.const_value is None}


def _is_fixed(extent: object) -> TypeGuard[int]:
    return isinstance(extent, int) and extent >= 0
