"""Frozen dataclasses to JSON and back. Reading checks every field against its annotation."""

import dataclasses
import reprlib
import sys
import types
import typing
from functools import cache
from typing import Any, Literal, TypeVar

T = TypeVar("T")
_hints = cache(typing.get_type_hints)


def to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def from_json(kind: type[T], data: Any) -> T:
    """Raises TypeError where `data` does not fit. A field with a default may be absent, so formats can grow."""
    return typing.cast(T, _read(kind, data))


def _read(kind: Any, data: Any) -> Any:
    for origin, arguments in _options(kind):
        if origin is Literal:
            if data in arguments:
                return data
        elif origin is tuple and type(data) is list:
            return tuple([_read(arguments[0], item) for item in data])
        elif type(data) is dict:
            if origin is dict:
                return {_read(arguments[0], key): _read(arguments[1], item) for key, item in data.items()}
            if data.get("type") == origin.__name__ and hasattr(origin, "__dataclass_fields__"):
                fields = {name: _read(hint, data[name]) for name, hint in _hints(origin).items() if name in data}
                return origin(**fields)
        elif origin is float:
            # Tools that rewrite JSON turn 1.0 into 1. NaN and infinity are not JSON.
            if type(data) in (int, float) and abs(data) <= sys.float_info.max:
                return float(data)
        elif type(data) is origin:
            return data
    raise TypeError(f"expected {getattr(kind, '__name__', kind)}, found {reprlib.repr(data)}")


@cache
def _options(kind: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """The class and type arguments of each member of a union, or of the one type."""
    members = typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else [kind]
    return [(typing.get_origin(member) or member, typing.get_args(member)) for member in members]
