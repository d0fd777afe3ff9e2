"""Opens an image file, and gives what a viewer would show of it."""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageCms, ImageFile, TiffImagePlugin

from distcl.data.levels import Kind, Levels, extent_of, kind_of, to_8_bits
from distcl.data.listing import File
from distcl.data.spool import Spooled
from distcl.errors import InputError

pi_heif.register_heif_opener()

Picture = File | Spooled | bytes | np.ndarray | Image.Image
"""A file, a file's content, pixels [H, W] or [H, W, C], or an open image."""

LevelsOf = Callable[[np.ndarray], Levels]
"""Gives black and white for a deep image's values."""

MAX_PIXELS = 80_000_000
# Pillow only pretends to read these, or hands them to another program.
_NO_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_EXTENSIONS = Image.registered_extensions()
FORMATS = sorted(
    (name for name in Image.OPEN if name not in _NO_PICTURES), key=lambda name: name not in ("JPEG", "PNG")
)
SUFFIXES = {suffix for suffix, name in _EXTENSIONS.items() if name in FORMATS} | {".mpo"}
UNREADABLE_SUFFIXES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2"),
    *(".dcm", ".emf", ".eps", ".exr", ".hdr", ".jxl", ".jxr", ".svg", ".wmf", ".xcf"),
}
"""Images that need another program. Of a camera's raw file, Pillow would read the thumbnail alone."""
_SIGNED_FORMATS = sorted({"JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000"} & {*FORMATS})
"""Those whose first bytes are proof enough, whatever the file is called."""

UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. From 5 on, height and width change places."""
NEARLY_WHITE = 240
WHITE, GREY = 255, 128


class Header(NamedTuple):
    """What a model's input is chosen by."""

    size: tuple[int, int]
    """Height and width, upright."""
    colour: bool
    """Whether its format could hold any."""
    depth: tuple[Kind, Levels] | None
    """For a deep image, the kind and the extent of its values."""


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Turns whatever a decoder raises for a bad file into a message about that file."""
    try:
        yield
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        raise InputError(f"{origin} is empty or not an image") from None
    except Exception as error:  # each of Pillow's plug-ins has its own
        raise InputError(f"cannot read {origin}: {getattr(error, 'strerror', None) or error}") from None


def has_image_suffix(name: str) -> bool:
    suffix = "." + name.rpartition(".")[2].lower()
    return "." in name and (suffix in SUFFIXES or suffix in UNREADABLE_SUFFIXES)


def is_image(file: File) -> bool:
    """By its name or else, as downloads often lack a suffix, by its first bytes."""
    if file.suffix in SUFFIXES | UNREADABLE_SUFFIXES:
        return file.suffix in SUFFIXES
    try:
        with blaming(file.path), file.open() as stream, Image.open(stream, formats=_SIGNED_FORMATS):
            return True
    except InputError:
        return False


def header_of(picture: Picture) -> Header:
    """It decodes deep images only."""
    if isinstance(picture, np.ndarray):
        values = _planes(picture)
        return Header(values.shape[:2], values.shape[2] > 2, None if values.dtype == np.uint8 else _depth(values))
    with opened(picture) as image:
        # A TIFF gives its upright size by itself.
        swapped = image.format != "TIFF" and _orientation(image) >= 5
        size = image.size if swapped else image.size[::-1]
        colour = image.mode in ("P", "PA") or Image.getmodebase(image.mode) != "L"
        deep = _deep_values(image, picture)
        return Header(size, colour, None if deep is None else _depth(deep))


def as_viewed(picture: Picture, levels: LevelsOf, least_side: int) -> Image.Image:
    """Upright, opaque and of 8 bits. Its colours are those of its own profile, until `in_srgb`.

    A large JPEG is decoded at a half, a quarter or an eighth of its size, if both sides keep `least_side` pixels.
    """
    if isinstance(picture, np.ndarray):
        return _opaque(of_values(picture, levels))
    with opened(picture) as stored:
        if stored is not picture:  # the caller's own image must stay as it is
            stored.draft(None, (least_side, least_side))
        deep = _deep_values(stored, picture)
        image = upright(stored if deep is None else of_values(deep, levels), stored)
    image = _opaque(image)
    if image is not stored:
        image.info["icc_profile"] = stored.info.get("icc_profile")
    return image


def of_values(values: np.ndarray, levels: LevelsOf) -> Image.Image:
    values = _planes(values)
    if values.dtype != np.uint8:
        colours = _colours(values)
        alpha = values[..., colours.shape[2] :]
        opacity = to_8_bits(alpha, Levels(0, float(alpha.max()) or 1)) if alpha.size else alpha.astype(np.uint8)
        values = np.dstack([to_8_bits(colours, levels(colours)), opacity])
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def upright(image: Image.Image, stored: Image.Image) -> Image.Image:
    """Pillow's own `exif_transpose` rewrites the other tags too, and fails on the odd ones that cameras write."""
    stored.load()
    turn = UPRIGHT.get(_orientation(stored))
    return image if turn is None else image.transpose(turn)


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """As grey or RGB."""
    if profile and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image).convert("L" if image.mode == "L" else "RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


@contextmanager
def opened(picture: Picture) -> Iterator[Image.Image]:
    if isinstance(picture, Image.Image):
        yield picture
        return
    with ExitStack() as stack:
        if isinstance(picture, File):
            _refuse_unreadable(picture)
            stream = stack.enter_context(picture.open())
        elif isinstance(picture, Spooled):
            stream = io.BytesIO(picture.read())
        elif isinstance(picture, bytes):
            stream = io.BytesIO(picture)
        else:
            raise TypeError(f"expected a path, an open file, an image or an array, but got {type(picture).__name__}")
        image = Image.open(stream, formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
        yield image


def portable(picture: Picture) -> Picture:
    """The image in a form that a worker without this machine's files can open."""
    if isinstance(picture, File):
        with blaming(picture.path):
            _refuse_unreadable(picture)
    return picture.read() if isinstance(picture, File | Spooled) else picture


def _refuse_unreadable(file: File) -> None:
    if file.suffix in UNREADABLE_SUFFIXES:
        raise ValueError(f"{file.suffix} files are not supported; save it as JPEG, PNG or TIFF")


def _planes(values: np.ndarray) -> np.ndarray:
    """[H, W, C]"""
    planes = values[..., None] if values.ndim == 2 else values
    if planes.ndim != 3 or planes.shape[2] > 4 or not planes.size or planes.dtype.kind not in "biuf":
        raise ValueError(f"expected numbers [H, W] or [H, W, C], but got {values.dtype} {list(values.shape)}")
    return planes


def _colours(values: np.ndarray) -> np.ndarray:
    """Without the alpha channel."""
    return values[..., : 3 if values.shape[2] > 2 else 1]


def _depth(values: np.ndarray) -> tuple[Kind, Levels]:
    return kind_of(values), extent_of(_colours(values))


def _orientation(image: Image.Image) -> int:
    try:
        # The base class's method, because a PNG's own would decode the image.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, OSError, struct.error):  # a viewer shows the image all the same
        return 1
    return value if isinstance(value, int) and value in UPRIGHT else 1


def _deep_values(image: Image.Image, picture: Picture) -> np.ndarray | None:
    """[H, W, C] of an image that has not been loaded yet, if it has more than 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_grey(image)
    if image is picture or not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return None
    # Of 16 bits in several channels Pillow keeps the high byte. Told another layout, it gives the other bytes.
    codec, *_, arguments = image.tile[0]
    raw_mode = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    if codec == "ppm" and arguments == ("RGB", 2**16 - 1):
        high, low = (_unpacked_as(picture, f"RGB;16{order}", "raw") for order in "BL")
    elif image.format == "PNG" and raw_mode == "LA;16B":
        planes = _unpacked_as(picture, "RGBA")
        high, low = planes[..., ::2], planes[..., 1::2]
    elif image.format in ("PNG", "TIFF") and raw_mode.startswith(("RGB;16", "RGBA;16", "RGBX;16")):
        other_order = "L" if raw_mode.endswith("B") else "B"
        high, low = np.asarray(image), _unpacked_as(picture, raw_mode[:-1] + other_order)
    else:
        return None
    return high.astype(np.uint16) << 8 | low


def _deep_grey(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)[..., None]
    if image.format == "PPM" and image.mode == "I":
        return values.astype(np.uint16)
    if "transparency" in image.info:
        return np.dstack([values, values != image.info["transparency"]])
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if image.mode == "I" and image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1:
            return values.view(np.uint32)  # unsigned in the file, which Pillow has no mode for
        if image.mode.startswith("I;16") and image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:
            return ~values  # the file says that 0 is white
    return values


def _unpacked_as(picture: Picture, raw_mode: str, codec: str | None = None) -> np.ndarray:
    with opened(picture) as image:
        assert isinstance(image, ImageFile.ImageFile)
        tiles = []
        for tile in image.tile:
            rest = tile.args[1:] if isinstance(tile.args, tuple) and not codec else ()
            arguments = (raw_mode, *rest) if rest else raw_mode
            tiles.append(tile._replace(codec_name=codec or tile.codec_name, args=arguments))
        image.tile = tiles
        return np.asarray(image)


def _opaque(image: Image.Image) -> Image.Image:
    """On white, or on grey if most of what is drawn would vanish on white."""
    if image.mode in ("La", "RGBa"):
        image = image.convert(image.mode.upper())
    grey = image.mode in ("1", "L", "LA")
    if not image.has_transparency_data:
        return image if image.mode in ("L", "RGB", "CMYK", "LAB") else image.convert("L" if grey else "RGB")
    layered = image.convert("RGBA")
    if layered.getchannel("A").getextrema()[0] == 255:
        return layered.convert("L" if grey else "RGB")
    values = np.asarray(layered)
    white_ink = int(values[..., 3].sum(where=values[..., :3].min(2) >= NEARLY_WHITE, dtype=np.int64))
    ink = int(values[..., 3].sum(dtype=np.int64))
    clear = 255 * image.width * image.height - ink
    shade = GREY if min(white_ink, clear) > ink - white_ink else WHITE
    ground = Image.new("RGB", image.size, (shade,) * 3)
    ground.paste(layered, mask=layered)
    return ground.convert("L") if grey else ground


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that changes nothing, or that a viewer would ignore as broken."""
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(own).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
