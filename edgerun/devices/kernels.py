"""edgerun's own CUDA kernels: their source, and the launches that serve a copy, a fill or a kernel stage."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgerun.errors import EngineError, first_line
from edgerun.plan import Precision, Stage

# These four mirror the sources.
BLOCK_THREADS = 256
_TILE_ITEMS = 2048
_CHUNK_BYTES = 16
_SPAN_ROWS = 16
_MAX_BLOCKS = 4096  # elementwise kernels stride over the rest

_SOURCE_FOLDER = Path(__file__).parent.parent / "kernels"


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    arguments: tuple[int, ...]
    threads: int = BLOCK_THREADS


def source(conditions: bool = True) -> str:
    """A driver without conditional nodes cannot link the kernels that set them."""
    paths = [_SOURCE_FOLDER / "common.cuh", *sorted(_SOURCE_FOLDER.glob("*.cu"))]
    return "\n".join(path.read_text(encoding="utf-8") for path in paths if conditions or path.stem != "conditions")


def compile_cubin(architecture: str, conditions: bool = True) -> bytes:
    """A cubin and not PTX, which a driver older than NVRTC would refuse. Needs no GPU."""
    try:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(source(conditions).encode(), b"edgerun.cu", 0, [], [])
    except (ImportError, OSError, RuntimeError) as error:
        raise EngineError(f"NVRTC is missing ({first_line(error)}); install edgerun[cuda12] or [cuda13]") from error

    def fetched(get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        buffer = bytearray(get_size(program)[1])
        get(program, buffer)
        return bytes(buffer)

    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetched(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
            raise EngineError(f"cannot compile the kernels for {architecture}: {log}")
        return fetched(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _elementwise(kernel: str, count: int, *arguments: int) -> Launch:
    return Launch(kernel, min(max(math.ceil(count / BLOCK_THREADS), 1), _MAX_BLOCKS), (*arguments, count))


def chunk_count(size_bytes: int) -> int:
    return math.ceil(size_bytes / _CHUNK_BYTES)


def copy(target: int, origin: int, size_bytes: int) -> Launch:
    return _elementwise("copy_chunks", chunk_count(size_bytes), target, origin)


def fill(target: int, size_bytes: int, pattern: int = 0) -> Launch:
    """`pattern` is 64 bits."""
    return _elementwise("fill_chunks", chunk_count(size_bytes), target, pattern)


def stamp_clock(target: int) -> Launch:
    return Launch("stamp_clock", 1, (target,), threads=1)


def _lines(stage: Stage) -> tuple[int, int, int]:
    """A prefix sum's length, stride and number of tiles."""
    shape = stage.inputs[0].shape
    outer, length, stride = shape if len(shape) == 3 else (1, *shape, 1)
    return length, stride, outer * stride * math.ceil(length / _TILE_ITEMS)


def scratch_bytes(stage: Stage) -> int:
    assert stage.kernel is not None
    return 0 if stage.kernel.name == "scatter" else 8 * _lines(stage)[2]


def stage_launches(
    stage: Stage, precision: Precision, inputs: Sequence[int], outputs: Sequence[int], scratch: int
) -> list[Launch]:
    assert stage.kernel is not None
    options = stage.kernel.options
    if stage.kernel.name == "scatter":
        table, updates = stage.outputs[0], stage.inputs[-1]
        if "fill_bits" in options:
            repeats = 1 if table.dtype == "int64" else (1 << 32) + 1
            start = [fill(outputs[0], table.size_bytes(), int(options["fill_bits"]) * repeats)]
        else:
            start = [] if outputs[0] == inputs[0] else [copy(outputs[0], inputs[0], table.size_bytes(precision))]
        (length, width), addresses = updates.shape, (outputs[0], *inputs[-2:])
        if stage.kernel.overwrites_rows:
            kernel = f"overwrite_{table.numpy_dtype(precision).itemsize}_bytes"
            return [*start, _elementwise(kernel, length * width, *addresses, width)]
        kernel = f"scatter_{options['reduction']}_{updates.numpy_dtype(precision)}"
        return [*start, _elementwise(kernel, math.ceil(length / _SPAN_ROWS) * width, *addresses, width, length)]

    length, stride, tile_count = _lines(stage)
    dtype, line = stage.inputs[0].dtype, (length, stride, int(options.get("reverse", 0)))
    totals = Launch(f"tile_totals_{dtype}", tile_count, (inputs[0], scratch, *line))
    if stage.kernel.name == "compact":
        return [totals, Launch("compact", tile_count, (inputs[0], scratch, *outputs, length))]
    sums = Launch(f"prefix_sum_{dtype}", tile_count, (inputs[0], scratch, *outputs, *line, int(options["exclusive"])))
    return [totals, sums] if length > _TILE_ITEMS else [sums]
