"""Holds a bundle's files to its manifest and inside its folder. Each check raises ValueError with the first fault."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from edgerun.plan import Plan, Precision, Tensor
from edgerun.plan_check import check_plan, require, require_known
from edgerun.stage_file import read_stage_file

if TYPE_CHECKING:
    from edgerun.bundle import Manifest

MAX_BUNDLE_BYTES = 256 << 30
MAX_STAGE_BYTES = 64 << 20  # its weights are files of their own


def file_sizes(root: Path, folders: Sequence[str]) -> dict[str, int]:
    """Every file directly in these folders. A link could lead outside, and a pipe or a device might never end."""
    sizes: dict[str, int] = {}
    for folder in folders:
        refuse_link(root, folder)
        if (root / folder).is_dir():
            for entry in _entries(root / folder):
                name = f"{folder}/{entry.name}"
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:  # a build beside us has just renamed it
                    continue
                require(not stat.S_ISLNK(status.st_mode), _linked(name))
                if not stat.S_ISDIR(status.st_mode):
                    require(stat.S_ISREG(status.st_mode), f"{name} is not a plain file")
                    sizes[name] = status.st_size
    require(sum(sizes.values()) <= MAX_BUNDLE_BYTES, f"its files are over the limit of {MAX_BUNDLE_BYTES >> 30} GiB")
    return sizes


def refuse_link(root: Path, name: str) -> None:
    require(not (root / name).is_symlink(), _linked(name))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return list(entries)


def _linked(name: str) -> str:
    return f"{name} is a symbolic link, which a bundle may not hold (`cp -rL` makes a copy without)"


def check_manifest(manifest: Manifest, sizes: Mapping[str, int]) -> None:
    """The plan, and the size of every file that it or an example names."""
    plan = manifest.plan
    check_plan(plan)
    for name in manifest.checksums:
        require(name in sizes, f"{name} is missing")

    def require_arrays(arrays: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in arrays:
            require_known("file", [name], manifest.checksums)
            require(sizes[name] == tensor.size_bytes(), f"{name} has {sizes[name]} bytes, which is not a {tensor}")

    require_arrays((file, plan.tensors[name]) for name, file in plan.constants.items())
    require(manifest.examples, "it has no example")
    for example in manifest.examples:
        fits = example.inputs.keys() == plan.inputs.keys() and example.outputs.keys() == plan.outputs.keys()
        require(fits, "an example has other inputs or outputs than the plan")
        require_arrays((file, plan.tensors[plan.inputs[name]]) for name, file in example.inputs.items())
        require_arrays((file, plan.output_type(name)) for name, file in example.outputs.items())
    output_sizes = {tuple(port.size_bytes() for port in stage.outputs) for stage in plan.stages.values()}
    for names in manifest.stage_references.values():
        require_known("file", names, manifest.checksums)
        require(tuple(map(sizes.get, names)) in output_sizes, f"the references {', '.join(names)} fit no stage")
    for name in (name for stage in plan.stages.values() for name in stage.files.values()):
        require_known("file", [name], manifest.checksums)
        # ONNX Runtime picks its reader by the suffix.
        require(name.endswith(".onnx"), f"{name} is not an ONNX file")
        require(sizes[name] <= MAX_STAGE_BYTES, f"{name} is over the limit of {MAX_STAGE_BYTES >> 20} MiB")


def check_stage_files(root: Path, plan: Plan, listed: Mapping[str, str]) -> None:
    """Each stage has the ports that the plan gives it, and takes its weights from the `listed` files alone."""
    for stage in plan.stages.values():
        for precision, name in stage.files.items():
            try:
                found = read_stage_file((root / name).read_bytes())
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from error
            ports = _ports("in", stage.inputs, precision), _ports("out", stage.outputs, precision)
            require((found.inputs, found.outputs) == ports, f"{name} has other inputs or outputs than the plan states")
            folder = PurePosixPath(name).parent
            for weight in found.weight_files:
                require(f"{folder}/{weight}" in listed, f"{name} reads {weight!r:.100}, which is not in the bundle")


def _ports(prefix: str, ports: Sequence[Tensor], precision: Precision) -> dict[str, Tensor]:
    return {
        f"{prefix}{position}": Tensor(port.shape, "float16" if port.half and precision == "fp16" else port.dtype)
        for position, port in enumerate(ports)
    }
