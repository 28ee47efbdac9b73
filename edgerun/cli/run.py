"""`edgerun run`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from edgerun.cli import common
from edgerun.errors import CheckError, InputError


def run(
    bundle: common.BundleArgument,
    inputs: common.InputsOption = None,
    outputs: Annotated[
        Path | None, typer.Option("--outputs", "-o", help="FILE.npz; a folder of frames is stacked.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(help="One of the bundle's budgets; else the governor's choice.")
    ] = None,
    engine: common.EngineOption = "auto",
    precision: common.PrecisionOption = "auto",
    dispatch: common.DispatchOption = "auto",
    device: common.DeviceOption = "auto",
    profile: common.ProfileOption = None,
    deadline_ms: common.DeadlineOption = None,
    power_cap_w: common.PowerCapOption = None,
    temp_limit_c: common.TempLimitOption = None,
    record: Annotated[Path | None, typer.Option(help="FILE.jsonl: a line for each frame.")] = None,
    strict: common.StrictOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Run one frame, or a folder of frames in order."""
    import numpy as np

    import edgerun
    from edgerun.cli.frame_files import files_for_bundle

    if outputs and (outputs.suffix != ".npz" or not outputs.parent.is_dir() or outputs.is_dir()):
        raise InputError(f"--outputs must name an .npz file in a folder that exists, not {outputs}")
    if record and record.suffix != ".jsonl":
        raise InputError(f"--record must name a .jsonl file, not {record}")
    # Before loading, which may build for minutes.
    files = files_for_bundle(bundle, inputs or [])
    sources = [*files.folder_files, *(Path(argument) for argument in inputs or [] if Path(argument).is_file())]
    if outputs and outputs.exists() and any(outputs.samefile(source) for source in sources):
        raise InputError(f"--outputs would overwrite the input {outputs}; choose another file")
    frames = []
    with edgerun.load(
        bundle,
        engine=engine,
        precision=precision,
        dispatch=dispatch,
        device=device,
        strict=strict,
        profile=profile,
        deadline_ms=deadline_ms,
        power_cap_w=power_cap_w,
        temp_limit_c=temp_limit_c,
        record=record,
        progress=common.progress_bar,
    ) as runtime:
        for position in range(len(files)):
            try:
                frames.append(runtime.run(files.frame(position), budget=budget, copy=outputs is not None))
            except (CheckError, InputError) as error:
                if not files.folder_files:
                    raise
                raise type(error)(f"{files.folder_files[position]}: {error}") from error
    if outputs:
        stacked = {name: np.stack([frame.outputs[name] for frame in frames]) for name in runtime.outputs}
        _save(outputs, stacked if files.folder_files else frames[0].outputs)

    if as_json:
        rows = [{name: value for name, value in vars(frame).items() if name != "outputs"} for frame in frames]
        choice = {name: getattr(runtime, name) for name in ("engine", "precision", "dispatch", "device", "reasons")}
        common.print_json({**choice, "frames": rows})
        return
    names = [path.name for path in files.folder_files] or ["frame"]
    for name, frame in zip(names, frames, strict=True):
        route = ", ".join(f"{gate}={value}" for gate, value in frame.route.items())
        at_budget = f", budget {frame.budget}" if runtime.budgets else ""
        print(common.printable(f"{name}: {frame.latency_ms:.2f} ms{at_budget}" + (f"; {route}" if route else "")))


def _save(path: Path, arrays: dict[str, Any]) -> None:
    import zipfile

    import numpy as np

    from edgerun.files import replacing

    # Not np.savez, whose own keywords would collide with an output named `file`.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
