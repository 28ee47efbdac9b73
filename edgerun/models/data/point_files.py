"""Raw point files, which say nothing about their own layout."""

from pathlib import Path

import numpy as np

from edgerun.errors import InputError
from edgerun.plan import Array

LAYOUTS = ((5, "float32"), (4, "float32"), (5, "float16"), (4, "float16"))
MAX_RANGE_M = 1000.0
MAX_STRAY_SHARE = 0.01


def read_points(path: Path, columns: int = 5, dtype: str = "float32") -> Array:
    """The rows of a file of x, y, z, intensity and perhaps a ring or a time lag, as float32."""
    if (columns, dtype) not in LAYOUTS:
        raise InputError(f"a point file has 4 or 5 columns of float16 or float32, not {columns!r} of {dtype!r}")
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if fault := _fault(content, columns, dtype):
        fitting = [
            f"; it fits {layout[0]} columns of {layout[1]}" for layout in LAYOUTS if not _fault(content, *layout)
        ]
        raise InputError(f"{path} is not {columns} columns of {dtype}: {fault}{''.join(fitting[:1])}")
    return np.frombuffer(content, dtype).reshape(-1, columns).astype(np.float32)


def _fault(content: bytes, columns: int, dtype: str) -> str | None:
    row_bytes = columns * np.dtype(dtype).itemsize
    if len(content) % row_bytes:
        return f"its {len(content)} bytes are not a whole number of {row_bytes}-byte points"
    rows = np.frombuffer(content, dtype).reshape(-1, columns)
    # NaN and infinity are how drivers mark a ray that did not return, so they are no sign of a wrong layout.
    rows = rows[np.isfinite(rows).all(1)]
    strays = {
        f"lie beyond {MAX_RANGE_M:.0f} m": (np.abs(rows[:, :3]) > MAX_RANGE_M).any(1),
        "have a negative intensity": rows[:, 3] < 0,
    }
    for symptom, stray in strays.items():
        if stray.sum() > MAX_STRAY_SHARE * len(rows):
            return f"{stray.mean():.0%} of its points {symptom}"
    return None


def with_time_lag(points: Array, lag_s: float = 0.0) -> Array:
    """One sweep in the five columns that the models take. Any fifth column gives way to the lag."""
    return np.column_stack([points[:, :4], np.full(len(points), lag_s, np.float32)])
