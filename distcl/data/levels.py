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
        if suits(Levels(0, white), extent, clipped=1 / 500):
            return Levels(0, white)
    margin = extent.span / 4 or 1
    return Levels(extent.black - margin, extent.white + margin)


def suits(levels: Levels, extent: Levels, clipped: float = 1 / 20) -> bool:
    """Whether values of this extent are neither crushed into a few shades, nor clipped by more than a share."""
    return _overshoot(levels, extent) <= clipped and (extent.span >= LEAST_USE * levels.span or not extent.span)


def levels_of_image(values: np.ndarray, stored: Levels | None) -> Levels:
    """The model's levels, unless this image is plainly on another scale; without any, those of its type."""
    extent = extent_of(values)
    if stored is not None:
        fractions = values.dtype.kind == "f" and extent.span and 0 <= extent.black < extent.white <= 1
        if _overshoot(stored, extent) > 1 / 2 or (fractions and stored.black == 0 and stored.white >= 255):
            raise ValueError(f"its values, {extent}, do not suit the model's range from black to white, {stored}")
        return stored
    usual = Levels(0, 2**16 - 1 if values.dtype.name == "uint16" else 1 if extent.white <= 1 else 255)
    widened = usual.white > 255 and not (values % 257).any()  # 8 bits, saved as 16
    if not widened and (_overshoot(usual, extent) > 0 or 0 < extent.white < LEAST_USE * usual.white):
        raise ValueError(f"the model has learned no image with values like its {extent}: save it with 8 bits")
    return usual


def to_8_bits(values: np.ndarray, levels: Levels) -> np.ndarray:
    shades = (values.astype(np.float64) - levels.black) * (255 / levels.span)
    return np.nan_to_num(shades).clip(0, 255).round().astype(np.uint8)


def _overshoot(levels: Levels, extent: Levels) -> float:
    """How far the values reach beyond black or white, as a share of the range."""
    return max(levels.black - extent.black, extent.white - levels.white, 0) / levels.span
