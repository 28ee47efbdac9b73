"""A CUDA graph as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from edgerun.devices.kernels import Launch


@dataclass(frozen=True)
class StageGraph:
    """A captured stage, embedded as a child graph."""

    run_name: str


@dataclass(frozen=True)
class SetCondition:
    """A one-thread kernel whose first argument is a condition's handle, which exists only once the graph does."""

    condition: int
    kernel: str
    arguments: tuple[int, ...]

    def launch(self, handle: int) -> Launch:
        return Launch(self.kernel, 1, (handle, *self.arguments), threads=1)


@dataclass(frozen=True)
class Conditional:
    """A single-body IF or WHILE: JetPack 6.2's CUDA 12.6 has no ELSE or SWITCH."""

    condition: int
    loops: bool
    body: tuple[Node, ...]


Action = Launch | StageGraph | SetCondition | Conditional


@dataclass(frozen=True)
class Node:
    action: Action
    after: tuple[int, ...]  # positions of earlier nodes in the same graph
