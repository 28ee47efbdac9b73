"""The demos' figures as files."""

import io
from collections.abc import Iterable

from matplotlib.figure import Figure
from PIL import Image


def as_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()


def as_gif(figures: Iterable[Figure], period_s: float) -> bytes:
    first, *rest = (Image.open(io.BytesIO(as_png(figure))).convert("RGB") for figure in figures)
    content = io.BytesIO()
    first.save(content, "GIF", save_all=True, append_images=rest, duration=1e3 * period_s, loop=0)
    return content.getvalue()
