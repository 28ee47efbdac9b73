"""`edgerun demo`"""

import logging
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from edgerun.cli import common, model_options
from edgerun.errors import InputError

_log = logging.getLogger("edgerun")


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png picture or a .gif.")] = Path("swan-demo.png"),
    seed: model_options.SeedOption = 0,
    engine: common.EngineOption = "auto",
    as_json: common.JsonOption = False,
) -> None:
    """Export the trained swan-tiny, drive it down a simulated street, partly under the governor, and draw it."""
    if output.suffix.lower() not in (".png", ".gif") or output.is_dir():
        raise InputError(f"--output must name a .png or a .gif file, not {output}")
    from edgerun.files import write_atomically

    with model_options.needing_extras("export"):
        from edgerun.models.swan.drive import LEGS, drive
        from edgerun.models.swan.exporting import export_swan
        from edgerun.models.swan.loading import load_swan
        from edgerun.models.swan.picture import draw_animation, draw_picture

    model = load_swan("swan-tiny")
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder) / "swan-tiny.edgerun"
        _log.info("exporting swan-tiny")
        export_swan(model, bundle, progress=common.progress_bar)
        moments, governed = drive(bundle, model.config, seed, engine)
    animated = output.suffix.lower() == ".gif"
    write_atomically(
        output, draw_animation(moments, model.config) if animated else draw_picture(moments, model.config, governed)
    )
    misses = sum(frame.latency_ms > governed.deadline_ms for frame in governed.frames)
    governor = {"deadline_ms": round(governed.deadline_ms, 1), "frames": len(governed.frames), "misses": misses}

    legs = []
    for leg in LEGS:
        own = [moment for moment in moments if moment.leg == leg]
        legs.append(
            {
                "leg": leg.title,
                "budget": leg.budget,
                "layers": round(statistics.fmean(moment.ran.sum() for moment in own), 1),
                "mflops": round(1e3 * statistics.fmean(moment.gflops for moment in own)),
                "latency_ms": round(statistics.median(moment.latency_ms for moment in own), 2),
            }
        )
    if as_json:
        common.print_json({"picture": output, "legs": legs, "governor": governor})
    else:
        common.print_table(["Leg", "Budget", "Layers", "MFLOPs", "Median ms"], [[*leg.values()] for leg in legs])
        print(
            "Under the governor, {misses} of {frames} frames missed a deadline of {deadline_ms} ms.".format(**governor)
        )
        print(f"wrote {output}")
