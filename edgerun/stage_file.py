"""What a stage's ONNX file takes, gives and refers to. A device has protobuf, but no `onnx`."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from edgerun.plan import Tensor

DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}
# The little of onnx.proto that is read: each field's number and type. A type in a list is repeated.
_SCHEMA: dict[str, dict[str, tuple[int, Any]]] = {
    "Model": {"ir_version": (1, int), "graph": (7, "Graph"), "opset_import": (8, ["Set"]), "functions": (25, [bytes])},
    "Set": {"version": (2, int)},
    "Graph": {"node": (1, ["Node"]), "initializer": (5, ["Weight"]), "input": (11, ["Port"]), "output": (12, ["Port"])},
    "Node": {"op_type": (4, bytes), "domain": (7, bytes)},
    "Weight": {"external_data": (13, ["Entry"])},
    "Entry": {"key": (1, bytes), "value": (2, bytes)},
    "Port": {"name": (1, bytes), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType")},
    "TensorType": {"elem_type": (1, int), "shape": (2, "Shape")},
    "Shape": {"dim": (1, ["Axis"])},
    "Axis": {"dim_value": (1, int)},
}
_LOCATION = b"location"
_CONTROL_FLOW = frozenset({b"If", b"Loop", b"Scan", b"SequenceMap"})


@dataclass(frozen=True)
class StageFile:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    weight_files: set[str]  # relative to the stage's folder


def read_stage_file(data: bytes) -> StageFile:
    """Raises ValueError unless the model is a straight run of standard operators."""
    from google.protobuf.message import DecodeError

    try:
        model = _model_class().FromString(data)
    except DecodeError as error:
        raise ValueError("it is cut short, or not an ONNX file") from error
    graph = model.graph
    if model.functions:
        raise ValueError("it defines functions")
    for node in graph.node:
        if node.domain or node.op_type in _CONTROL_FLOW:
            raise ValueError(f"it holds the operator {node.op_type.decode()!r:.60}, which no stage may")
    entries = (entry for weight in graph.initializer for entry in weight.external_data)
    locations = [entry.value.decode() for entry in entries if entry.key == _LOCATION]
    # Attributes and sparse tensors may name files too, but not without this key.
    if data.count(_LOCATION) != len(locations):
        raise ValueError("it refers to a file from outside its list of weights")
    return StageFile(dict(map(_port, graph.input)), dict(map(_port, graph.output)), set(locations))


def empty_stage_file() -> bytes:
    """A stage that takes and gives `in0`, a bool, and computes nothing."""
    ports = [{"name": b"in0", "type": {"tensor_type": {"elem_type": 9}}}]
    model = _model_class()(ir_version=9, opset_import=[{"version": 20}], graph={"input": ports, "output": ports})
    return bytes(model.SerializeToString())


def _port(port: Any) -> tuple[str, Tensor]:
    tensor = port.type.tensor_type
    shape = tuple(axis.dim_value if axis.HasField("dim_value") else -1 for axis in tensor.shape.dim)
    return port.name.decode(), Tensor(shape, DTYPES.get(tensor.elem_type, "unknown"))


@cache
def _model_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    file, kinds = descriptor_pb2.FileDescriptorProto(name="stage.proto"), descriptor_pb2.FieldDescriptorProto
    scalars = {bytes: kinds.TYPE_BYTES, int: kinds.TYPE_INT64}
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for field, (number, declared) in fields.items():
            kind, label = (
                (declared[0], "LABEL_REPEATED") if isinstance(declared, list) else (declared, "LABEL_OPTIONAL")
            )
            typed = {"type": scalars[kind]} if kind in scalars else {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
            message.field.add(name=field, number=number, label=label, **typed)
    return message_factory.GetMessages([file])["Model"]
