"""The verbs. Each checks its input before it imports anything heavy."""

import json
import logging
import os
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distcl.config import Config, Overrides, load_config, parse_overrides
from distcl.errors import InputError
from distcl.report.console import logging_to, showing_progress
from distcl.store.folder import RunFolder

if TYPE_CHECKING:
    from distcl.model import Model

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand for its folder's path."""

    path: Path
    summary: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)


def run(
    config: Location | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    out: Location | None = None,
    address: str | None = None,
    progress: bool = True,
) -> Run:
    """Trains a preset, a YAML file or a mapping. `overrides`: `["seed=1"]` or `{"seed": 1}`."""
    resolved = load_config(config, overrides)
    name = resolved.method.name if isinstance(config, Mapping) else Path(config).stem
    folder = RunFolder.unused(name) if out is None else RunFolder(out)
    with folder.creating(resolved):
        return _execute(resolved, folder, address, progress)


def resume(path: Location, overrides: Overrides = (), *, address: str | None = None, progress: bool = True) -> Run:
    """Finishes an interrupted run. Only `cluster` keys may change."""
    folder, changes = RunFolder(path), parse_overrides(overrides)
    for key in changes:
        if key.split(".")[0] != "cluster":
            raise InputError(f"{key}: only cluster.* keys can change when a run resumes")
    config = folder.config(changes)
    if folder.has("summary.json"):
        return Run(folder.location, json.loads(folder.read("summary.json")))
    with folder.locked():
        return _execute(config, folder, address, progress)


def load(path: Location) -> "Model":
    """Opens a run's model."""
    folder = RunFolder(path)
    folder.config()
    from distcl.model import Model

    return Model(folder)


def _execute(config: Config, folder: RunFolder, address: str | None, progress: bool) -> Run:
    started = time.monotonic()
    log = logging.getLogger(__name__)
    with logging_to(folder.location / "log.txt"):
        try:
            with showing_progress() if progress else nullcontext():
                log.info("%s, in %s", config.method.name, folder.location)
                from distcl.driver import execute

                return Run(folder.location, execute(config, folder, address, started))
        except BaseException as error:
            log.info("stopped: %r", error)
            raise
