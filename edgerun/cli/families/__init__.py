"""What `export`, `train`, `eval` and `demo` need from a built-in model: one module a family, imported on use."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from edgerun.errors import InputError

if TYPE_CHECKING:
    from edgerun.models.training_job import Losses, TrainingJob
    from edgerun.plan import Array

FAMILIES = ("swan", "vla", "simo")
BUILT_IN_MODELS = tuple(family + size for family in FAMILIES for size in ("", "-tiny"))


@dataclass(frozen=True)
class ExportRequest:
    name: str
    weights: str | None
    config: Path | None
    examples: Sequence[Mapping[str, Array]]  # empty: the family makes its own
    budgets_ms: Sequence[float]  # SWAN only


@dataclass(frozen=True)
class EvalRequest:
    """What is None is the family's default."""

    name: str
    data: Path | None
    weights: str | None
    config: Path | None
    scenes: int | None
    seed: int
    methods: list[str] | None
    conditions: list[str] | None
    budgets: list[str] | None
    engine: str
    save_frames: Path | None  # these three are SWAN's only
    predictions: Path | None
    submission: Path | None


@dataclass(frozen=True)
class Report:
    """A verb's result: `result` with --json, and otherwise a heading, a table and some last lines."""

    result: dict[str, Any]
    heading: str = ""
    columns: Mapping[str, tuple[str, str]] | None = None  # heading -> a row's field and its format
    rows: Sequence[Mapping[str, Any]] = ()
    footer: Sequence[str] = ()


class Family(Protocol):
    def export_arguments(self, request: ExportRequest) -> dict[str, Any]:
        """The arguments of `edgerun.export`, less the path."""

    def train(self, job: TrainingJob) -> Losses | None: ...

    def evaluate(self, request: EvalRequest) -> Report: ...

    def demo(self, animated: bool, seed: int, engine: str) -> tuple[bytes, Report]:
        """A GIF or a PNG of the tiny model's drive. It does not need the `train` extra."""


def family_name(model: str) -> str:
    if model not in BUILT_IN_MODELS:
        raise InputError(f"there is no model named '{model}'; choose from {', '.join(BUILT_IN_MODELS)}")
    return model.removesuffix("-tiny")


def family_of(model: str) -> Family:
    return cast(Family, importlib.import_module(f"{__name__}.{family_name(model)}"))
