"""Reads a data set through a pretrained trunk: each image once, decoded and embedded on the workers."""

import hashlib
import logging
import time

import numpy as np

from distcl.data.scenarios import Selection
from distcl.runtime.pool import Unit
from distcl.store.checkpoints import decode, encode
from distcl.store.folder import RunFolder

log = logging.getLogger(__name__)

SHARD = 32
"""Images in a call, all of one class, so that a feature does not depend on what else the data set holds."""
SHARDS_A_WORKER = 4
CACHE = "cache"
"""Keeps the features for `resume`, until the run ends."""


def embed(embedder: Unit, folder: RunFolder, selections: list[Selection]) -> tuple[list[np.ndarray], bytes]:
    """A `Reader`. Only the files of the shards in flight are in memory."""
    shards = [(i, rows[at : at + SHARD]) for i, (_, rows) in enumerate(selections) for at in range(0, len(rows), SHARD)]
    folder.make(CACHE)
    known: dict[str, np.ndarray] = {}
    for name in folder.list(CACHE):
        if hashlib.sha256(content := folder.read(f"{CACHE}/{name}")).hexdigest() == name:
            known |= decode(content)
    found: list[list[np.ndarray]] = [[] for _ in selections]
    whole, begun, done = hashlib.sha256(), time.monotonic(), 0

    while done < len(shards):
        window = shards[done : done + SHARDS_A_WORKER * embedder.pool.size]
        keys, missing = [], {}
        for index, rows in window:
            pictures = selections[index].pictures
            items = [(pictures.encoded(row), pictures.origin(row)) for row in rows]
            keys.append(hashlib.sha256(b"".join(bytes(item) for item, _ in items)).hexdigest())  # type: ignore[arg-type]
            if keys[-1] not in known:
                missing[keys[-1]] = items
        if missing:
            known |= (fresh := dict(zip(missing, map(np.array, embedder.map("read", missing.values())))))
            folder.write(f"{CACHE}/{hashlib.sha256(content := encode(fresh)).hexdigest()}", content)
        for (index, _), key in zip(window, keys):
            found[index].append(known[key])
            whole.update(key.encode())
        done += len(window)
        log.info(
            "features", extra={"progress": (done, len(shards), (time.monotonic() - begun) * (len(shards) / done - 1))}
        )
    empty = next(iter(known.values()))[:0]
    return [np.concatenate([empty, *parts]) for parts in found], whole.digest()
