"""Reads a data set on the workers. They check each image, take its digest and, behind a frozen trunk, its feature."""

import hashlib
import logging
import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch

from distcl.common.threads import map_on_threads
from distcl.common.torch_settings import decoding_threads
from distcl.data.encoded import Encoded
from distcl.data.frames import Decoded, Frame
from distcl.data.images import Images, Selection, decode_all
from distcl.data.pixels import Picture, portable
from distcl.data.split import Split
from distcl.engine.feature_cache import FeatureCache, Found
from distcl.engine.setup import Setup
from distcl.errors import DistclError, InputError
from distcl.models.embedder import Embedder
from distcl.models.trunk import Trunk
from distcl.runtime.pool import Pool
from distcl.store.folder import Folder

log = logging.getLogger(__name__)

SHARD = 32
"""Images in a call, all of one class, so that a feature does not depend on the other classes or on the workers."""
SHARDS_A_WORKER = 4

Shard = dict[str, Picture]
"""By the hash of their bytes."""


class Reader:
    def __init__(self, device: torch.device, frame: Frame, keep_colour: bool, trunk: Trunk | None) -> None:
        self.frame, self.keep_colour, self.threads = frame, keep_colour, decoding_threads(device)
        self.embedder = Embedder(device, trunk) if trunk else None

    def read(self, shard: Shard) -> dict[str, Found]:
        """It leaves out the images that cannot be learned."""
        attempts = map_on_threads(lambda key: self.frame.try_to_decode(shard[key], key), list(shard), self.threads)
        decoded = {
            key: image
            for key, image in zip(shard, attempts)
            if isinstance(image, Decoded) and not (image.lost_colour and self.keep_colour)
        }
        features = np.empty((len(decoded), 0), np.float32)
        if self.embedder and decoded:
            features = self.embedder.embed(Split.of(np.stack([image.pixels for image in decoded.values()])))
        return {key: Found(feature, image.digest) for (key, image), feature in zip(decoded.items(), features)}


def read_on_workers(setup: Setup, pool: Pool, folder: Folder, selections: list[Selection]) -> list[Images]:
    """As features if those stand for the images, and otherwise still encoded.

    Only the files of the shards in flight are in memory. It names all broken images at the end.
    """
    total = sum(len(each.rows) for each in selections)
    reader = pool.host(Reader, setup.frame, setup.keep_colour, setup.embedding_trunk)
    cache = FeatureCache(folder, setup.frame, setup.embedding_trunk)
    keys: list[list[str]] = [[] for _ in selections]
    shards, begun = _shards(selections, set(cache.known), keys), time.monotonic()
    read = 0
    while window := list(islice(shards, SHARDS_A_WORKER * pool.size)):
        found = {key: each for shard in reader.map(Reader.read, window) for key, each in shard.items()}
        if found:
            cache.add(found)
        done, read = sum(map(len, keys)), read + sum(map(len, window))  # cached images are done at no cost
        progress = done, total, (time.monotonic() - begun) / read * (total - done)
        log.info("features" if setup.embedding_trunk else "checking images", extra={"progress": progress})

    failed = [
        Selection(pictures, [row for row, key in zip(rows, own) if key not in cache.known])
        for (pictures, rows), own in zip(selections, keys)
    ]
    _refuse_unreadable(failed, setup.frame, setup.keep_colour)
    return [_images(setup, each, [cache.known[key] for key in own]) for each, own in zip(selections, keys)]


def _refuse_unreadable(failed: list[Selection], frame: Frame, keep_colour: bool) -> None:
    decode_all(failed, frame, keep_colour)  # it names them, with their causes
    if any(each.rows for each in failed):
        raise DistclError("the workers cannot read some images that this machine can: install the same Pillow on all")


def _images(setup: Setup, selection: Selection, found: list[Found]) -> Images:
    digests = np.array([each.digest for each in found], np.uint64)
    if setup.embedding_trunk:
        features = np.array([each.feature for each in found], np.float32)
        return Images(features.reshape(-1, setup.embedding_trunk.features, 1, 1), digests)
    pictures, rows = selection
    encoded = (
        Encoded(pictures.items[row], pictures.origins[row], each.digest, setup.frame) for row, each in zip(rows, found)
    )
    return Images(np.fromiter(encoded, object), digests)


def _shards(selections: list[Selection], seen: set[str], keys: list[list[str]]) -> Iterator[Shard]:
    """The images that are not yet `seen`. It notes every image's key in `keys`."""
    for (pictures, rows), own in zip(selections, keys):
        for start in range(0, len(rows), SHARD):
            shard: Shard = {}
            for row in rows[start : start + SHARD]:
                try:
                    picture = portable(pictures.items[row])
                except InputError:
                    picture = b""  # it is named with the other broken ones
                key = _key(picture)
                own.append(key)
                if key not in seen:
                    seen.add(key)
                    shard[key] = picture
            if shard:
                yield shard


def _key(picture: Picture) -> str:
    if isinstance(picture, np.ndarray):
        picture = f"{picture.dtype} {picture.shape}".encode() + picture.tobytes()
    assert isinstance(picture, bytes)
    return hashlib.sha256(picture).hexdigest()[:32]
