"""Drawing the demo's drive: the camera, the planned route, the sentence and the layers that ran."""

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from edgerun.models.data.simulation import LIDAR_HEIGHT_M
from edgerun.models.pictures import as_gif, as_png
from edgerun.models.vla.demo import Moment
from edgerun.models.vla.driver import OBSTACLE, STRAIGHT, TURN
from edgerun.models.vla.trip import camera_rig
from edgerun.models.vla.vehicle import PERIOD_S
from edgerun.plan import Array

PANELS = 4
PANEL_INCHES = (3.8, 2.2)
TIMELINE_INCHES = 3.6
ROUTE, RAN, UNUSED, INK = "#ff922b", "#2b8a3e", "#e9ecef", "#495057"
_SHADES = {STRAIGHT: "white", TURN: "#a5d8ff", OBSTACLE: "#ffd8a8"}


def _stretches(moments: Sequence[Moment]) -> list[tuple[str, list[int]]]:
    runs = itertools.groupby(range(len(moments)), lambda index: moments[index].situation)
    return [(situation, list(frames)) for situation, frames in runs]


def _draw_moment(panel: SubFigure, moment: Moment, index: int) -> None:
    camera, layers = panel.subplots(
        2, 1, height_ratios=[5, 1], gridspec_kw={"left": 0.02, "right": 0.98, "top": 0.76, "bottom": 0.04, "hspace": 0}
    )
    height, width, _ = moment.inputs["image"].shape
    camera.imshow(moment.inputs["image"], extent=(0, width, height, 0))
    projection: Array = camera_rig((height, width)).lidar2img[0, :3]
    pixels = moment.route_m @ projection[:, :2].T + projection[:, 2:] @ (-LIDAR_HEIGHT_M, 1)
    camera.plot(*(pixels[:, :2] / pixels[:, 2:].clip(0.5)).T, "o-", color=ROUTE, markersize=3)
    camera.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    layers.scatter(range(len(moment.ran)), 0 * moment.ran, 150, list(np.where(moment.ran, RAN, UNUSED)), marker="s")
    layers.set_axis_off()
    panel.text(0.5, 0.89, f"“{moment.sentence}”", ha="center", size=11, weight="bold")
    work = f"{moment.ran.sum()} of {len(moment.ran)} layers"
    panel.text(
        0.5, 0.79, f"{index * PERIOD_S:.1f} s, {moment.inputs['speed_m_s']:.1f} m/s, {work}", ha="center", size=9
    )


def _draw_timeline(strip: SubFigure, moments: Sequence[Moment], shown: Sequence[int]) -> None:
    axes: Sequence[Axes] = strip.subplots(
        3, 1, sharex=True, gridspec_kw={"left": 0.05, "right": 0.99, "top": 0.88, "bottom": 0.13, "hspace": 0.12}
    )
    speeds, counts, layers = axes
    times_s, ran = PERIOD_S * np.arange(len(moments) + 1), np.array([moment.ran for moment in moments])
    for lines in (speeds, counts):
        for situation, frames in _stretches(moments):
            lines.axvspan(times_s[frames[0]], times_s[frames[-1] + 1], color=_SHADES[situation], linewidth=0)
        for index in shown:
            lines.axvline(times_s[index] + PERIOD_S / 2, color=INK, linestyle=":")
    speeds.plot(times_s[:-1], [moment.inputs["speed_m_s"] for moment in moments], color=INK)
    counts.stairs(ran.sum(1), times_s, baseline=None, color=RAN, linewidth=1.5)
    layers.pcolormesh(times_s, np.arange(ran.shape[1] + 1) - 0.5, ran.T, cmap=ListedColormap([UNUSED, RAN]), vmin=0)
    speeds.set(ylabel="m/s")
    counts.set(ylabel="layers run", ylim=(0, ran.shape[1] + 1))
    layers.set(ylabel="layer", xlabel="seconds", xlim=(0, times_s[-1]))
    labels = {"planned route": ROUTE, "layer ran": RAN, "turn": _SHADES[TURN], "obstacle": _SHADES[OBSTACLE]}
    handles = [Patch(label=label, color=colour) for label, colour in labels.items()]
    strip.legend(handles=handles, loc="upper center", ncols=len(handles), frameon=False, fontsize=9)


def draw_picture(moments: Sequence[Moment]) -> bytes:
    """A PNG with the middle of the longest stretches, of every situation first, and the whole drive below."""
    longest = sorted(_stretches(moments), key=lambda stretch: -len(stretch[1]))
    earlier = [sum(other == situation for other, _ in longest[:rank]) for rank, (situation, _) in enumerate(longest)]
    stretches = [longest[rank][1] for rank in np.argsort(earlier, kind="stable")[:PANELS]]
    shown = sorted(frames[len(frames) // 2] for frames in stretches)
    heights = [PANEL_INCHES[1], TIMELINE_INCHES]
    figure = Figure((PANEL_INCHES[0] * PANELS, sum(heights)), dpi=100)
    panels, strip = figure.subfigures(2, 1, squeeze=False, height_ratios=heights)[:, 0]
    for panel, index in zip(panels.subfigures(1, len(shown), squeeze=False)[0], shown, strict=True):
        _draw_moment(panel, moments[index], index)
    _draw_timeline(strip, moments, shown)
    return as_png(figure)


def draw_animation(moments: Sequence[Moment]) -> bytes:
    """A GIF of every frame."""

    def drawn(index: int) -> Figure:
        figure = Figure(PANEL_INCHES, dpi=100)
        _draw_moment(figure.add_subfigure(figure.add_gridspec()[0]), moments[index], index)
        return figure

    return as_gif(map(drawn, range(len(moments))), PERIOD_S)
