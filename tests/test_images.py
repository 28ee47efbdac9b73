import numpy as np
import pytest
from PIL import Image

from edgerun import InputError
from edgerun.images import read_rgb

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = PIXELS[..., 0]
# What a camera stores for each EXIF orientation of an upright picture.
STORED = {
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def read(tmp_path, image, name="a.png", **options):
    image.save(tmp_path / name, **options)
    return np.asarray(read_rgb(tmp_path / name))


@pytest.mark.parametrize("orientation", STORED)
def test_a_turned_image_is_read_upright(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    np.testing.assert_array_equal(read(tmp_path, Image.fromarray(STORED[orientation]), exif=exif), PIXELS)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA"])
def test_grey_palette_and_opaque_images_give_their_colours(mode, tmp_path):
    np.testing.assert_array_equal(read(tmp_path, Image.fromarray(GREY).convert(mode)), np.dstack([GREY] * 3))


def test_what_is_transparent_is_white(tmp_path):
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)
    found = read(tmp_path, Image.fromarray(np.dstack([PIXELS, alpha])))
    np.testing.assert_array_equal(found, np.where(alpha[..., None], PIXELS, 255))


@pytest.mark.parametrize(("dtype", "name"), [("uint16", "a.png"), ("uint16", "a.tiff"), ("float32", "a.tiff")])
def test_deep_images_are_refused_and_not_clipped(dtype, name, tmp_path):
    with pytest.raises(InputError, match="more than 8 bits"):
        read(tmp_path, Image.fromarray(GREY.astype(dtype) * 257), name)


def test_a_file_cut_short_is_refused(tmp_path):
    read(tmp_path, Image.fromarray(PIXELS))
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:60])
    with pytest.raises(InputError, match="cannot read the image"):
        read_rgb(tmp_path / "a.png")
