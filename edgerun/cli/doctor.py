"""`edgerun doctor`"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Annotated

import typer

from edgerun.cli.common import JsonOption, print_json, print_table
from edgerun.errors import EdgerunError, EngineError


def doctor(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Also build a TensorRT engine and run it inside an IF node.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Tell what works on this machine, what is missing, and how to mend it."""
    from edgerun.backends import ENGINES

    checks: dict[str, Callable[[], str]] = {
        "run on the CPU": _cpu,
        "export": _export,
        "GPU": _gpu,
        "graph dispatch": _graph_dispatch,
        "kernels": _kernels,
        **{f"engine {name}": partial(_gpu_engine, name) for name in ENGINES},
        "auto": _auto,
        "sensors": _sensors,
        "C library": _c_library,
        **({"self-test": _self_test} if self_test else {}),
    }
    rows = []
    for name, check in checks.items():
        try:
            rows.append({"check": name, "ok": True, "detail": check()})
        except EdgerunError as error:
            rows.append({"check": name, "ok": False, "detail": str(error)})
    if as_json:
        print_json({"checks": rows})
    else:
        print_table(
            ["Check", "Works", "Detail"], [(row["check"], "yes" if row["ok"] else "no", row["detail"]) for row in rows]
        )
    if not rows[0]["ok"] or (self_test and not rows[-1]["ok"]):
        raise typer.Exit(1)


def _versions(*packages: str) -> dict[str, str]:
    from importlib import metadata

    return {name: found.version for name in packages for found in metadata.distributions(name=name)}


def _cpu() -> str:
    from edgerun.backends import engine_class

    if len(_versions("onnxruntime", "onnxruntime-gpu")) > 1:
        raise EngineError(
            "onnxruntime and onnxruntime-gpu overwrite each other; "
            "run `pip uninstall onnxruntime onnxruntime-gpu`, then install one"
        )
    return engine_class("onnxruntime").probe("cpu")


def _export() -> str:
    needed = ("torch", "onnx", "onnx-ir", "onnxscript")
    found = _versions(*needed)
    if missing := [name for name in needed if name not in found]:
        raise EngineError(f"{', '.join(missing)} missing; install edgerun[export] (a device does not need it)")
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _gpu() -> str:
    from edgerun.devices import open_gpu

    with closing(open_gpu()) as gpu:
        return f"{gpu.name}, {gpu.architecture}, {gpu.multiprocessor_count} multiprocessors, CUDA {gpu.cuda_version}"


def _graph_dispatch() -> str:
    from edgerun.devices import open_gpu

    with closing(open_gpu()) as gpu:
        from edgerun.devices.cuda_graph import require_conditional_nodes

        require_conditional_nodes(gpu)
    return "the driver has conditional nodes"


def _kernels() -> str:
    from edgerun.devices import kernels, open_gpu

    try:
        with closing(open_gpu()) as gpu:
            architecture = gpu.architecture
    except EngineError:
        architecture = "sm_87"
    kernels.compile_cubin(architecture)
    return f"they compile for {architecture}"


def _gpu_engine(name: str) -> str:
    from edgerun.backends import engine_class

    library = engine_class(name).probe("cuda")
    try:
        _gpu()
    except EngineError as error:
        raise EngineError(f"{library} is installed, but has no GPU to run on") from error
    return library


def _auto() -> str:
    from edgerun.runtime.choice import choices

    choice = next(choices("auto", "auto", "auto", []))
    return f"{choice.engine.name}, {choice.precision}, on the {'CPU' if choice.gpu_index is None else 'GPU'}"


def _sensors() -> str:
    from edgerun.power import open_sensor

    with closing(open_sensor()) as sensor:
        sample = sensor.read()
    if sample.power_w is None:
        raise EngineError(f"{sensor.name} reads a temperature but no power, so a power cap cannot be held")
    if sample.mode is None and sensor.name == "sysfs":
        raise EngineError(
            "sysfs reads power, but the power mode is unknown; in a container, add "
            "`-v /etc/nvpmodel.conf:/etc/nvpmodel.conf:ro -v /var/lib/nvpmodel:/var/lib/nvpmodel:ro`"
        )
    return f"{sensor.name}: {sample.power_w:.1f} W in mode {sample.mode or 'unknown'}"


def _c_library() -> str:
    from edgerun.capi.library import default_library, is_current, toolchain

    library = default_library()
    return str(library.path) if is_current(library) else f"`edgerun config` can build it, with {toolchain()}"


def _self_test() -> str:
    from edgerun.runtime.self_test import self_test

    return self_test()
