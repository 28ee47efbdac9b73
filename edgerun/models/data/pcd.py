"""Point clouds in the PCD format, as text or as plain binary."""

import io
from pathlib import Path

import numpy as np

from edgerun.errors import InputError
from edgerun.files import read_bytes
from edgerun.plan import Array

MAX_BYTES = 1 << 28
_MAX_HEADER_LINES = 100


def read_pcd(path: Path) -> Array:
    """(P, 4) float32: x, y, z and an intensity from 0 to 1, which is a field of that name or the red of `rgb`."""
    try:
        rows = _rows(io.BytesIO(read_bytes(path, MAX_BYTES)))
        if "intensity" in (rows.dtype.names or ()):
            intensity = rows["intensity"]
        else:
            intensity = (np.ascontiguousarray(rows["rgb"]).view(np.uint32) >> 16 & 255) / 255
        if (intensity > 1).any():
            raise ValueError("its intensities must be from 0 to 1")
        return np.column_stack([rows["x"], rows["y"], rows["z"], intensity]).astype(np.float32)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except KeyError as error:
        raise InputError(f"{path} is not a PCD file: its header has no {error}") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot read {path} as a PCD file: {error}") from error


def _rows(file: io.BytesIO) -> Array:
    header: dict[str, list[str]] = {}
    for _ in range(_MAX_HEADER_LINES):
        key, *values = file.readline().decode("utf-8-sig", "replace").split() or [""]
        header[key] = values
        if key == "DATA":
            break
    (form,), (count,) = header["DATA"], map(int, header["POINTS"])
    if set(header.get("COUNT", ["1"])) != {"1"}:
        raise ValueError("a field has more than one value")
    types = [f"<{kind.lower()}{size}" for kind, size in zip(header["TYPE"], header["SIZE"], strict=True)]
    layout = np.dtype(list(zip(header["FIELDS"], types, strict=True)))
    if form not in ("ascii", "binary"):
        raise ValueError(f"its data is {form}; save it as ascii or binary")
    rows = np.loadtxt(file, layout, ndmin=1) if form == "ascii" and count else np.frombuffer(file.read(), layout, count)
    if len(rows) != count:
        raise ValueError(f"it has {len(rows)} points, but its header says {count}")
    return rows
