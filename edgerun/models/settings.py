"""A model's settings, a frozen dataclass, as a user's file or a weights file changes them."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from edgerun.errors import InputError
from edgerun.files import read_text

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")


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
