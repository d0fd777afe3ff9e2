"""Which values are black and white in a deep image: one of more than 8 bits, or of floating-point numbers."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

Kind = Literal["integer", "float"]

USUAL_WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
LEAST_USE = 1 / 16
"""Values that use less of a range would keep too few of the 256 shades."""


class Levels(NamedTuple):
    black: float
    white: float

    @property
    def span(self) -> float:
        return self.white - self.black

    def __str__(self) -> str:
        return f"[{self.black:.7g},{self.white:.7g}]"


def kind_of(values: np.ndarray) -> Kind:
    return "float" if values.dtype.kind == "f" else "integer"


def extent_of(values: np.ndarray) -> Levels:
    """The least and the greatest value, less a few far outliers such as dead pixels and no-data markers."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        raise ValueError("none of its pixels is a finite number")
    whole, bulk = Levels(finite.min(), finite.max()), Levels(*np.percentile(finite, [1, 99], method="nearest"))
    return Levels(*map(float, bulk if 0 < bulk.span < LEAST_USE * whole.span else whole))


def union(extents: Iterable[Levels]) -> Levels:
    blacks, whites = zip(*extents)
    return Levels(min(blacks), max(whites))


def levels_for(extent: Levels) -> Levels:
    """The smallest usual range that holds these values, if they use enough of it; else their own, with a margin."""
    for white in USUAL_WHITES:
        if suits(Levels(0, white), extent):
            return Levels(0, white)
    margin = extent.span / 4 or 1
    return Levels(extent.black - margin, extent.white + margin)


def suits(levels: Levels, extent: Levels) -> bool:
    """Whether values of this extent are neither clipped nor crushed into a few shades."""
    shade = levels.span / 255
    inside = levels.black - shade / 2 <= extent.black and extent.white <= levels.white + shade / 2
    return inside and (extent.span >= LEAST_USE * levels.span or not extent.span)


def to_8_bits(values: np.ndarray, levels: Levels | None) -> np.ndarray:
    """Without `levels` to compare it with other images by, an image is scaled by its own."""
    if levels is None:
        levels = levels_for(extent_of(values))
    shades = (values.astype(np.float64) - levels.black) * (255 / levels.span)
    if (shades > 256).all() or (shades < -1).all():
        raise ValueError(
            f"its values, {extent_of(values)}, lie outside the model's range from black to white, {levels}"
        )
    return np.nan_to_num(shades).clip(0, 255).round().astype(np.uint8)
