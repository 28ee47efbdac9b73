"""`edgerun power`: what the governor's sensors read."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgerun.errors import InputError

if TYPE_CHECKING:
    from edgerun.power import Sample, Sensor

_COLUMNS = ("power_w", "temp_c", "gpu_mhz", "mode", "throttled")


def power(
    replay: Annotated[Path | None, typer.Option(metavar="LOG", help="A tegrastats log or nvidia-smi CSV.")] = None,
    sysfs_root: Annotated[Path | None, typer.Option(metavar="DIR", help="Read sysfs under DIR in place of /.")] = None,
    count: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after N samples.")] = None,
    sensor: Annotated[str, typer.Option(help="auto, sysfs, nvml or jetson-stats.")] = "auto",
    gpu: Annotated[int, typer.Option(min=0, help="The GPU, as nvidia-smi numbers them.")] = 0,
    interval_s: Annotated[float, typer.Option(min=0, max=3600, help="Seconds between live samples.")] = 0.5,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a sample.")] = False,
) -> None:
    """Show power, temperature, GPU clock and power mode, live or from a log."""
    from edgerun.power import open_sensor, read_log

    if replay is None:
        with closing(open_sensor(sensor, sysfs_root=sysfs_root, gpu=gpu)) as source:
            typer.echo(f"reading {source.name}", err=True)
            _show(islice(_live(source, interval_s), count), as_json)
    elif sysfs_root is not None or sensor != "auto":
        raise InputError("--replay reads a log, so it goes with neither --sysfs-root nor --sensor")
    else:
        _show(read_log(replay)[:count], as_json)


def _live(sensor: "Sensor", interval_s: float) -> Iterator["Sample"]:
    while True:
        yield sensor.read()
        time.sleep(interval_s)


def _show(samples: Iterable["Sample"], as_json: bool) -> None:
    if not as_json:
        typer.echo(_table_row(_COLUMNS))
    for sample in samples:
        values = {column: getattr(sample, column) for column in _COLUMNS}
        typer.echo(json.dumps(values) if as_json else _table_row(values.values()))


def _table_row(values: Iterable[object]) -> str:
    return " ".join(f"{_cell(value):>10}" for value in values)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.1f}"
    return "-" if value is None else str(value)
