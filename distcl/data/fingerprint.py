"""Tells whether a stored run was made from the data at hand, so that a run cannot resume on other data."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distcl.data.images import Images
from distcl.data.split import Split


@dataclass(frozen=True)
class Fingerprint:
    groups: list[Images]
    """Each class's images for training, for validation and for the test."""
    outline: str
    """The classes and the tasks."""

    @cached_property
    def of_digests(self) -> str:
        return self._hash(group.digests for group in self.groups)

    def of_pixels(self) -> str:
        """It decodes every image."""
        splits = (Split.of(group.values) for group in self.groups)
        return self._hash(shard[:].images for split in splits for shard in split.shards)

    def _hash(self, arrays: Iterable[np.ndarray]) -> str:
        digest = hashlib.sha256()
        for array in arrays:
            digest.update(array.tobytes())
        return hashlib.sha256(digest.digest() + self.outline.encode()).hexdigest()
