"""The rule that brings any image to a model's input. It is stored with the model."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from distcl.data import pixels
from distcl.data.inputs import Shape
from distcl.data.levels import Kind, Levels, kind_of, levels_of_image
from distcl.data.pixels import Picture
from distcl.errors import InputError

Fit = Literal["stretch", "pad", "crop"]

DIGEST_SIDE = 256
COLOUR_TOLERANCE = 3
"""How far the channels of a grey pixel may differ, as they do after lossy compression."""


class Decoded(NamedTuple):
    pixels: np.ndarray
    """[C, H, W] of uint8."""
    digest: int
    """Of the picture's content, whatever its file's name and format; for a large JPEG, of its reduced form."""
    lost_colour: bool


@dataclass(frozen=True)
class Frame:
    shape: Shape
    fit: Fit = "stretch"
    filter: str = "bilinear"
    crop: float = 1.0
    """The share of each side that is kept after the fit, about the centre."""
    fill: tuple[int, int, int] = (128, 128, 128)
    """The colour of the padding."""
    levels: dict[Kind, Levels] = field(default_factory=dict)
    """Black and white, for each kind of deep image that the model has met."""
    window: Levels | None = None
    """Black and white for all deep images, as the user has set them. Values outside are clipped."""
    viewed: bool = True
    """False takes a file's colour channels as they are: no background, no profile, and the high byte of 16 bits."""

    @property
    def scaled(self) -> tuple[int, int]:
        """The height and width that images are fitted to, before `crop`."""
        return math.floor(self.shape[1] / self.crop), math.floor(self.shape[2] / self.crop)

    def decode(self, picture: Picture, origin: str) -> Decoded:
        channels, height, width = self.shape
        with pixels.blaming(origin):
            if self.viewed:
                whole = pixels.as_viewed(picture, self._levels_of, max(DIGEST_SIDE, *self.scaled))
                image = self._padded(pixels.in_srgb(self._fitted(whole), whole.info.get("icc_profile")))
                lost_colour = channels == 1 and _has_colour(image)
            else:
                whole = self._raw(picture)
                image = whole.convert("L" if channels == 1 else "RGB")
                image = ImageOps.fit(image, (width, height), self._resampling, (1 - self.crop) / 2)
                lost_colour = channels == 1 and _has_colour(whole)
            framed = np.asarray(image.convert("L" if channels == 1 else "RGB")).reshape(height, width, channels)
            return Decoded(framed.transpose(2, 0, 1), _digest(whole), lost_colour)

    def try_to_decode(self, picture: Picture, origin: str) -> Decoded | InputError:
        """The image, or why there is none."""
        try:
            return self.decode(picture, origin)
        except InputError as error:
            return error

    def takes_as_it_is(self, images: np.ndarray) -> bool:
        """Whether `decode` would leave each of these [N, H, W, C] unchanged."""
        channels, height, width = self.shape
        whole = self.crop == 1 and max(height, width) < 2 * DIGEST_SIDE
        return whole and images.dtype == np.uint8 and images.shape[1:] == (height, width, channels)

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.filter.upper()]

    def _levels_of(self, values: np.ndarray) -> Levels:
        return self.window or levels_of_image(values, self.levels.get(kind_of(values)))

    def _fitted(self, image: Image.Image) -> Image.Image:
        """The part of the scaled image that lies inside the frame. Only that part is computed."""
        (_, height, width), (scaled_height, scaled_width) = self.shape, self.scaled
        factors = [scaled_width / image.width, scaled_height / image.height]
        if self.fit != "stretch":
            factors = [min(factors) if self.fit == "pad" else max(factors)] * 2
        rounds_down = self.fit == "crop" and height == width  # as timm's transforms do
        size, starts, stops = [], [], []
        for side, factor, wanted in zip(image.size, factors, (width, height)):
            scaled = max(1, int(side * factor + 1e-9) if rounds_down else round(side * factor))
            kept = min(scaled, wanted)
            start = round((scaled - kept) / 2)
            size.append(kept)
            starts.append(start * side / scaled)
            stops.append((start + kept) * side / scaled)
        return image.resize((size[0], size[1]), self._resampling, (starts[0], starts[1], stops[0], stops[1]))

    def _padded(self, image: Image.Image) -> Image.Image:
        _, height, width = self.shape
        if image.size == (width, height):
            return image
        ground = Image.new("RGB", (width, height), self.fill)
        ground.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
        return ground

    def _raw(self, picture: Picture) -> Image.Image:
        if isinstance(picture, np.ndarray):
            image = pixels.of_values(picture, lambda values: Levels(0, 1 if values.max() <= 1 else 255))
        else:
            with pixels.opened(picture) as stored:
                image = pixels.upright(stored, stored)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image if image.mode == "L" else image.convert("RGB")


def digest_of(values: np.ndarray) -> int:
    """64 bits, of uint8 [H, W, C]. Grey pixels give the same in one channel as in three."""
    middle_row = values[len(values) // 2]  # it mostly settles the matter, at a small part of the cost
    if values.shape[2] > 1 and all((part == part[..., :1]).all() for part in (middle_row, values)):
        values = values[..., :1]
    return int.from_bytes(hashlib.sha256(b"%d %d " % values.shape[:2] + values.tobytes()).digest()[:8], "little")


def _digest(image: Image.Image) -> int:
    factor = max(image.size) // DIGEST_SIDE
    small = image.reduce(factor) if factor > 1 else image
    return digest_of(np.atleast_3d(np.asarray(small if small.mode in ("L", "RGB") else small.convert("RGB"))))


def _has_colour(image: Image.Image) -> bool:
    return image.mode != "L" and bool(np.ptp(np.asarray(image), axis=2).max() > COLOUR_TOLERANCE)
