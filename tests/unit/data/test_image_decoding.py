import io

import numpy as np
import PIL.Image
import pytest

from rayrl.errors import UserError
from rayrl.images import pixels_of, read_image

RAMP = np.linspace(0, 1, 12).reshape(3, 4)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_a_photo_with_a_mistyped_exif_tag_is_turned_upright():
    exif = PIL.Image.Exif()
    exif[0x010F], exif[0x0112] = "A camera", 6
    # The maker's name becomes the value of a tag that must be a number.
    broken = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")
    assert broken != exif.tobytes()
    stored = PIL.Image.new("RGB", (32, 16))
    stored.paste("white", (0, 0, 16, 16))
    image = read_image(saved(stored, "JPEG", exif=broken))
    upright = pixels_of(image).convert("L")
    assert (image.width, image.height) == upright.size == (16, 32)
    assert upright.getpixel((8, 4)) > 250 and upright.getpixel((8, 28)) < 5


@pytest.mark.parametrize(
    ("white", "dtype"), [(1, np.float32), (255, np.float32), (1023, np.uint16), (4095, np.uint16), (65535, np.int32)]
)
def test_deep_grey_is_scaled_to_its_own_white(white, dtype):
    values = (RAMP * white).astype(dtype)
    for given in (values, saved(PIL.Image.fromarray(values), "TIFF")):
        assert np.abs(np.asarray(pixels_of(read_image(given)))[..., 0] - RAMP * 255).max() <= 1


@pytest.mark.parametrize("values", [RAMP - 0.5, RAMP * 1000, RAMP * np.nan])
def test_floats_with_no_evident_black_and_white_are_refused(values):
    with pytest.raises(UserError, match="black and white are unknown"):
        read_image(saved(PIL.Image.fromarray(values.astype(np.float32)), "TIFF"))
