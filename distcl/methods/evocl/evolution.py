"""The driver's half of evolution: it combines the children's scores, in one round trip a generation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Generic

import numpy as np

from distcl.common.arrays import Weights
from distcl.data.split import Split
from distcl.errors import DistclError, DivergedError
from distcl.methods.evocl.objective import PARTS, Problem
from distcl.methods.evocl.population import Population, SelectionT, SnapshotT
from distcl.methods.evocl.truncation import TruncationPopulation, TruncationSnapshot
from distcl.methods.evocl.weighted import WeightedPopulation, WeightedSnapshot
from distcl.runtime.pool import Unit
from distcl.training.workspace import CURVE_POINTS, Workspace


@dataclass(frozen=True)
class Round(Generic[SnapshotT, SelectionT]):
    """A new worker or a resumed run starts from the snapshot, and replays the selections."""

    snapshot: SnapshotT
    first: int
    """The generation at which it began."""
    selections: list[SelectionT]


class Search(ABC, Generic[SnapshotT, SelectionT]):
    population: Unit[Population[SnapshotT, SelectionT]]
    round_type: type[Round[SnapshotT, SelectionT]]
    step_key: ClassVar[str]
    """The key to lower if the search diverges."""

    def __init__(self, problem: Problem, work: Workspace) -> None:
        self.config, self.generations, self.work = problem.config, problem.generations, work

    @abstractmethod
    def score(self, generation: int, workers: int) -> tuple[SelectionT, np.ndarray]:
        """Returns the selection, and the `PARTS` of the best parent's loss."""

    def evolve(self, start: Weights) -> Weights:
        """Returns the best individual of the last generation."""
        current = self.work.load("evolution", self.round_type)
        if current is None:
            current = Round(self.population.call(Population.first_snapshot, start).result(), 0, [])
        self.begin_round(current)

        for generation in range(current.first + len(current.selections), self.generations):
            if len(current.selections) == self.config.round:
                self._compare_copies()
                current = Round(self.population.call(Population.snapshot, generation).result(), generation, [])
                self.begin_round(current)
            selection, losses = self.advance(generation)
            if generation % max(1, self.generations // CURVE_POINTS) == 0:
                for part, loss in zip(PARTS, losses):
                    self.work.record("evolution", part, loss, generation)
            current = replace(current, selections=[*current.selections, selection])
            self.work.save("evolution", current)
            self.work.progress("generations", generation + 1, self.generations)
            if self.work.skips("generations"):
                break
        self._compare_copies()
        return self.population.call(Population.best).result()

    def begin_round(self, current: Round[SnapshotT, SelectionT]) -> None:
        self.population.reset(Population.restore, current.snapshot)
        for generation, selection in enumerate(current.selections, current.first):
            self.population.tell(Population.select, generation, selection)

    def advance(self, generation: int) -> tuple[SelectionT, np.ndarray]:
        """One generation."""
        selection, losses = self.score(generation, workers=min(self.work.pool.size, self.config.chunks))
        self.population.tell(Population.select, generation, selection)
        return selection, losses

    def refuse_divergence(self, scores: np.ndarray, generation: int) -> None:
        if not np.isfinite(scores).all():
            where = f"task {self.work.task}, generation {generation}"
            raise DivergedError(f"a loss is no longer finite in {where}; try a lower method.{self.step_key}")

    def _compare_copies(self) -> None:
        checksums = self.population.map(Population.checksum, range(self.work.pool.size))
        if not np.allclose(checksums, checksums[0], rtol=1e-3):
            raise DistclError("the workers' copies of the parents have drifted apart: a device computes wrongly")


class WeightedSearch(Search[WeightedSnapshot, np.ndarray]):
    """A selection is [λ, rows]: how each child changes each row's loss."""

    population: Unit[WeightedPopulation]
    round_type, step_key = Round[WeightedSnapshot, np.ndarray], "step"

    def __init__(self, problem: Problem, data: Split, work: Workspace) -> None:
        super().__init__(problem, work)
        self.population = work.pool.host(WeightedPopulation, work.key, problem, data)

    def score(self, generation: int, workers: int) -> tuple[np.ndarray, np.ndarray]:
        shares = self.population.map(WeightedPopulation.score, range(workers), workers, generation)
        changes = np.empty((self.config.offspring, shares[0].changes.shape[1]), np.float32)
        for share in shares:
            changes[share.children] = share.changes
        self.refuse_divergence(changes, generation)
        return changes, shares[0].parent_losses


class TruncationSearch(Search[TruncationSnapshot, list[int]]):
    """A selection is the numbers of the μ best among the parents and their children."""

    population: Unit[TruncationPopulation]
    round_type, step_key = Round[TruncationSnapshot, list[int]], "mutation.sigma"

    def __init__(self, problem: Problem, data: Split, work: Workspace) -> None:
        super().__init__(problem, work)
        self.population = work.pool.host(TruncationPopulation, work.key, problem, data)

    def score(self, generation: int, workers: int) -> tuple[list[int], np.ndarray]:
        config = self.config
        everyone = range(config.parents + config.offspring)
        bounds = (config.chunks * worker // workers * config.chunk_size for worker in range(workers + 1))
        shares = [everyone[start:stop] for start, stop in pairwise(bounds)]
        losses = np.concatenate(self.population.map(TruncationPopulation.score, shares, generation))
        self.refuse_divergence(losses, generation)
        survivors = losses.sum(1).argsort(kind="stable")[: config.parents].tolist()
        return survivors, losses[survivors[0]]


SEARCHES: dict[str, type[WeightedSearch | TruncationSearch]] = {
    "weighted": WeightedSearch,
    "truncation": TruncationSearch,
}
