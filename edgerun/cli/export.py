"""`edgerun export`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from edgerun.cli.common import InputsOption, JsonOption, mebibytes, print_json, progress_bar
from edgerun.cli.families import BUILT_IN_MODELS, ExportRequest, family_of
from edgerun.cli.model_options import needing_extras, refuse_unless_swan
from edgerun.errors import InputError


def export(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="An .onnx file, a recipe .py, or a built-in model.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle to write.")],
    inputs: InputsOption = None,
    weights: Annotated[str | None, typer.Option(help="Passed to the recipe or built-in model.")] = None,
    config: Annotated[Path | None, typer.Option(help="Passed to the recipe or built-in model.")] = None,
    budgets: Annotated[str | None, typer.Option(help="Values of the input `budget`, cheapest first: 4,8,16.")] = None,
    budgets_ms: Annotated[str | None, typer.Option(help="SWAN's budgets, in ms of layers: 5,10.")] = None,
    state: Annotated[list[str] | None, typer.Option(help="INPUT=OUTPUT: memory across frames. Repeatable.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Compile a model into a bundle."""
    import edgerun
    from edgerun.cli.frame_files import read_frame_files
    from edgerun.cli.inspect import describe

    export_model = edgerun.export
    for_recipe = {name: value for name, value in (("weights", weights), ("config", config)) if value is not None}
    types = {}
    refuse_unless_swan(source, budgets_ms=budgets_ms)
    if source in BUILT_IN_MODELS:
        if budgets or state:
            raise InputError(f"{source} sets its own budgets and state; --budgets-ms gives SWAN budgets in time")
        files = read_frame_files(inputs or [], {})
        examples = files.frames() if inputs else []
        request = ExportRequest(source, weights, config, examples, _parse_budgets(budgets_ms) if budgets_ms else [])
        with needing_extras("train"):
            arguments = family_of(source).export_arguments(request)
        inputs = None
    elif source.lower().endswith(".py"):
        arguments = _run_recipe(Path(source), for_recipe)
    elif not source.lower().endswith(".onnx"):
        raise InputError(f"{source} is neither an .onnx file nor a recipe .py, nor one of {', '.join(BUILT_IN_MODELS)}")
    elif for_recipe or not inputs:
        raise InputError("an ONNX file takes --inputs, with real example data, and neither --weights nor --config")
    else:
        from edgerun.compiler.onnx_file import declared_types, read_onnx

        arguments = {"model": source}
        if any(argument.lower().endswith(".bin") for argument in inputs):
            types = declared_types(read_onnx(Path(source)))
    if inputs:
        files = read_frame_files(inputs, types)
        arguments["inputs"] = files.frames()
    if budgets:
        arguments["budgets"] = _parse_budgets(budgets)
    if state:
        arguments["state"] = {name: source for name, _, source in (pair.partition("=") for pair in state)}
    if "inputs" not in arguments:
        raise InputError(f"{source} gives no example inputs; pass --inputs")
    export_model(path=output, progress=progress_bar, **arguments)

    summary = describe(output)
    if as_json:
        print_json(summary)
    else:
        counts = f"{len(summary['stages'])} stages, {summary['engine_count']} engines, {len(summary['gates'])} gates"
        print(f"{output}: {counts}, {mebibytes(summary['weight_bytes'])} of weights")


def _run_recipe(path: Path, options: dict[str, Any]) -> dict[str, Any]:
    """A recipe is a Python file whose `recipe()` returns the arguments of `edgerun.export`, less the path."""
    import importlib.util
    import inspect
    import sys

    if not path.is_file():
        raise InputError(f"there is no recipe at {path}")
    # As when Python runs the file: it may import its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    spec = importlib.util.spec_from_file_location("edgerun_recipe", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{path} needs the package {error.name}; edgerun's own recipes need edgerun[recipes]"
        ) from error
    if not callable(recipe := getattr(module, "recipe", None)):
        raise InputError(f"{path} has no function recipe() that returns the arguments of edgerun.export")
    try:
        inspect.signature(recipe).bind(**options)
    except TypeError as error:
        raise InputError(f"the options do not fit recipe() in {path}: {error}") from error
    arguments = recipe(**options)
    if not isinstance(arguments, dict) or "model" not in arguments:
        raise InputError(
            f"recipe() in {path} must return a dict with `model` and the other arguments of edgerun.export"
        )
    return arguments


def _parse_budgets(text: str) -> list[float]:
    try:
        return [float(part) if "." in part else int(part) for part in text.split(",")]
    except ValueError as error:
        raise InputError(f"--budgets takes numbers with commas between them, not '{text}'") from error
