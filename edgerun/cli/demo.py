"""`edgerun demo`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from edgerun.cli import common, model_options
from edgerun.cli.families import FAMILIES, family_name, family_of
from edgerun.errors import InputError


def demo(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help=f"One of {', '.join(FAMILIES)}.")] = "swan",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .png picture or a .gif. NAME-demo.png if left out.")
    ] = None,
    seed: model_options.SeedOption = 0,
    engine: common.EngineOption = "auto",
    as_json: common.JsonOption = False,
) -> None:
    """Export a trained tiny model, drive it through a simulated scene, and draw the drive."""
    from edgerun.files import write_atomically

    output = output or Path(f"{family_name(name)}-demo.png")
    if output.suffix.lower() not in (".png", ".gif") or output.is_dir():
        raise InputError(f"--output must name a .png or a .gif file, not {output}")
    with model_options.needing_extras("recipes" if family_name(name) == "vla" else "export"):
        picture, report = family_of(name).demo(output.suffix.lower() == ".gif", seed, engine)
    write_atomically(output, picture)
    report = replace(report, result={"picture": output, **report.result}, footer=[*report.footer, f"wrote {output}"])
    model_options.print_report(report, as_json)
