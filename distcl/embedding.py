"""Reads a data set through a pretrained trunk: each image once, decoded and embedded on the workers."""

import hashlib
import logging
import time
from collections.abc import Iterator
from itertools import islice

import numpy as np

from distcl.arrays import Tree
from distcl.data.frames import Frame
from distcl.data.images import Images, Selection, decode_all
from distcl.data.pixels import Picture
from distcl.errors import DistclError, InputError
from distcl.runtime.pool import Pool
from distcl.store.checkpoints import decode, encode
from distcl.store.folder import CACHE, RunFolder

log = logging.getLogger(__name__)

SHARD = 32
"""Images in a call, all of one class, so that a feature does not depend on the other classes or on the workers."""
SHARDS_A_WORKER = 4

Shard = dict[str, Picture]
"""By the hash of their bytes."""


class FeatureCache:
    """Each image's feature and digest by the hash of its bytes, kept in the run's folder as they come."""

    def __init__(self, folder: RunFolder, frame: Frame, trunk: Tree) -> None:
        self.folder = folder
        self.prefix = hashlib.sha256(repr(frame).encode() + encode(trunk)).hexdigest()[:16]
        self.known: dict[str, tuple[np.ndarray, int]] = {}
        for name in folder.list(CACHE):
            if self._name(content := folder.read(f"{CACHE}/{name}")) == name:
                self._note(**decode(content))

    def add(self, found: dict[str, tuple[np.ndarray, int]]) -> None:
        features, digests = zip(*found.values())
        entry = {"keys": list(found), "features": np.stack(features), "digests": list(digests)}
        self.folder.make(CACHE)
        self.folder.write(f"{CACHE}/{self._name(content := encode(entry))}", content)
        self._note(**entry)  # type: ignore[arg-type]

    def _note(self, keys: list[str], features: np.ndarray, digests: list[int]) -> None:
        self.known |= zip(keys, zip(features, digests))

    def _name(self, content: bytes) -> str:
        return f"{self.prefix}-{hashlib.sha256(content).hexdigest()[:32]}"


def embed(selections: list[Selection], frame: Frame, trunk: Tree, pool: Pool, folder: RunFolder) -> list[Images]:
    """Only the files of the shards in flight are in memory. It names all broken images at the end."""
    from distcl.models.pretrained import Embedder

    embedder, cache = pool.host(Embedder, trunk), FeatureCache(folder, frame, trunk)
    keys: list[list[str]] = [[] for _ in selections]
    shards = _shards(selections, set(cache.known), keys)
    total, begun = sum(len(each.rows) for each in selections), time.monotonic()
    while window := list(islice(shards, SHARDS_A_WORKER * pool.size)):
        outcomes = embedder.map("read", [list(shard.values()) for shard in window], frame)
        found = {key: each for shard, own in zip(window, outcomes) for key, each in zip(shard, own) if each}
        if found:
            cache.add(found)
        done = sum(map(len, keys))
        log.info("features", extra={"progress": (done, total, (time.monotonic() - begun) * (total / done - 1))})

    failed = [
        Selection(pictures, [row for row, key in zip(rows, own) if key not in cache.known])
        for (pictures, rows), own in zip(selections, keys)
    ]
    decode_all(failed, frame, keep_colour=False)  # it names them, with their causes
    if any(each.rows for each in failed):
        raise DistclError("the workers cannot read some images that this machine can: install the same Pillow on all")

    shape = next(iter(cache.known.values()))[0].shape
    return [
        Images(
            np.array([cache.known[key][0] for key in own], np.float32).reshape(-1, *shape),
            np.array([cache.known[key][1] for key in own], np.uint64),
        )
        for own in keys
    ]


def _shards(selections: list[Selection], seen: set[str], keys: list[list[str]]) -> Iterator[Shard]:
    """The images that are not yet `seen`. It notes every image's key in `keys`."""
    for (pictures, rows), own in zip(selections, keys):
        for start in range(0, len(rows), SHARD):
            shard: Shard = {}
            for row in rows[start : start + SHARD]:
                try:
                    picture = pictures.encoded(row)
                except InputError:
                    picture = b""  # it is named with the other broken ones
                own.append(key := _key(picture))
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
