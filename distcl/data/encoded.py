"""An image that is decoded only where and when it is needed."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from distcl.data.distortions import Distortion
from distcl.data.frames import Frame
from distcl.data.inputs import Shape
from distcl.data.pixels import Picture, portable
from distcl.errors import InputError


@dataclass(frozen=True, slots=True)
class Encoded:
    picture: Picture
    """On the driver it only says where the image is."""
    origin: str
    digest: int
    frame: Frame
    distortion: Distortion | None = None

    @property
    def shape(self) -> Shape:
        return self.frame.shape

    def for_workers(self) -> "Encoded":
        return dataclasses.replace(self, picture=portable(self.picture))

    def decode(self) -> np.ndarray:
        """[C, H, W] of uint8."""
        decoded = self.frame.decode(self.picture, self.origin)
        if decoded.digest != self.digest:
            raise InputError(f"{self.origin} has changed since the run began")
        return self.distortion.of_bytes(decoded.pixels[None])[0] if self.distortion else decoded.pixels
