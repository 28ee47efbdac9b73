"""`edgerun calibrate`"""

from dataclasses import asdict
from typing import Annotated

import typer

from edgerun.cli import common
from edgerun.errors import InputError


def calibrate(
    bundle: common.BundleArgument,
    inputs: common.InputsOption = None,
    rate_hz: common.RateOption = None,
    seconds: Annotated[float, typer.Option(help="How long each budget runs.")] = 4.0,
    profile: common.ProfileOption = None,
    engine: common.EngineOption = "auto",
    precision: common.PrecisionOption = "auto",
    dispatch: common.DispatchOption = "auto",
    device: common.DeviceOption = "auto",
    as_json: common.JsonOption = False,
) -> None:
    """Measure each stage and budget in this power mode, at the real frame rate, and keep that in the bundle."""
    import edgerun
    from edgerun.cli.frame_files import files_for_bundle
    from edgerun.runtime.api import chosen_precision, profile_settings

    settings = profile_settings(profile)
    rate_hz = settings.get("rate_hz") if rate_hz is None else rate_hz
    if rate_hz is None:
        raise InputError("give the real frame rate, by --rate-hz or --profile: idle time between frames lowers clocks")
    measured = edgerun.calibrate(
        bundle,
        files_for_bundle(bundle, inputs).frames() if inputs else (),
        rate_hz=rate_hz,
        seconds_per_budget=seconds,
        engine=engine,
        precision=chosen_precision(precision, settings),
        dispatch=dispatch,
        device=device,
        progress=common.progress_bar,
    )
    if as_json:
        common.print_json(asdict(measured))
        return
    setup = measured.setup
    print(f"{setup.device}, mode {setup.mode or 'unknown'}, at {rate_hz:g} Hz")
    common.print_table(
        ["Budget", "Median ms", "Mean W"],
        [
            (
                "-" if row.budget is None else row.budget,
                f"{row.latency_ms:.2f}",
                f"{row.power_w:.1f}" if row.power_w else "-",
            )
            for row in measured.budgets
        ],
    )
