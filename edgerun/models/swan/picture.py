"""Drawing the demo's drive: cameras, bird's-eye view, boxes, kept tokens and the layers that ran."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from edgerun.models.data.sample import box_corners
from edgerun.models.pictures import as_gif, as_png
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.drive import FRAME_PERIOD_S, FRAMES_A_LEG, Governed, Moment
from edgerun.models.swan.layer_names import LIDAR_LAYERS
from edgerun.plan import Array

MIN_SCORE = 0.35
PANEL_INCHES = (3.1, 5.6)
GOVERNOR_INCHES = 2.4
FOUND, TRUTH, KEPT, RAN, SKIPPED, UNUSED = "#e8590c", "#495057", "#a5d8ff", "#2b8a3e", "#ffd43b", "#e9ecef"
_LEGEND: dict[str, dict[str, Any]] = {
    "detected": {"fill": False, "edgecolor": FOUND},
    "true box": {"fill": False, "edgecolor": TRUTH, "linestyle": ":"},
    "token kept": {"color": KEPT},
    "layer ran": {"color": RAN},
    "chosen, then skipped": {"color": SKIPPED},
    "not chosen": {"color": UNUSED},
}
_EDGES = np.array([edge for i in range(4) for edge in ((i, (i + 1) % 4), (4 + i, 4 + (i + 1) % 4), (i, i + 4))])
_NEAR_M = 0.5


def _detected(moment: Moment) -> Array:
    boxes: Array = moment.outputs["boxes"][moment.outputs["valid"] & (moment.outputs["scores"] > MIN_SCORE)]
    return boxes


def _draw_camera(axes: Axes, moment: Moment, view: int, config: SwanConfig) -> None:
    height, width = config.camera_size
    top = height - config.input_size[0] * width / config.input_size[1]
    axes.set(xlim=(0, width), ylim=(height, top), xticks=[], yticks=[], facecolor="black", aspect="equal")
    if not moment.leg.has_camera:
        axes.text(0.5, 0.5, "no signal", color="white", size=8, ha="center", va="center", transform=axes.transAxes)
        return
    axes.imshow(moment.sample.images[view, :, :, ::-1], extent=(0, width, height, 0))
    kept = moment.outputs["kept"][config.lidar_tokens :].reshape(-1, *config.view_size)[view]
    rows, columns = np.nonzero(kept)
    token_px = width / config.view_size[1]
    axes.scatter(
        (columns + 0.5) * token_px, top + (rows + 0.5) * token_px, 7, KEPT, marker="s", linewidths=0.3, ec="black"
    )
    projection = moment.sample.lidar2img[view]
    edges = (box_corners(_detected(moment)) @ projection[:3, :3].T + projection[:3, 3])[:, _EDGES].reshape(-1, 2, 3)
    edges = edges[(edges[..., 2] > _NEAR_M).all(1)]
    axes.add_collection(LineCollection(list(edges[..., :2] / edges[..., 2:]), colors=FOUND, linewidths=0.6))


def _draw_ground(axes: Axes, moment: Moment, config: SwanConfig) -> None:
    """Forward is up, so the picture's axes are y, reversed, and x."""
    (low_x, low_y, _), (high_x, high_y, _) = config.range_low_m, config.range_high_m
    kept = moment.outputs["kept"][: config.lidar_tokens].reshape(config.bev_size)
    axes.imshow(kept.T[..., None] * to_rgba(KEPT), origin="lower", extent=(low_y, high_y, low_x, high_x))
    axes.scatter(moment.sample.points[:, 1], moment.sample.points[:, 0], 0.5, "#868e96", linewidths=0)
    for boxes, colour, style in ((moment.sample.boxes, TRUTH, ":"), (_detected(moment), FOUND, "-")):
        outlines = list(box_corners(boxes)[:, :4, 1::-1])
        axes.add_collection(PolyCollection(outlines, facecolors="none", edgecolors=colour, linestyles=style))
    axes.plot(0, 0, "k^")
    axes.set(xlim=(high_y, low_y), ylim=(low_x, high_x), xticks=[], yticks=[])


def _draw_layers(axes: Axes, moment: Moment) -> None:
    colours = np.where(moment.ran, RAN, np.where(moment.outputs["selected"], SKIPPED, UNUSED))
    slots = np.arange(len(colours))
    is_camera = slots >= LIDAR_LAYERS
    axes.scatter(slots - LIDAR_LAYERS * is_camera, is_camera, 130, list(colours), marker="s")
    axes.set(ylim=(1.6, -0.6), xticks=[], frame_on=False)
    axes.set_yticks([0, 1], ["LiDAR", "camera"], size=8)
    axes.tick_params(length=0)


def _draw(panel: SubFigure, moment: Moment, config: SwanConfig) -> None:
    camera_rows = -(-config.cameras // 2)
    grid = panel.add_gridspec(
        camera_rows + 2,
        2,
        height_ratios=[*[1] * camera_rows, 5.6, 1],
        left=0.03,
        right=0.97,
        top=0.89,
        bottom=0.08,
        hspace=0.06,
        wspace=0.03,
    )
    for view in range(config.cameras):
        _draw_camera(panel.add_subplot(grid[divmod(view, 2)]), moment, view, config)
    _draw_ground(panel.add_subplot(grid[-2, :]), moment, config)
    _draw_layers(panel.add_subplot(grid[-1, :].subgridspec(1, 6)[1:]), moment)
    work = f"{moment.ran.sum()} layers, {moment.outputs['kept'].mean():.0%} of tokens, {1e3 * moment.gflops:.0f} MFLOPs"
    panel.text(0.5, 0.95, f"{moment.leg.title}, budget {moment.leg.budget}", ha="center", size=10, weight="bold")
    panel.text(0.5, 0.91, work, ha="center", size=9)


def _draw_governor(strip: SubFigure, governed: Governed) -> None:
    times, budgets = strip.subplots(
        1, 2, gridspec_kw={"left": 0.04, "right": 0.99, "top": 0.84, "bottom": 0.2, "wspace": 0.1}
    )
    numbers, frames = np.arange(len(governed.frames)), governed.frames
    times.fill_between(numbers, governed.delays_ms, color=UNUSED, label="added delay")
    times.plot([frame.latency_ms for frame in frames], color=RAN, label="arrival to boxes")
    times.axhline(governed.deadline_ms, color=FOUND, label="deadline")
    times.set(ylabel="ms", ylim=(0, 1.45 * governed.deadline_ms))
    budgets.step(numbers, [frame.budget or 0 for frame in frames], color=TRUTH, where="mid", label="budget")
    budgets.bar(numbers, [len(frame.cut) for frame in frames], 1, color=FOUND, label="layers cut by the guard")
    budgets.set(ylim=(0, 22), yticks=[0, 4, 8, 12, 16])
    for axes in (times, budgets):
        axes.set(xlabel="frame", xlim=(0, len(frames) - 1))
        axes.legend(loc="upper center", ncols=3, frameon=False, fontsize=9)
    strip.suptitle("Then frames start to arrive late, and the governor picks the budget", size=10, weight="bold")


def _figure(moments: Sequence[Moment], config: SwanConfig, governed: Governed | None = None) -> Figure:
    heights = [PANEL_INCHES[1], *([GOVERNOR_INCHES] if governed else [])]
    figure = Figure((PANEL_INCHES[0] * len(moments), sum(heights)), dpi=100)
    panels, *strip = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    if governed:
        _draw_governor(strip[0], governed)
    for panel, moment in zip(panels.subfigures(1, len(moments), squeeze=False)[0], moments, strict=True):
        _draw(panel, moment, config)
    handles = [Patch(label=label, **style) for label, style in _LEGEND.items()]
    columns, size = (len(handles), 9) if len(moments) > 1 else (3, 6.5)
    panels.legend(handles=handles, loc="lower center", ncols=columns, frameon=False, fontsize=size)
    return figure


def draw_picture(moments: Sequence[Moment], config: SwanConfig, governed: Governed) -> bytes:
    """A PNG with the middle frame of each leg, and the governed stretch below."""
    return as_png(_figure(moments[FRAMES_A_LEG // 2 :: FRAMES_A_LEG], config, governed))


def draw_animation(moments: Sequence[Moment], config: SwanConfig) -> bytes:
    """A GIF of every frame."""
    return as_gif((_figure([moment], config) for moment in moments), FRAME_PERIOD_S)
