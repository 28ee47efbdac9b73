"""What a PyTorch operator is told about its ONNX node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Operator = Callable[..., Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Node:
    attributes: dict[str, Any]
    settings: list[Any]  # for each input, its value if it is a small constant
    shapes: list[tuple[int, ...]]  # of the outputs

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def setting(self, position: int, default: Any = None) -> Any:
        value = self.settings[position] if position < len(self.settings) else None
        return default if value is None else value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]
