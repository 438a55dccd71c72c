"""Lays out series of numbers as the geometry of an SVG chart; page.html draws it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rayrl.monitoring.progress import format_duration

LEFT, RIGHT, TOP, BOTTOM = 52, 404, 8, 176  # the plot's edges in a view box of 420 x 200
MAX_POINTS = 200

ValueFormat = Literal["number", "share", "step", "seconds"]
Array = NDArray[np.float64]


@dataclass(frozen=True)
class Series:
    label: str
    color: str  # a class in page.css
    x: Array
    y: Array
    area: bool = False  # areas are stacked, and must have the same x
    dashed: bool = False


@dataclass(frozen=True)
class Curve:
    series: Series
    points: str
    dots: list[tuple[float, float, str]]  # x, y and tooltip
    last: str


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def format_value(value: float, unit: ValueFormat) -> str:
    if unit == "share":
        return f"{100 * value:.3g}%"
    if unit == "seconds":
        return format_duration(value)
    return f"{value:,.0f}" if unit == "step" or 1000 <= abs(value) < 1e6 else f"{value:.4g}"


def thin(x: Array, y: Array) -> tuple[Array, Array]:
    """Returns the finite points; if there are many, the means of neighbours."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(x) <= MAX_POINTS:
        return x, y
    edges = np.linspace(0, len(x), MAX_POINTS + 1).astype(int)
    return np.add.reduceat(x, edges[:-1]) / np.diff(edges), np.add.reduceat(y, edges[:-1]) / np.diff(edges)


def make_chart(
    title: str, series: Sequence[Series], unit: ValueFormat = "number", x_unit: ValueFormat = "step"
) -> Chart | None:
    """Lays out a chart; None if no series has a point."""
    drawn, floor = [], np.zeros(1)
    for one in series:
        x, y = thin(one.x, one.y)
        if not len(x):
            continue
        if one.area:
            x, y, floor = np.r_[x, x[::-1]], np.r_[floor + y, (floor + 0 * y)[::-1]], floor + y
        drawn.append((one, x, y))
    if not drawn:
        return None
    x_end, ys = max(1, *(x.max() for _, x, _ in drawn)), np.concatenate([y for _, _, y in drawn])
    x_ticks = _ticks(0, x_end, x_unit)
    y_ticks = _ticks(min(0, ys.min()) if unit == "share" else ys.min(), ys.max(), unit)
    to_x, to_y = _scale(0, x_end, LEFT, RIGHT), _scale(y_ticks[0], y_ticks[-1], BOTTOM, TOP)

    curves = []
    for one, x, y in drawn:
        points = " ".join(f"{to_x(a)},{to_y(b)}" for a, b in zip(x, y, strict=True))
        dotted = zip(x, y, strict=True) if len(x) <= 40 and not one.area else ()
        dots = [(to_x(a), to_y(b), f"{format_value(b, unit)} at {format_value(a, x_unit)}") for a, b in dotted]
        curves.append(Curve(one, points, dots, format_value(one.y[np.isfinite(one.y)][-1], unit)))
    return Chart(
        title,
        "by wall time" if x_unit == "seconds" else "by step",
        curves,
        [(to_x(tick), format_value(tick, x_unit)) for tick in x_ticks if to_x(tick) <= RIGHT],
        [(to_y(tick), format_value(tick, unit)) for tick in y_ticks],
    )


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(float(start + (value - low) / (high - low) * (end - start)), 1)


def _ticks(low: float, high: float, unit: ValueFormat) -> list[float]:
    """Returns two to seven round values that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-3, abs_tol=1e-30):
        low, high = min(0, 2 * low), max(0, 2 * high) if low else 1
    rough = (high - low) / 5
    base = max(size for size in (1, 60, 3600, 86400) if size <= max(1, 2 * rough)) if unit == "seconds" else 1
    power = base * 10 ** math.floor(math.log10(rough / base))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
    if unit in ("step", "seconds"):
        spacing = max(spacing, 1)
    first, last = math.floor(low / spacing + 1e-6), math.ceil(high / spacing - 1e-6)
    return [index * spacing for index in range(first, last + 1)]
