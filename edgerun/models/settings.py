"""A model's settings, a frozen dataclass, as a user's file or a weights file changes them."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from edgerun.errors import InputError
from edgerun.files import read_text

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")


def check_ranges(config: object, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Raises ValueError, as `check_rules` does. A setting that `ranges` lacks is a count, and so at least 1."""
    for name, setting in vars(config).items():
        low, high = ranges.get(name, (1, math.inf))
        rows = setting if isinstance(setting, tuple) else (setting,)
        values = [value for row in rows for value in (row if isinstance(row, tuple) else (row,))]
        if not values or not all(isinstance(value, str) or low <= value <= high for value in values):
            raise ValueError(f"{name} must hold values from {low} to {high}, but is {setting}")


def check_rules(rules: Mapping[str, object]) -> None:
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(rule)


def among(kind: str, chosen: Sequence[str], offered: Collection[str]) -> Sequence[str]:
    if unknown := [choice for choice in chosen if choice not in offered]:
        raise InputError(f"there is no {kind} '{unknown[0]}'; they are {', '.join(offered)}")
    return chosen


def changed_config(config: Config, changes: dict[str, Any], source: object) -> Config:
    settings = asdict(config)
    if changes == json.loads(json.dumps(settings)):
        return config
    import msgspec  # only here, so that the GPU check runs the packaged models without it

    if unknown := changes.keys() - settings.keys():
        raise InputError(f"{source}: unknown field `{min(unknown)}`")
    try:
        return msgspec.convert(settings | changes, type(config))
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {error}") from error


def read_config(path: Path, base: Config) -> Config:
    """`base` with the settings of a TOML file."""
    import msgspec

    try:
        changes = msgspec.toml.decode(read_text(path))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    return changed_config(base, changes, path)
