"""`edgerun build`"""

from dataclasses import asdict

from edgerun.cli.common import (
    BundleArgument,
    DeviceOption,
    EngineOption,
    JsonOption,
    PrecisionOption,
    ProfileOption,
    print_json,
    printable,
    progress_bar,
)


def build(
    bundle: BundleArgument,
    engine: EngineOption = "auto",
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
    profile: ProfileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Build the engines that a bundle lacks for this device, and check them."""
    import edgerun
    from edgerun.runtime.api import chosen_precision, profile_settings

    precision = chosen_precision(precision, profile_settings(profile))
    report = edgerun.build(bundle, engine=engine, precision=precision, device=device, progress=progress_bar)
    if as_json:
        print_json(asdict(report))
        return
    counts = f"{len(report.built)} built, {len(report.reused)} up to date"
    print(f"{report.engine}, {report.precision}: {counts if report.built or report.reused else 'nothing to store'}")
    for reason in report.reasons:
        print(f"  {printable(reason)}")
    if report.device is None:
        print("Not checked: there is no GPU to run them. Run `edgerun verify` on the device.")
    else:
        worst = max((result.error for result in report.checked), default=0)
        print(
            f"{len(report.checked)} stages match their references on {report.device} (worst relative error {worst:.2g})"
        )
