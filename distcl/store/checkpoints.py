"""Checkpoints: immutable parts named by their hash, and a manifest, written last, that lists them."""

import hashlib
import json
import logging
import re
from collections.abc import Collection
from typing import Any

import safetensors

from distcl.errors import InputError
from distcl.store.disk import PARTIAL
from distcl.store.folder import Folder
from distcl.store.migrations import FORMAT, Parts, upgrade_checkpoint
from distcl.store.serialisation import DamagedError, decode, encode

log = logging.getLogger(__name__)

DAMAGE = (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError)
"""No other failure to read is among them: the file may be whole, and the next save would delete it."""


def section(parts: Parts, prefix: str) -> Parts:
    return {name.removeprefix(f"{prefix}/"): tree for name, tree in parts.items() if name.startswith(f"{prefix}/")}


class Checkpoints:
    """Keeps the last two. A part that either of them has is not written again."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._manifest: str | None = None
        self._parts: dict[str, tuple[object, str]] = {}

    def save(self, parts: Parts) -> None:
        intact = {file for _, file in self._parts.values()}
        previous = {*intact, self._manifest}
        saved = {}
        known = {id(tree): file for tree, file in self._parts.values()}  # trees never change
        for name, tree in parts.items():
            file = known.get(id(tree))
            if file is None:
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
        self.prune(keep=previous)

    def prune(self, keep: Collection[str | None] = ()) -> None:
        """Deletes all but the checkpoint that was last saved or loaded."""
        wanted = {"lock", f"lock{PARTIAL}", self._manifest, *(file for _, file in self._parts.values()), *keep}
        stale = set(self.folder.list("checkpoints")) - wanted
        for file in sorted(stale, key=lambda file: not file.endswith(".json")):  # no manifest outlives its parts
            self.folder.delete(f"checkpoints/{file}")

    def load(self) -> Parts | None:
        """The newest checkpoint that is whole, or None if none was ever written."""
        return self._load(only=None)

    def config(self) -> dict[str, Any] | None:
        """The settings that the run was made with. It reads no other part."""
        parts = Checkpoints(self.folder)._load(only="config")
        return parts["config"] if parts else None

    def hash_of(self, prefix: str) -> str:
        """Of a section of the checkpoint that was last saved or loaded."""
        return _check({name: file for name, (_, file) in section(self._parts, prefix).items()})

    def _load(self, only: str | None) -> Parts | None:
        faults = []
        for manifest in self._manifests():
            try:
                stored_format, self._parts = self._read(manifest, only)
                parts = {name: tree for name, (tree, _) in self._parts.items()}
                parts = upgrade_checkpoint(parts, stored_format, self.folder)
            except DAMAGE as error:
                faults.append(f"checkpoint {manifest} is damaged ({error})")
                self._parts = {}
                continue
            for fault in faults if only is None else ():
                log.warning("%s", fault)
            self._manifest = manifest
            return parts
        if faults:
            raise DamagedError(f"every checkpoint in {self.folder.location} is damaged: {faults[0]}")
        return None

    def _manifests(self) -> list[str]:
        found = (name for name in self.folder.list("checkpoints") if re.fullmatch(r"\d+\.json", name))
        return sorted(found, key=lambda name: -int(name.removesuffix(".json")))

    def _read(self, manifest: str, only: str | None) -> tuple[int, dict[str, tuple[object, str]]]:
        listing = json.loads(self.folder.read(f"checkpoints/{manifest}"))
        if listing["format"] > FORMAT:
            raise InputError(f"{self.folder.location} has format {listing['format']}: upgrade distcl to open it")
        if listing["check"] != _check(listing["parts"]):
            raise ValueError("its list of parts has changed")
        parts = {}
        for name, file in listing["parts"].items():
            if only in (None, name):
                content = self.folder.read(f"checkpoints/{file}")
                if _file_name(content) != file:
                    raise ValueError(f"{file} does not match its hash")
                parts[name] = decode(content), file
        return listing["format"], parts


def _file_name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32] + ".safetensors"


def _check(files: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:32]
