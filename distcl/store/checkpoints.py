"""Checkpoints: immutable parts named by their hash, and a manifest, written last, that lists them."""

import hashlib
import json
import logging
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from distcl.arrays import Tree, map_leaves
from distcl.errors import InputError
from distcl.store.folder import RunFolder

log = logging.getLogger(__name__)

FORMAT = 1


def encode(tree: Tree) -> bytes:
    """A safetensors file. Its metadata holds the tree as JSON, with `{"$array": name}` for each array."""
    arrays: dict[str, np.ndarray] = {}

    def extract(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        name = str(len(arrays))
        arrays[name] = np.asarray(leaf, order="C")
        return {"$array": name}

    structure = json.dumps(map_leaves(extract, tree))
    return safetensors.numpy.save(arrays, {"tree": structure})


def decode(content: bytes) -> Tree:
    arrays = safetensors.numpy.load(content)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads(
        header["__metadata__"]["tree"],
        object_hook=lambda node: arrays[node["$array"]] if "$array" in node else node,
    )


def section(parts: dict[str, Tree], prefix: str) -> dict[str, Tree]:
    return {name.removeprefix(f"{prefix}/"): tree for name, tree in parts.items() if name.startswith(f"{prefix}/")}


class Checkpoints:
    """Keeps the last two. A part that either of them has is not written again."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._manifest: str | None = None
        self._parts: dict[str, tuple[Tree, str]] = {}

    def save(self, parts: dict[str, Tree]) -> None:
        intact = {file for _, file in self._parts.values()}
        keep = {*intact, self._manifest, "lock"}
        saved = {}
        known = {id(tree): file for tree, file in self._parts.values()}  # trees never change
        for name, tree in parts.items():
            if (file := known.get(id(tree))) is None:
                content = encode(tree)
                file = _file_name(content)
                if file not in intact:
                    self.folder.write(f"checkpoints/{file}", content)
            saved[name] = tree, file
        manifests = self._manifests()
        manifest = f"{int(manifests[0].removesuffix('.json')) + 1 if manifests else 1:06}.json"
        files = {name: file for name, (_, file) in saved.items()}
        self.folder.write_json(f"checkpoints/{manifest}", {"format": FORMAT, "parts": files, "check": _check(files)})
        self._manifest, self._parts = manifest, saved

        stale = set(self.folder.list("checkpoints")) - keep - {manifest, *files.values()}
        for file in sorted(stale, key=lambda file: not file.endswith(".json")):  # no manifest outlives its parts
            self.folder.delete(f"checkpoints/{file}")

    def load(self, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Tree] | None:
        """The newest checkpoint that is whole, or None if none was ever written."""
        manifests = self._manifests()
        for manifest in manifests:
            try:
                self._parts = self._read(manifest, wanted)
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.warning("checkpoint %s is damaged: %s", manifest, error)
            else:
                self._manifest = manifest
                return {name: tree for name, (tree, _) in self._parts.items()}
        if manifests:
            raise InputError(f"every checkpoint in {self.folder.location} is damaged")
        return None

    def _manifests(self) -> list[str]:
        found = (name for name in self.folder.list("checkpoints") if re.fullmatch(r"\d+\.json", name))
        return sorted(found, key=lambda name: -int(name.removesuffix(".json")))

    def _read(self, manifest: str, wanted: Callable[[str], bool]) -> dict[str, tuple[Tree, str]]:
        listing = json.loads(self.folder.read(f"checkpoints/{manifest}"))
        if listing["format"] > FORMAT:
            raise InputError(f"{self.folder.location} has format {listing['format']}: upgrade distcl to open it")
        if listing["check"] != _check(listing["parts"]):
            raise ValueError("its list of parts has changed")
        parts = {}
        for name, file in listing["parts"].items():
            if wanted(name):
                content = self.folder.read(f"checkpoints/{file}")
                if _file_name(content) != file:
                    raise ValueError(f"{file} does not match its hash")
                parts[name] = decode(content), file
        return parts


def _file_name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32] + ".safetensors"


def _check(files: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:32]
