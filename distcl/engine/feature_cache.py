"""What the workers have found in each image, kept in a folder as it comes, so that no image is read twice."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcl.data.frames import Frame
from distcl.models.trunk import Trunk
from distcl.store.folder import Folder
from distcl.store.serialisation import decode, encode, typed


class Found(NamedTuple):
    feature: np.ndarray
    """[D, 1, 1] by a frozen trunk; empty if there is none."""
    digest: int


@dataclass(frozen=True)
class _File:
    keys: list[str]
    features: np.ndarray
    digests: list[int]


class FeatureCache:
    """By the hash of an image's bytes. A sweep's runs also find what the sweep's own folder has."""

    def __init__(self, folder: Folder, frame: Frame, trunk: Trunk | None) -> None:
        self.folder = folder
        self.prefix = hashlib.sha256(repr(frame).encode() + encode(trunk)).hexdigest()[:16]
        self.known: dict[str, Found] = {}
        self._load(folder)
        if sweep := folder.enclosing_sweep():
            self._load(sweep)

    def add(self, found: dict[str, Found]) -> None:
        features, digests = zip(*found.values())
        content = encode(_File(list(found), np.stack(features), list(digests)))
        self.folder.make(self.folder.cache_name)
        self.folder.write(f"{self.folder.cache_name}/{self._name(content)}", content)
        self.known |= found

    def _load(self, folder: Folder) -> None:
        for name in folder.list(folder.cache_name):
            content = folder.read(f"{folder.cache_name}/{name}") if name.startswith(self.prefix) else b""
            if self._name(content) == name:
                file = typed(decode(content), _File)
                self.known |= zip(file.keys, map(Found, file.features, file.digests))

    def _name(self, content: bytes) -> str:
        return f"{self.prefix}-{hashlib.sha256(content).hexdigest()[:32]}"
