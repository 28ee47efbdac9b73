"""A CUDA graph as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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


class SmallCopy(NamedTuple):
    target: int
    source: int
    size_bytes: int


class IfSetting(NamedTuple):
    """The kernel's struct of this name, with a condition's number in the place of its handle."""

    condition: int
    predicate: int
    wanted: bool
    runs: int
    choice: int
    label: int


@dataclass(frozen=True)
class CopyAndSet:
    """One kernel for many small jobs, each of which would cost a launch: first the copies, then the settings."""

    copies: tuple[SmallCopy, ...] = ()
    settings: tuple[IfSetting, ...] = ()


@dataclass(frozen=True)
class Conditional:
    """A single-body IF or WHILE: JetPack 6.2's CUDA 12.6 has no ELSE or SWITCH."""

    condition: int
    loops: bool
    body: tuple[Node, ...]


Action = Launch | StageGraph | SetCondition | CopyAndSet | Conditional


@dataclass(frozen=True)
class Node:
    action: Action
    after: tuple[int, ...]  # positions of earlier nodes in the same graph


def chain(actions: Sequence[Action]) -> tuple[Node, ...]:
    return tuple(Node(action, (position - 1,) if position else ()) for position, action in enumerate(actions))
