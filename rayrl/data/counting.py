"""`builtin:counting`: images of a few coloured shapes, to be counted."""

import functools
import io
import random
from typing import Any

import PIL.Image
from PIL import ImageDraw

SIZES = {"test": 100, "train": 1000}
MOST, CELLS, CELL = 5, 4, 64  # shapes; and the grid that keeps them apart, with its pixels
COLOURS = ("red", "green", "blue", "orange", "purple", "black")


@functools.cache
def counting_rows(split: str) -> list[dict[str, Any]]:
    """Returns a split's rows.
    Each count is as common as the others, so without the image a fifth of the answers can be right."""
    rng = random.Random(split)
    counts = [1 + number % MOST for number in range(SIZES[split])]
    return [{"prompt": "How many shapes are there?", "image": _draw(n, rng), "answer": str(n)} for n in counts]


def _draw(count: int, rng: random.Random) -> bytes:
    image = PIL.Image.new("RGB", (CELLS * CELL,) * 2, "white")
    pen = ImageDraw.Draw(image)
    for cell in rng.sample(range(CELLS**2), count):
        radius = rng.randint(18, 26)
        x, y = (CELL * at + rng.randint(radius + 4, CELL - radius - 4) for at in divmod(cell, CELLS))
        pen.regular_polygon((x, y, radius), rng.choice((3, 4, 32)), fill=rng.choice(COLOURS))
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()
