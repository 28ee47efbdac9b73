"""Frozen dataclasses to JSON and back. Reading checks every field against its annotation."""

import dataclasses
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
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            if _fits(option, data):
                return _read(option, data)
    elif _fits(kind, data):
        if origin is tuple:
            return tuple(_read(arguments[0], item) for item in data)
        if origin is dict:
            return {_read(arguments[0], key): _read(arguments[1], item) for key, item in data.items()}
        if isinstance(data, dict):
            return kind(**{name: _read(hint, data[name]) for name, hint in _hints(kind).items() if name in data})
        return data
    raise TypeError(f"expected {kind}, found {data!r:.60}")


def _fits(kind: Any, data: Any) -> bool:
    origin = typing.get_origin(kind)
    if origin is Literal:
        return data in typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return isinstance(data, dict) and data.get("type") == typing.cast(type, kind).__name__
    return type(data) is (list if origin is tuple else origin or kind)
