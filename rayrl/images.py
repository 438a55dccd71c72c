"""Converts images from the forms in which people hold them to `Image` records, and those to pixels.

In a message, `PLACE` stands in the text wherever an image is, and the key `images` has the images in order.
"""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
from PIL import ExifTags

from rayrl.errors import UserError
from rayrl.records import Image, Messages
from rayrl.storage import is_file, is_url, path_of, read

PLACE = "\ufdd0"  # Unicode keeps it for a program's own use
TAG = "<image>"  # what people write there
PART_TYPES = ("image", "image_url", "input_image")
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
THUMBNAIL = (320, 320)

_BASE64 = re.compile(r"data:[\w/+.;=-]*,|(?=(?:iVBORw0K|/9j/|UklGR|R0lGOD)[\w+/=\s]{32})")  # a URI, or a file's start
_KEYS = ("bytes", "image", "image_url", "url", "path", "base64")
_TURNS = {  # by EXIF orientation
    2: PIL.Image.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Image.Transpose.ROTATE_180,
    4: PIL.Image.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Image.Transpose.TRANSPOSE,
    6: PIL.Image.Transpose.ROTATE_270,
    7: PIL.Image.Transpose.TRANSVERSE,
    8: PIL.Image.Transpose.ROTATE_90,
}
_DEPTHS = (8, 10, 12, 14, 16)  # bits that a file of 16 or 32 may really use


def unwrapped(given: Any) -> Any:
    """Returns the image in a message's part, or in a dict of `datasets` or verl;
    None for a part that is only a placeholder."""
    while isinstance(given, Mapping):
        given = next((given[key] for key in _KEYS if given.get(key) is not None), None)
    return given


def read_image(given: Any, max_pixels: int | None = None, folder: str = "") -> Image:
    """Reads a PIL image, an array, bytes, base64, a URL or a path,
    which may start from `folder`, and checks that it decodes."""
    given = unwrapped(given)
    name = f"the image {str(given)!r:.80}" if isinstance(given, str | os.PathLike) else "an image"
    try:
        given = PIL.Image.fromarray(given) if isinstance(given, np.ndarray) else given
        if isinstance(given, PIL.Image.Image):
            _check_size(given.size, max_pixels, name)
            (pixels := _upright_rgb(given)).save(file := io.BytesIO(), "PNG", compress_level=1)
            return Image(file.getvalue(), *pixels.size)
        data = given.data if isinstance(given, Image) else _bytes_of(given, folder)
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            pixels = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        _check_size(size := pixels.size, max_pixels, name)
        is_turned = pixels.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8) and pixels.format != "TIFF"
        pixels.draft(None, (1, 1))  # a JPEG is then read whole, but not drawn at its size
        pixels.load()
        if pixels.mode.startswith(("I", "F")):
            _in_8_bits(pixels)
    except UserError:
        raise
    except PIL.UnidentifiedImageError:
        raise UserError(f"{name} is broken, or in none of the formats {', '.join(FORMATS)}") from None
    except (OSError, ValueError, TypeError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise UserError(f"{name} cannot be read: {str(error).rstrip('.')}") from None
    return Image(data, *(size[::-1] if is_turned else size))


def read_unless_stored(given: Any) -> Image | str:
    """Reads an image, but leaves an object store's URL for the rollout actor to read:
    an episode's worker lacks the store's keys."""
    found = unwrapped(given)
    return found if isinstance(found, str) and re.match(r"(?!https?:|file:)\w+://", found) else read_image(found)


def pixels_of(image: Image) -> PIL.Image.Image:
    return _upright_rgb(PIL.Image.open(io.BytesIO(image.data)))


def thumbnail(image: Image) -> str:
    """Returns a small copy of an image as a `data:` URI."""
    pixels = pixels_of(image)
    pixels.thumbnail(THUMBNAIL)
    pixels.save(file := io.BytesIO(), "WEBP")
    return _as_uri(file.getvalue())


def images_in(messages: Messages) -> tuple[Any, ...]:
    return tuple(image for message in messages if PLACE in message["content"] for image in message.get("images", ()))


def as_written(messages: Messages) -> Messages:
    """Returns the messages as rewards and logs get them: text alone, with a tag where each image was."""
    return [
        {key: value for key, value in m.items() if key != "images"} | {"content": m["content"].replace(PLACE, TAG)}
        if PLACE in m["content"]
        else m
        for m in messages
    ]


def as_parts(messages: Messages, images: Sequence[Image]) -> Messages:
    """Converts what `as_written` gave to the content parts that OpenAI's API takes."""
    urls = (_as_uri(image.data) for image in images)

    def parts(content: str) -> Iterator[dict[str, Any]]:
        for piece in filter(None, re.split(f"({TAG})", content)):
            url = next(urls, None) if piece == TAG else None
            yield {"type": "image_url", "image_url": {"url": url}} if url else {"type": "text", "text": piece}

    return [m | {"content": list(parts(m["content"]))} if TAG in m["content"] else m for m in messages]


def _as_uri(data: bytes) -> str:
    return f"data:{PIL.Image.open(io.BytesIO(data)).get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


def _bytes_of(given: Any, folder: str) -> bytes:
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"it is of the type {type(given).__name__}, and no PIL image, bytes or path")
    text = os.fspath(given).strip()
    if start := _BASE64.match(text):
        return base64.b64decode(text[start.end() :])
    path = path_of(os.path.expanduser(text.removeprefix("file://")))
    places = [path] if is_url(path) or not folder else [path_of(folder) / str(path), path]
    if not (found := next((place for place in places if is_file(place)), None)):
        raise OSError(f"there is no file {' or '.join(dict.fromkeys(str(place.absolute()) for place in places))}")
    return read(found)


def _check_size(size: tuple[int, int], max_pixels: int | None, name: str) -> None:
    if max_pixels and size[0] * size[1] > max_pixels:
        raise UserError(f"{name} has {size[0]} x {size[1]} pixels, more than data.max_image_pixels ({max_pixels:,})")


def _upright_rgb(pixels: PIL.Image.Image) -> PIL.Image.Image:
    """Converts an image to RGB as a viewer shows it.
    `convert` alone would make what is transparent black, and 16-bit grey white."""
    pixels.load()  # which turns a TIFF
    # `ImageOps.exif_transpose` also writes the other tags anew, and fails on one of the wrong type.
    turn = _TURNS.get(pixels.getexif().get(ExifTags.Base.Orientation, 1))
    pixels = pixels if turn is None else pixels.transpose(turn)
    if pixels.mode.startswith(("I", "F")):
        pixels = _in_8_bits(pixels)
    if pixels.has_transparency_data:
        pixels = PIL.Image.alpha_composite(PIL.Image.new("RGBA", pixels.size, "white"), pixels.convert("RGBA"))
    pixels = pixels.convert("RGB")
    pixels.info = {}
    return pixels


def _in_8_bits(pixels: PIL.Image.Image) -> PIL.Image.Image:
    """Scales a greyscale image of more than 8 bits.
    White is 1.0 or 255.0 for floats, and else the top of the least depth that holds the values."""
    values = np.asarray(pixels)
    whites = (1, 255) if pixels.mode == "F" else tuple(2**bits - 1 for bits in _DEPTHS)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= whites[-1]:
        raise ValueError(f"its values run from {low} to {high}, so black and white are unknown; save it with 8 bits")
    white = next(white for white in whites if high <= white)
    return PIL.Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
