"""`edgerun bench`"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from edgerun.cli import common
from edgerun.errors import CheckError, InputError


def bench(
    bundle: common.BundleArgument,
    inputs: common.InputsOption = None,
    iterations: Annotated[int | None, typer.Option(help="Frames to time at each budget.")] = None,
    duration_s: Annotated[float | None, typer.Option(help="Seconds at each budget. Neither: 3 s, 10 frames.")] = None,
    warmup_ms: Annotated[float, typer.Option(help="Untimed frames before each budget.")] = 200.0,
    rate_hz: Annotated[float | None, typer.Option(help="Pace the frames; else they run back to back.")] = None,
    budget: Annotated[list[float] | None, typer.Option(help="Repeatable. Else the runtime's choice.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Time every budget in turn.")] = False,
    deadline_ms: common.DeadlineOption = None,
    max_misses: Annotated[int, typer.Option(min=0, help="Deadline misses that still exit 0.")] = 0,
    power_cap_w: common.PowerCapOption = None,
    temp_limit_c: common.TempLimitOption = None,
    governor: Annotated[bool, typer.Option(help="Steer by the limits, or only check them.")] = True,
    profile: common.ProfileOption = None,
    stages: Annotated[bool, typer.Option("--stages", help="Also time each stage alone.")] = False,
    report: Annotated[Path | None, typer.Option(help="FILE.html: a self-contained report.")] = None,
    trace: Annotated[Path | None, typer.Option(help="FILE.json: a trace for Perfetto.")] = None,
    sysfs_root: Annotated[Path | None, typer.Option(metavar="DIR", help="Read sensors under DIR, not /.")] = None,
    engine: common.EngineOption = "auto",
    precision: common.PrecisionOption = "auto",
    dispatch: common.DispatchOption = "auto",
    device: common.DeviceOption = "auto",
    strict: common.StrictOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Measure latency, deadline misses, energy and memory. Exits 1 when a stated limit is broken."""
    from edgerun.bench import Schedule, benchmark, html_report, perfetto_trace, summarise
    from edgerun.cli.frame_files import files_for_bundle
    from edgerun.files import write_atomically
    from edgerun.power import Limits, open_sensor
    from edgerun.runtime.api import chosen_limits, chosen_precision, profile_settings

    _check_output("--report", report, ".html", bundle)
    _check_output("--trace", trace, ".json", bundle)
    if sweep and budget:
        raise InputError("--sweep times every budget, so leave --budget out")
    settings = profile_settings(profile)
    given = {"deadline_ms": deadline_ms, "power_cap_w": power_cap_w, "temp_limit_c": temp_limit_c, "rate_hz": rate_hz}
    limits = Limits(**chosen_limits(given, settings))
    schedule = Schedule(iterations, duration_s, warmup_ms, limits.rate_hz)
    run = benchmark(
        bundle,
        # Read ahead, so that no frame waits for the disk.
        files_for_bundle(bundle, inputs).frames(None if duration_s else iterations) if inputs else (),
        schedule,
        budgets=None if sweep else budget or (),
        limits=limits,
        governed=governor,
        time_stages=stages,
        open_sensor=partial(open_sensor, sysfs_root=sysfs_root) if sysfs_root else None,
        progress=common.progress_bar,
        engine=engine,
        precision=chosen_precision(precision, settings),
        dispatch=dispatch,
        device=device,
        strict=strict,
    )
    summary = summarise(run, max_misses)
    # First, so that a disk that is full does not lose the figures.
    (common.print_json if as_json else _print_tables)(summary)
    if report:
        write_atomically(report, html_report(run, summary).encode(errors="replace"))
    if trace:
        write_atomically(trace, json.dumps(perfetto_trace(run)).encode())
    if summary["broken_limits"]:
        raise CheckError("; ".join(summary["broken_limits"]))


def _check_output(option: str, path: Path | None, suffix: str, bundle: Path) -> None:
    if path and (path.suffix != suffix or not path.parent.is_dir() or path.is_dir()):
        raise InputError(f"{option} must name a {suffix} file in a folder that exists, not {path}")
    if path and path.resolve().is_relative_to(bundle.resolve()):
        raise InputError(f"{option} names a file inside the bundle; choose another folder")


def _print_tables(summary: dict[str, Any]) -> None:
    from edgerun.bench.tables import headline, tables

    print(headline(summary))
    if summary["inputs"] == "examples":
        print("These are the bundle's examples. What is skipped depends on the data, so give real frames by --inputs.")
    for table in tables(summary):
        print()
        common.print_table(table.columns, table.rows)
        if table.note:
            print(table.note)
