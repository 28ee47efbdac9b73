"""How long work reports its steps. The library is silent by default; the command line draws a bar."""

from collections.abc import Collection, Iterable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Progress(Protocol):
    def __call__(self, items: Collection[T], description: str) -> Iterable[T]: ...


def silently(items: Collection[T], description: str) -> Iterable[T]:
    return items
