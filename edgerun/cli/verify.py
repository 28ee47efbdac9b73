"""`edgerun verify`"""

from dataclasses import asdict

from edgerun.cli import common
from edgerun.errors import CheckError


def verify(
    bundle: common.BundleArgument,
    engine: common.EngineOption = "auto",
    precision: common.PrecisionOption = "auto",
    dispatch: common.DispatchOption = "auto",
    device: common.DeviceOption = "auto",
    as_json: common.JsonOption = False,
) -> None:
    """Check every branch against its references, with routes forced, and then each example as a whole frame."""
    import edgerun
    from edgerun.runtime.verify import verify as verify_runtime

    with edgerun.load(
        bundle, engine=engine, precision=precision, dispatch=dispatch, device=device, progress=common.progress_bar
    ) as runtime:
        result = verify_runtime(runtime)
    if as_json:
        common.print_json(
            {"engine": runtime.engine, "precision": runtime.precision, "passed": not result.problem, **asdict(result)}
        )
    else:
        rows = [
            (
                stage.name,
                "NaN or infinity" if stage.not_finite else f"{stage.error:.1e}",
                stage.flipped or "",
                "ok" if stage.passed else "FAILED",
            )
            for stage in result.stages
        ]
        rows += [
            (
                f"example {frame.example}",
                "" if frame.error is None else f"{frame.error:.1e}",
                ", ".join(frame.flipped_gates) or frame.flipped or "",
                f"{frame.reordered} values in another order" if frame.reordered else "",
            )
            for frame in result.frames
        ]
        common.print_table(["Stage", "Relative error", "Flipped", ""], rows)
    if result.problem:
        raise CheckError(result.problem)
