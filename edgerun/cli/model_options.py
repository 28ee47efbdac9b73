"""The options and the output that the verbs for built-in models share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from edgerun.cli.common import print_json, print_table
from edgerun.cli.families import BUILT_IN_MODELS, Report, family_name
from edgerun.errors import InputError

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help=f"One of {', '.join(BUILT_IN_MODELS)}.")]
DataOption = Annotated[
    Path | None, typer.Option(help="A folder of your own data, as the model's page describes. Simulated if left out.")
]
WeightsOption = Annotated[
    str | None, typer.Option(help="A safetensors file, a tiny model's name for its packaged ones, or `random`.")
]
ConfigOption = Annotated[Path | None, typer.Option(help="A TOML file that changes the model's settings.")]
SeedOption = Annotated[int, typer.Option(min=0, help="Of the scenes and of all noise.")]


@contextmanager
def needing_extras(extras: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"this needs the package {error.name}; install edgerun[{extras}]") from error


def comma_list(text: str | None) -> list[str] | None:
    return None if text is None else list(dict.fromkeys(part.strip() for part in text.split(",")))


def refuse_unless_swan(model: str, **options: object) -> None:
    given = [name for name, value in options.items() if value]
    if given and not (model in BUILT_IN_MODELS and family_name(model) == "swan"):
        raise InputError(f"--{given[0].replace('_', '-')} is for swan and swan-tiny only")


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        print_json(report.result)
        return
    if report.heading:
        print(report.heading)
    if columns := report.columns:
        cells = [
            ["" if row[field] is None else format(row[field], style) for field, style in columns.values()]
            for row in report.rows
        ]
        print_table(list(columns), cells)
    for line in report.footer:
        print(line)
