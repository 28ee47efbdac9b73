"""Reads an image file as a viewer shows it. Needs Pillow, which running a bundle does not."""

from pathlib import Path

from PIL import Image, ImageOps

from edgerun.errors import InputError


def read_rgb(path: Path) -> Image.Image:
    """8-bit RGB, turned upright by its EXIF orientation, and white where it is transparent."""
    try:
        with Image.open(path) as image:
            # Pillow would clip these at 255, and nothing tells how many of the bits a camera used.
            if image.mode.startswith(("I", "F")):
                raise InputError(f"{path} has more than 8 bits a pixel; save it with 8")
            upright = ImageOps.exif_transpose(image)
            if image.has_transparency_data:
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            return upright.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error
