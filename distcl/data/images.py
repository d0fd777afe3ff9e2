"""Turns images as people store them into arrays of one shape."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from distcl.data.split import Shape
from distcl.errors import InputError

SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"}
MAX_PIXELS = 80_000_000

Picture = Path | bytes | np.ndarray | Image.Image
"""A file, a file's content, pixels [H, W] or [H, W, C], or an open image."""


@dataclass(frozen=True)
class Frame:
    """How images are brought to one shape."""

    shape: Shape
    filter: str = "bilinear"
    crop: float = 1.0
    """The share of the shorter side that is kept."""


@dataclass(frozen=True)
class Pictures:
    """Labelled images that are not decoded yet."""

    items: Sequence[Picture] | np.ndarray
    names: np.ndarray
    """Each image's class name."""
    origin: Callable[[int], str]
    """Where image i is, for messages."""

    def rows_of(self, name: str) -> np.ndarray:
        return np.array(self._rows.get(name, []), int)

    @cached_property
    def _rows(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, name in enumerate(self.names.tolist()):
            rows[name].append(row)
        return rows

    def decode(self, rows: np.ndarray, shape: Shape) -> np.ndarray:
        if isinstance(self.items, np.ndarray):
            pixels = np.moveaxis(self.items.reshape(*self.items.shape[:3], -1), 3, 1)
            if pixels.shape[1:] == shape:
                return np.ascontiguousarray(pixels[rows])
        images = np.empty((len(rows), *shape), np.uint8)
        for position, row in enumerate(rows):
            images[position] = decode(self.items[row], Frame(shape), self.origin(row))
        return images

    def encoded(self, row: int) -> Picture:
        """The image in a form that a worker without this machine's files can open."""
        item = self.items[row]
        try:
            return item.read_bytes() if isinstance(item, Path) else item
        except OSError as error:
            raise InputError(f"cannot read {self.origin(row)}: {error.strerror}") from None

    def shape_of(self, row: int) -> Shape:
        with _opened(self.items[row], self.origin(row)) as image:
            return (1 if Image.getmodebase(image.mode) == "L" and image.mode != "P" else 3, *image.size[::-1])


def decode(picture: Picture, frame: Frame, origin: str) -> np.ndarray:
    """Pixels [C, H, W] of uint8: upright, then scaled and cropped about the centre to fit."""
    channels, height, width = frame.shape
    with _opened(picture, origin) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16 bits, which Pillow would clip instead of scaling
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height) or frame.crop != 1:
            image = ImageOps.fit(image, (width, height), Image.Resampling[frame.filter.upper()], (1 - frame.crop) / 2)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def image_files(folder: Path) -> list[Path]:
    """The images below a folder, without hidden files and folders."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


@contextmanager
def _opened(picture: Picture, origin: str) -> Iterator[Image.Image]:
    try:
        if isinstance(picture, Image.Image):
            yield picture
        elif isinstance(picture, np.ndarray):
            if picture.dtype != np.uint8 or picture.ndim not in (2, 3):
                raise ValueError(f"expected uint8 [H, W] or [H, W, C], got {picture.dtype} {list(picture.shape)}")
            yield Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
        else:
            with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
                yield image
    except Image.UnidentifiedImageError:
        raise InputError(f"{origin} is empty or not an image") from None
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {origin}: {error}") from None
