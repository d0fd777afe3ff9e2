"""Keeps a named data set's pixels in the user's cache, since decoding them takes longer than a baseline trains.

A user's own images are never kept.
"""

import hashlib
import io
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
import platformdirs

from distcl.data.frames import Frame
from distcl.data.images import Images, Selection, decode_all
from distcl.data.spool import Spooled

RULES = 1
"""Raise it when `Frame.decode` gives other pixels or digests than it did."""


def decode_once(selections: list[Selection], frame: Frame, keep_colour: bool) -> list[Images]:
    """As `decode_all`. A class's file is named by the images' own bytes, so it is never out of date."""
    paths = [_path(each, repr([RULES, PIL.__version__, frame, keep_colour])) for each in selections]
    found = [_load(path) if path else None for path in paths]
    fresh = iter(decode_all([each for each, known in zip(selections, found) if known is None], frame, keep_colour))
    decoded = [known or next(fresh) for known in found]
    for path, known, images in zip(paths, found, decoded):
        if path and known is None:
            _save(path, images)
    return decoded


def _path(selection: Selection, settings: str) -> Path | None:
    """None unless the images are encoded ones from a table, as in Parquet."""
    digest = hashlib.sha256(settings.encode())
    for row in selection.rows:
        picture = selection.pictures.items[row]
        if not isinstance(picture, Spooled):
            return None
        digest.update(b"%d " % picture.size + picture.read())
    return platformdirs.user_cache_path("distcl") / "decoded" / f"{digest.hexdigest()[:32]}.npz"


def _load(path: Path) -> Images | None:
    with (
        suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        np.load(io.BytesIO(path.read_bytes())) as file,
    ):
        return Images(file["values"], file["digests"])
    return None


def _save(path: Path, images: Images) -> None:
    """Other runs may be writing the same file. A cache that is full or read-only only costs time."""
    partial = path.with_name(f"{uuid.uuid4().hex}.npz")
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(partial, values=images.values, digests=images.digests)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
