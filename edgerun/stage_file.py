"""What a stage's ONNX file takes, gives and refers to. Read from the wire format, since a device has no `onnx`."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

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
# Field numbers of onnx.proto.
_MODEL_GRAPH, _MODEL_FUNCTION = 7, 25
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12
_NODE_TYPE, _NODE_DOMAIN = 4, 7
_TENSOR_EXTERNAL_DATA, _ENTRY_KEY, _ENTRY_VALUE = 13, 1, 2
_PORT_NAME, _PORT_TYPE, _TYPE_TENSOR, _TENSOR_ELEMENT, _TENSOR_SHAPE, _SHAPE_AXIS, _AXIS_EXTENT = 1, 2, 1, 1, 2, 1, 1
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}

_LOCATION = b"location"
_CONTROL_FLOW = frozenset({b"If", b"Loop", b"Scan", b"SequenceMap"})


@dataclass(frozen=True)
class StageFile:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    weight_files: set[str]  # relative to the stage's folder


class StageFileReader:
    """One for a bundle, whose stages repeat most of each other's nodes and ports byte for byte."""

    def __init__(self) -> None:
        self._check_node, self._port = cache(_check_node), cache(_port)

    def read(self, data: bytes) -> StageFile:
        """Raises ValueError unless the model is a straight run of standard operators."""
        model = _Message(data)
        graph = model.message(_MODEL_GRAPH)
        if model.fields[_MODEL_FUNCTION]:
            raise ValueError("it defines functions")
        for node in graph.fields[_GRAPH_NODE]:
            self._check_node(node)
        locations = [
            entry.text(_ENTRY_VALUE).decode()
            for weight in graph.fields[_GRAPH_INITIALIZER]
            if _LOCATION in weight
            for entry in _Message(weight).messages(_TENSOR_EXTERNAL_DATA)
            if entry.text(_ENTRY_KEY) == _LOCATION
        ]
        # Attributes and sparse tensors may name files too, but not without this key.
        if data.count(_LOCATION) != len(locations):
            raise ValueError("it refers to a file from outside its list of weights")
        inputs, outputs = (dict(map(self._port, graph.fields[side])) for side in (_GRAPH_INPUT, _GRAPH_OUTPUT))
        return StageFile(inputs, outputs, set(locations))


def _check_node(data: bytes) -> None:
    node = _Message(data)
    if node.text(_NODE_DOMAIN) or node.text(_NODE_TYPE) in _CONTROL_FLOW:
        raise ValueError(f"it holds the operator {node.text(_NODE_TYPE).decode()!r:.60}, which no stage may")


def _port(data: bytes) -> tuple[str, Tensor]:
    port = _Message(data)
    tensor = port.message(_PORT_TYPE).message(_TYPE_TENSOR)
    shape = tuple(axis.number(_AXIS_EXTENT) for axis in tensor.message(_TENSOR_SHAPE).messages(_SHAPE_AXIS))
    return port.text(_PORT_NAME).decode(), Tensor(shape, DTYPES.get(tensor.number(_TENSOR_ELEMENT), "unknown"))


class _Message:
    """As in any protobuf reader, the last of a repeated scalar wins and the parts of a repeated message merge."""

    def __init__(self, data: bytes) -> None:
        self.fields: defaultdict[int, list[bytes]] = defaultdict(list)
        self._numbers: dict[int, int] = {}
        position, end = 0, len(data)
        while position < end:
            tag = data[position]
            # Nearly every field is text or a message, with a tag and a length of one byte each.
            if tag & 0x87 == _DELIMITED and position + 1 < end and data[position + 1] < 0x80:
                start = position + 2
                position = start + data[position + 1]
                self.fields[tag >> 3].append(data[start:position])
                continue
            tag, position = _varint(data, position)
            field, kind = tag >> 3, tag & 7
            if tag >> 32:  # other readers would drop the high bits, and see another field
                raise ValueError("it is not an ONNX file")
            if kind == _DELIMITED:
                size_bytes, start = _varint(data, position)
                position = start + size_bytes
                self.fields[field].append(data[start:position])
            elif kind == _VARINT:
                self._numbers[field], position = _varint(data, position)
            elif kind in _FIXED_BYTES:
                position += _FIXED_BYTES[kind]
            else:
                raise ValueError("it is not an ONNX file")
        if position > end:
            raise ValueError("it is cut short")

    def number(self, field: int) -> int:
        return self._numbers.get(field, -1)

    def text(self, field: int) -> bytes:
        return self.fields[field][-1] if field in self.fields else b""

    def message(self, field: int) -> "_Message":
        return _Message(b"".join(self.fields[field]))

    def messages(self, field: int) -> "map[_Message]":
        return map(_Message, self.fields[field])


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while position < len(data) and shift < 64:
        byte, position = data[position], position + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise ValueError("it is cut short")
