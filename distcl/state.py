"""All that a checkpoint holds, and the names of its parts."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from distcl.arrays import Tree
from distcl.config import Config
from distcl.data.frames import Frame
from distcl.data.scenarios import Past
from distcl.data.split import Inputs
from distcl.errors import InputError
from distcl.store.checkpoints import Checkpoints, DamagedError, section
from distcl.store.folder import RunFolder
from distcl.store.migrations import UNKNOWN, Parts


class Record(BaseModel, frozen=True):
    """What the driver knows of a run."""

    classes: list[str]
    """Names in the order learned, those of tasks to come included."""
    tasks: list[tuple[int, int]]
    """The range of classes of each finished task."""
    frame: Frame
    inputs: Inputs
    past: Past | None
    by_content: bool
    """Whether images are held out by their content, or by their position."""
    limits: list[float]
    fingerprint: str | None
    """Of the data. None until it has been read."""
    seconds: float = 0
    timeline: list[tuple[int, str, float, float]] = []

    def began_with(self, fingerprint: str) -> bool:
        return self.fingerprint in (fingerprint, UNKNOWN)


@dataclass(frozen=True)
class State:
    record: Record
    model: dict[str, Tree]
    """The method's state after the last finished task."""
    inherited: list[Tree] = field(default_factory=list)
    """The results of the tasks before an update."""
    results: list[Tree] = field(default_factory=list)
    """Each later task's tallies and metrics."""
    unfinished: Parts = field(default_factory=dict)
    """`work/TASK/NAME` and `metrics/TASK`, of the tasks that are under way."""

    @staticmethod
    def of(parts: Parts) -> "State":
        try:
            record = Record.model_validate(parts.get("run"))
        except ValidationError as error:
            raise DamagedError(f"the checkpoint does not describe a run: {error}") from None
        unfinished = {name: tree for name, tree in parts.items() if name.startswith(("work/", "metrics/"))}
        results = list(section(parts, "results").values())
        return State(record, section(parts, "model"), parts.get("inherited", []), results, unfinished)

    def parts(self, config: Config) -> Parts:
        parts: Parts = {"config": config.model_dump(exclude={"cluster"}), "run": self.record.model_dump()}
        parts |= {f"model/{name}": tree for name, tree in self.model.items()}
        parts |= {f"results/{index}": result for index, result in enumerate(self.results, len(self.inherited))}
        return parts | ({"inherited": self.inherited} if self.inherited else {}) | self.unfinished

    @property
    def history(self) -> list[Tree]:
        return self.inherited + self.results

    def noting(self, **changes: Any) -> "State":
        return dataclasses.replace(self, record=self.record.model_copy(update=changes))


def final_state(folder: RunFolder) -> State:
    return State.of(folder.final()[0])


def starting_state(folder: RunFolder, checkpoints: Checkpoints, config: Config) -> State | None:
    """The last whole checkpoint; else, for an update, the run that it builds on; else nothing."""
    try:
        if parts := checkpoints.load():
            return State.of(parts)
    except DamagedError:
        if not (folder.has("update.json") or folder.has("summary.json")):
            raise
    if origin := folder.origin():
        source = RunFolder(origin.location)
        try:
            parts, found = source.final()
        except InputError as error:
            raise InputError(f"{folder.location} needs the run that it updates: {error}") from None
        if found.model_hash != origin.model_hash:
            raise InputError(f"{origin.location} is no longer the run that {folder.location} updates")
        state = _inherit(State.of(parts), source.summary()["data_hash"] or parts["config"]["data"]["source"])
        checkpoints.save(state.parts(config))
        return state
    if folder.has("summary.json") and folder.summary()["inherited_tasks"]:
        raise DamagedError(f"{folder.location} has lost what it inherited, and cannot be repaired: update again")
    return None


def _inherit(final: State, data: str) -> State:
    record = final.record
    past = Past(record.classes, len(record.tasks), data, record.limits)
    return State(record, final.model, final.history).noting(past=past, fingerprint=None, seconds=0, timeline=[])
