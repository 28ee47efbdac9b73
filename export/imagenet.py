"""What the two image recipes share: photographs in, ImageNet labels out."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import edgerun
from edgerun.cli.common import progress_bar
from edgerun.images import read_rgb

SIDE_PIXELS = 224


def read_photograph(path: Path) -> np.ndarray[Any, Any]:
    """The centre square as uint8 RGB, (1, 224, 224, 3), upright whatever the camera's orientation."""
    return np.array(ImageOps.fit(read_rgb(path), (SIDE_PIXELS, SIDE_PIXELS), Image.Resampling.BICUBIC))[None]


def generated_photograph() -> np.ndarray[Any, Any]:
    """A stand-in with a photograph's smoothness and range, for when no real one is given."""
    coarse = np.random.default_rng(0).integers(0, 256, (14, 14, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((SIDE_PIXELS, SIDE_PIXELS), Image.Resampling.BICUBIC))[None]


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("images", nargs="*", type=Path, help="image files; a generated pattern if there are none")
    arguments.add_argument("--bundle", type=Path, help="the bundle to use; it is exported first if it does not exist")
    arguments.add_argument("--engine", default="auto")
    arguments.add_argument("--precision", default="auto")
    return arguments


def classify(
    options: argparse.Namespace,
    recipe: Callable[[], dict[str, Any]],
    labels: Callable[[], Sequence[str]],
    run: Callable[[edgerun.Runtime, np.ndarray[Any, Any]], edgerun.Frame],
) -> None:
    try:
        images = {str(path): read_photograph(path) for path in options.images} or {"pattern": generated_photograph()}
        with tempfile.TemporaryDirectory() as folder:
            bundle = options.bundle or Path(folder) / "model.edgerun"
            if not bundle.exists():
                arguments = recipe()
                arguments["inputs"] = [{**arguments["inputs"], "image": image} for image in [*images.values()][:8]]
                edgerun.export(path=bundle, progress=progress_bar, **arguments)
            with edgerun.load(
                bundle, engine=options.engine, precision=options.precision, progress=progress_bar
            ) as runtime:
                print(runtime, file=sys.stderr)
                names = labels()
                for name, image in images.items():
                    print(f"{name}: {_describe(run(runtime, image), names)}")
    except edgerun.EdgerunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _describe(frame: edgerun.Frame, labels: Sequence[str]) -> str:
    logits = frame.outputs["logits"][0]
    confidence = 1 / np.exp(logits - logits.max()).sum()
    gates = f"{sum(frame.route.values())} of {len(frame.route)} gates open"
    return f"{labels[logits.argmax()]} ({confidence:.0%}), {gates}, {frame.latency_ms:.1f} ms"
