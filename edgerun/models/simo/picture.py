"""Drawing the demo's drive: the ego's cameras, everyone's points, the boxes, and the encoders that ran."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from edgerun.models.data.fleet import lidar2ego, shared_boxes
from edgerun.models.data.sample import box_corners, move_points
from edgerun.models.pictures import as_gif, as_png
from edgerun.models.simo.config import SimoConfig
from edgerun.models.simo.drive import FRAME_PERIOD_S, FRAMES_A_LEG, Moment
from edgerun.models.simo.sources import in_range

MIN_SCORE = 0.35
PANEL_INCHES = (3.1, 8.4)
FOUND, TRUTH, RAN, UNUSED = "#e8590c", "#212529", "#2b8a3e", "#e9ecef"
OWN_POINTS, SHARED_POINTS = "#868e96", "#74c0fc"
_LEGEND: dict[str, dict[str, Any]] = {
    "detected": {"fill": False, "edgecolor": FOUND},
    "true box": {"fill": False, "edgecolor": TRUTH, "linestyle": ":"},
    "ego's points": {"color": OWN_POINTS},
    "others' points": {"color": SHARED_POINTS},
    "ran": {"color": RAN},
    "did not run": {"color": UNUSED},
}


def _draw_camera(axes: Axes, moment: Moment, view: int, config: SimoConfig) -> None:
    height, width = config.camera_size
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], facecolor="black", aspect="equal")
    if moment.ran[1, 0]:
        axes.imshow(moment.scene[0].images[view, :, :, ::-1], extent=(0, width, height, 0))
    else:
        axes.text(0.5, 0.5, "no signal", color="white", size=8, ha="center", va="center", transform=axes.transAxes)


def _draw_ground(axes: Axes, moment: Moment, config: SimoConfig) -> None:
    """Forward is up, so the picture's axes are y, reversed, and x."""
    (low_x, low_y, _), (high_x, high_y, _) = config.range_low_m, config.range_high_m
    for slot, move in reversed(list(enumerate(lidar2ego(moment.scene)))):
        if moment.ran[0, slot]:
            points = in_range(move_points(moment.scene[slot].points, move), config)
            axes.scatter(points[:, 1], points[:, 0], 0.5, SHARED_POINTS if slot else OWN_POINTS, linewidths=0)
        # A vehicle beyond the range is marked at its edge.
        x_m, y_m = move[:2, 3].clip([low_x + 1, low_y + 1], [high_x - 1, high_y - 1])
        used = moment.outputs["used"][slot]
        disc = {"boxstyle": "circle,pad=0.12", "color": RAN if used else UNUSED}
        axes.text(y_m, x_m, str(slot), size=7, color="white" if used else TRUTH, ha="center", va="center", bbox=disc)
    detected = moment.outputs["boxes"][moment.outputs["scores"] > MIN_SCORE]
    for boxes, colour, style in ((detected, FOUND, "-"), (shared_boxes(moment.scene), TRUTH, ":")):
        outlines = list(box_corners(boxes)[:, :4, 1::-1])
        axes.add_collection(PolyCollection(outlines, facecolors="none", edgecolors=colour, linestyles=style))
    axes.set(xlim=(high_y, low_y), ylim=(low_x, high_x), xticks=[], yticks=[], aspect="equal")


def _draw_encoders(axes: Axes, moment: Moment) -> None:
    sensor, slot = np.indices(moment.ran.shape).reshape(2, -1)
    axes.scatter(slot, sensor, 130, list(np.where(moment.ran.flatten(), RAN, UNUSED)), marker="s")
    axes.set(xlim=(-0.5, slot[-1] + 0.5), ylim=(1.6, -0.6), frame_on=False)
    axes.set_xticks(range(slot[-1] + 1), ["ego", *map(str, range(1, slot[-1] + 1))], size=8)
    axes.set_yticks([0, 1], ["LiDAR", "camera"], size=8)
    axes.tick_params(length=0)


def _draw(panel: SubFigure, moment: Moment, config: SimoConfig) -> None:
    rows = -(-config.cameras // 2)
    margins: dict[str, Any] = {"left": 0.03, "right": 0.97, "top": 0.93, "bottom": 0.08, "hspace": 0.03, "wspace": 0.03}
    grid = panel.add_gridspec(rows + 2, 2, height_ratios=[*[1] * rows, 11.6, 1], **margins)
    for view in range(config.cameras):
        _draw_camera(panel.add_subplot(grid[divmod(view, 2)]), moment, view, config)
    _draw_ground(panel.add_subplot(grid[-2, :]), moment, config)
    _draw_encoders(panel.add_subplot(grid[-1, :].subgridspec(1, 6)[1:5]), moment)
    panel.text(0.5, 0.97, moment.leg.title, ha="center", size=10, weight="bold")
    panel.text(0.5, 0.945, f"budget {moment.leg.budget}, {1e3 * moment.gflops:.0f} MFLOPs", ha="center", size=9)


def _figure(moments: Sequence[Moment], config: SimoConfig) -> Figure:
    figure = Figure((PANEL_INCHES[0] * len(moments), PANEL_INCHES[1]), dpi=100)
    for panel, moment in zip(figure.subfigures(1, len(moments), squeeze=False)[0], moments, strict=True):
        _draw(panel, moment, config)
    handles = [Patch(label=label, **style) for label, style in _LEGEND.items()]
    columns, size = (len(handles), 9) if len(moments) > 1 else (3, 6.5)
    figure.legend(handles=handles, loc="lower center", ncols=columns, frameon=False, fontsize=size)
    return figure


def draw_picture(moments: Sequence[Moment], config: SimoConfig) -> bytes:
    """A PNG with the middle frame of each leg."""
    return as_png(_figure(moments[FRAMES_A_LEG // 2 :: FRAMES_A_LEG], config))


def draw_animation(moments: Sequence[Moment], config: SimoConfig) -> bytes:
    """A GIF of every frame, at half speed."""
    return as_gif((_figure([moment], config) for moment in moments), 2 * FRAME_PERIOD_S)
