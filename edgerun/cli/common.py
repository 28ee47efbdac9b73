"""Options and output that the verbs share. Results go to stdout, progress to stderr."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

T = TypeVar("T")

BundleArgument = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A folder that `edgerun export` wrote.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
EngineOption = Annotated[str, typer.Option(help="auto, tensorrt, tensorrt-rtx, torch or onnxruntime.")]
PrecisionOption = Annotated[str, typer.Option(help="auto (fp16 on a GPU, fp32 on the CPU), fp32 or fp16.")]
DispatchOption = Annotated[str, typer.Option(help="auto, graph or host.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
StrictOption = Annotated[bool, typer.Option("--strict", help="Never build; fail if an engine is missing.")]
ProfileOption = Annotated[str | None, typer.Option(help="A TOML file, or orin-maxn, orin-50w, orin-30w or rtx4090.")]
RateOption = Annotated[float | None, typer.Option(help="Frames a second.")]
DeadlineOption = Annotated[float | None, typer.Option(help="From a frame's arrival; turns on the governor and guard.")]
PowerCapOption = Annotated[float | None, typer.Option(help="The mean power to stay under.")]
TempLimitOption = Annotated[float | None, typer.Option(help="The temperature to stay under.")]
InputsOption = Annotated[
    list[str] | None,
    typer.Option("--inputs", "-i", help="FILE.npz, a folder of them, NAME=FILE.npy or raw NAME=FILE.bin. Repeatable."),
]


def printable(text: str, *, lines: bool = False) -> str:
    """A model's names must not steer the terminal, so control characters are spelled out."""
    kept = "\n\t" if lines else ""
    return "".join(char if char.isprintable() or char in kept else ascii(char)[1:-1] for char in text)


def print_json(result: Any) -> None:
    print(json.dumps(_strict(result), indent=2, default=str))


def _strict(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))  # as Text, so that a name is never read as markup
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def progress_bar(items: Collection[T], description: str) -> Iterable[T]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(f"{description} ({len(items)})", markup=False)
        return items
    return track(items, description, console=console, transient=True)


def mebibytes(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.2f} MiB"
