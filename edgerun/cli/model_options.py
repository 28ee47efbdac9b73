"""What the verbs for built-in models share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from edgerun.errors import InputError

BUILT_IN_MODELS = ("swan", "swan-tiny")

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help=f"{' or '.join(BUILT_IN_MODELS)}.")]
DataOption = Annotated[
    Path | None, typer.Option(help="A nuScenes folder, or a folder with an info.json. Simulated streets if left out.")
]
WeightsOption = Annotated[str | None, typer.Option(help="A safetensors file, `swan-tiny` (packaged) or `random`.")]
ConfigOption = Annotated[Path | None, typer.Option(help="A TOML file of settings: cameras, range, classes.")]
SeedOption = Annotated[int, typer.Option(min=0, help="Of the scenes and of all noise.")]


@contextmanager
def needing_extras(extras: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"this needs the package {error.name}; install edgerun[{extras}]") from error


def comma_list(text: str) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in text.split(",")))


def built_in_recipe(
    name: str, weights: str | None, config: Path | None, inputs: Sequence[str], budgets_ms: Sequence[float]
) -> dict[str, Any]:
    """The arguments of `edgerun.export`, less the path."""
    from edgerun.cli.frame_files import read_frame_files

    with needing_extras("train"):
        from edgerun.models.swan.exporting import export_arguments
        from edgerun.models.swan.loading import load_swan

    files = read_frame_files(inputs, {})
    examples = [files.frame(position) for position in range(len(files))] if inputs else []
    return export_arguments(load_swan(name, weights, config), examples, budgets_ms)
