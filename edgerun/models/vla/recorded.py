"""Users' own drives: a folder each, with a `frames.csv` and its images. Labels come from where the vehicle went."""

import csv
import io
import math
from pathlib import Path

import numpy as np

from edgerun.errors import InputError
from edgerun.files import read_text
from edgerun.images import read_rgb
from edgerun.models.vla.config import WAYPOINT_PERIOD_S, VlaConfig
from edgerun.models.vla.drives import Drive
from edgerun.models.vla.trip import target_distances_m
from edgerun.models.vla.vehicle import to_ego
from edgerun.plan import Array

TABLE = "frames.csv"
_NUMBERS = ("time_s", "x_m", "y_m", "yaw_rad", "speed_m_s")
_FASTEST_M_S = 100.0
_MAX_TABLE_BYTES = 256 << 20


def read_drives(folder: Path, config: VlaConfig, count: int | None = None, least_frames: int = 1) -> list[Drive]:
    """The first `count` drives, in the order of their names. `folder` may also be one drive."""
    tables = [folder / TABLE] if (folder / TABLE).is_file() else sorted(folder.glob(f"*/{TABLE}"))
    if not tables:
        raise InputError(f"neither {folder} nor any folder in it holds a {TABLE}")
    return [_read_drive(table, config, least_frames) for table in tables[:count]]


def _read_drive(table: Path, config: VlaConfig, least_frames: int) -> Drive:
    numbers, images, explanations = _read_table(table, config)
    _check_units(table, numbers)
    # Logs count from far-away origins, which float32 cannot resolve.
    times_s, poses = numbers[:, 0] - numbers[0, 0], numbers[:, 1:4] - (*numbers[0, 1:3], 0)
    along_m = np.concatenate([[0], np.hypot(*np.diff(poses[:, :2], axis=0).T).cumsum()])
    route_m = config.route_spacing_m * np.arange(1, config.route_points + 1)
    later_s = WAYPOINT_PERIOD_S * np.arange(1, config.speed_points + 1)
    targets_m = np.array([target_distances_m(along, config.target_spacing_m) for along in along_m])
    labelled = (np.maximum(targets_m[:, 1], along_m + route_m[-1]) <= along_m[-1]) & (
        times_s + later_s[-1] <= times_s[-1]
    )
    if (count := int(labelled.sum())) < least_frames:
        raise InputError(
            f"{table} is too short: {count} frames, of {least_frames} needed, are followed by their route, targets and "
            f"{later_s[-1]:g} s of driving; it covers {along_m[-1]:.1f} m in {times_s[-1]:.1f} s"
        )

    def future(wanted: Array, known: Array) -> Array:
        points_m = np.stack([np.interp(wanted[:count], known, axis) for axis in poses[:, :2].T], -1)
        return np.stack([to_ego(points, pose) for points, pose in zip(points_m, poses, strict=False)])

    def image(frame: int) -> Array:
        return _read_image(images[frame], config.camera_size)

    image(0)
    readings = {
        "speed_m_s": numbers[:count, 4].astype(np.float32),
        "targets_m": future(targets_m, along_m),
        "pose": poses[:count].astype(np.float32),
        "time_ns": (times_s[:count] * 1e9).round().astype(np.int64),
    }
    plan = future(along_m[:, None] + route_m, along_m), future(times_s[:, None] + later_s, times_s)
    return Drive(readings, *plan, explanations[:count], image)


def _read_table(table: Path, config: VlaConfig) -> tuple[Array, list[Path], list[str]]:
    reader = csv.DictReader(
        io.StringIO(read_text(table, _MAX_TABLE_BYTES)), restval="", skipinitialspace=True, strict=True
    )
    try:
        rows, columns = [(reader.line_num, row) for row in reader if any(row.values())], list(reader.fieldnames or ())
    except csv.Error as error:
        raise InputError(f"cannot read {table} as CSV: {error}") from error
    if wrong := [name for name in ("image", *_NUMBERS) if columns.count(name) != 1]:
        raise InputError(f"{table} needs one column '{wrong[0]}', with commas between columns; it has {columns}")
    if unknown := [name for name in columns if name.strip().lower() == "explanation" and name != "explanation"]:
        raise InputError(f"{table}: the column {unknown[0]!r} must be spelled 'explanation'")
    if not rows:
        raise InputError(f"{table} has no frames")
    numbers: list[list[float]] = []
    for line, row in rows:
        try:
            numbers.append(_checked(row, numbers[-1] if numbers else None, table.parent))
            config.vocabulary.encode(row.get("explanation", ""))
        except (ValueError, OSError, InputError) as error:
            raise InputError(f"{table}, line {line}: {error}") from error
    images = [table.parent / row["image"] for _, row in rows]
    return np.array(numbers), images, [row.get("explanation", "") for _, row in rows]


def _checked(row: dict[str, str], previous: list[float] | None, folder: Path) -> list[float]:
    if None in row:
        raise ValueError("there are more cells than columns; put quotes around a cell that holds a comma")
    time_s, x_m, y_m, yaw_rad, _ = numbers = [float(row[name]) for name in _NUMBERS]
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"{', '.join(_NUMBERS)} must be finite, but are {numbers}")
    if abs(yaw_rad) > 2 * math.pi + 1e-3:
        raise ValueError(f"yaw_rad is {yaw_rad}; it must be in radians, within one turn")
    if previous and time_s <= previous[0]:
        raise ValueError(f"time_s must rise, but {time_s} follows {previous[0]}")
    if previous and math.dist((x_m, y_m), previous[1:3]) > _FASTEST_M_S * (time_s - previous[0]):
        raise ValueError(f"the position jumps, at over {_FASTEST_M_S:g} m/s")
    if not (folder / row["image"]).is_file():
        raise ValueError(f"there is no image {row['image']!r}")
    return numbers


def _check_units(table: Path, numbers: Array) -> None:
    """Kilometres an hour, milliseconds or a compass heading would give wrong labels without a sign."""
    middles = (numbers[1:, 4] + numbers[:-1, 4]) / 2 * np.diff(numbers[:, 0])
    reckoned_m = middles[:, None] * np.column_stack([np.cos(numbers[1:, 3]), np.sin(numbers[1:, 3])])
    moved_m = np.diff(numbers[:, 1:3], axis=0)
    if np.hypot(*(moved_m - reckoned_m).T).sum() > 0.5 * np.hypot(*moved_m.T).sum() + 1:
        raise InputError(
            f"{table}: the positions do not move at speed_m_s along yaw_rad; "
            "check the units, and that yaw is anticlockwise from x"
        )


def _read_image(path: Path, size: tuple[int, int]) -> Array:
    image = np.array(read_rgb(path))
    if image.shape[:2] != size:
        raise InputError(f"{path} is {[*image.shape[:2]]}, but camera_size is {[*size]}; set it with --config")
    return image
