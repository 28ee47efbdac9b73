"""`edgerun inspect`"""

from pathlib import Path
from typing import Any

from edgerun.cli.common import BundleArgument, JsonOption, mebibytes, print_json, print_table, printable


def inspect(bundle: BundleArgument, as_json: JsonOption = False) -> None:
    """Show a bundle's inputs, outputs, stages, gates, engines, calibrations and memory."""
    summary = describe(bundle)
    if as_json:
        print_json(summary)
        return
    ports = [
        (side, port["name"], f"{port['dtype']}{port['shape']}", port["note"])
        for side in ("inputs", "outputs")
        for port in summary[side]
    ]
    print_table(["", "Name", "Type", ""], ports)
    print()
    print_table(
        ["Stage", "Runs under", "Engine", "Multiply-adds"],
        [
            (stage["name"], " / ".join(stage["under"]), _engine_note(stage), f"{stage['multiply_adds']:,}")
            for stage in summary["stages"]
        ],
    )
    print(f"\nGates: {len(summary['gates'])}. Engines: {summary['engine_count']}. Built: {len(summary['built'])}.")
    if summary["budgets"]:
        print(f"Budgets: {', '.join(map(str, summary['budgets']))}.")
    print(printable(f"Calibrations: {', '.join(summary['calibrations']) or 'none'}."))
    arenas = ", ".join(f"{mebibytes(size)} in {precision}" for precision, size in summary["arena_bytes"].items())
    print(f"Weights: {mebibytes(summary['weight_bytes'])}. Arena: {arenas}. Lanes: {summary['lanes']}.")


def _engine_note(stage: dict[str, Any]) -> str:
    if stage["kernel"]:
        return f"{stage['kernel']} kernel"
    return "its own" if stage["engine"] == stage["name"] else f"as {stage['engine']}"


def describe(path: Path) -> dict[str, Any]:
    from edgerun import memory
    from edgerun.bundle import CALIBRATION_FOLDER, ENGINE_FOLDER, WEIGHT_FOLDER, open_bundle
    from edgerun.plan import If, Run, While, walk

    bundle = open_bundle(path)
    plan = bundle.plan
    controls = [step for step in walk(plan.steps) if isinstance(step, If | While)]
    under = {run.name: ["new persistent input"] for run in plan.setup_steps}
    gates = []
    for control in controls:
        kind = control.kind if isinstance(control, If) else "loop"
        label = {"arm": f"={getattr(control, 'label', '')}", "else": " closed"}.get(kind, "")
        if kind != "else":
            gates.append({"name": control.name + label, "kind": kind, "optional": getattr(control, "optional", False)})
        for run in walk(control.body):
            if isinstance(run, Run):
                under.setdefault(run.name, []).append(control.name + label)
    notes = {
        **dict.fromkeys(plan.persistent, "persistent"),
        **dict.fromkeys(plan.row_counts, "takes fewer rows"),
        **{output: f"feeds the state {name}" for name, output in plan.state.items()},
    }

    def ports(types: dict[str, Any]) -> list[dict[str, Any]]:
        return [
            {"name": name, "dtype": kind.dtype, "shape": list(kind.shape), "note": notes.get(name, "")}
            for name, kind in types.items()
        ]

    def stage_row(run: Run) -> dict[str, Any]:
        stage = plan.stages[run.stage]
        return {
            "name": run.name,
            "engine": run.stage,
            "kernel": stage.kernel and stage.kernel.name,
            "under": under.get(run.name, []),
            "multiply_adds": stage.multiply_adds,
            "files": stage.files,
        }

    order = memory.schedule(plan)
    weights = [name for name in bundle.manifest.checksums if name.startswith(WEIGHT_FOLDER)]
    return {
        "inputs": ports(plan.given_inputs),
        "outputs": ports({name: plan.output_type(name) for name in plan.outputs}),
        "budgets": plan.budgets,
        "stages": [stage_row(run) for run in walk(plan.steps) if isinstance(run, Run)],
        "gates": gates,
        "engine_count": sum(stage.kernel is None for stage in plan.stages.values()),
        "built": sorted(file.name for file in (bundle.path / ENGINE_FOLDER).glob("*.engine")),
        "calibrations": sorted(file.stem for file in (bundle.path / CALIBRATION_FOLDER).glob("[!.]*.json")),
        "weight_bytes": sum(bundle.file(name).stat().st_size for name in weights),
        "arena_bytes": {
            precision: memory.plan_arena(plan, order, precision).size_bytes for precision in ("fp32", "fp16")
        },
        "lanes": len(set(order.lanes)),
    }
