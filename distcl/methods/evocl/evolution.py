"""The driver's half of evolution: it combines the children's scores, in one round trip a generation."""

from itertools import pairwise

import numpy as np

from distcl.arrays import Tree, Weights
from distcl.errors import DistclError, DivergedError
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.objective import PARTS
from distcl.methods.evocl.weighted import Scores
from distcl.methods.workspace import CURVE_POINTS, Workspace
from distcl.runtime.pool import Unit


def evolve(population: Unit, config: EvoCLConfig, start: Weights, generations: int, work: Workspace) -> Weights:
    """Returns the best individual of the last generation.

    Each round starts from a snapshot. A new worker or a resumed run replays the `select` calls since then.
    """
    state = work.saved.get("evolution")
    state = state or {"snapshot": population.call("around", start).result(), "first": 0, "selections": []}
    population.tell("restore", state["snapshot"], resets=True)
    for generation, selection in enumerate(state["selections"], state["first"]):
        population.tell("select", generation, selection)

    for generation in range(state["first"] + len(state["selections"]), generations):
        if len(state["selections"]) == config.round:
            _compare_copies(population)
            snapshot = population.call("snapshot", generation).result()
            state = {"snapshot": snapshot, "first": generation, "selections": []}
            population.tell("restore", snapshot, resets=True)
        selection, losses = advance(population, config, generation, work.task)
        if generation % max(1, generations // CURVE_POINTS) == 0:
            for part, loss in zip(PARTS, losses):
                work.record("evolution", part, loss, generation)
        state = state | {"selections": [*state["selections"], selection]}
        work.save("evolution", state)
        work.progress("generations", generation + 1, generations)
    _compare_copies(population)
    return population.call("best").result()


def advance(population: Unit, config: EvoCLConfig, generation: int, task: int) -> tuple[Tree, np.ndarray]:
    """One generation. Returns what makes the next parents, and the parts of the best parent's loss."""
    workers = min(population.pool.size, config.chunks)
    if config.selection == "weighted":
        scores, losses = _score_children(population, config, generation, workers)
        selection: Tree = scores
    else:
        scores = _score_everyone(population, config, generation, workers)
        selection = scores.sum(1).argsort(kind="stable")[: config.parents].tolist()
        losses = scores[selection[0]]
    if not np.isfinite(scores).all():
        key = "step" if config.selection == "weighted" else "mutation.sigma"
        raise DivergedError(
            f"a loss is no longer finite in task {task}, generation {generation}; try a lower method.{key}"
        )
    population.tell("select", generation, selection)
    return selection, losses


def _score_children(
    population: Unit, config: EvoCLConfig, generation: int, workers: int
) -> tuple[np.ndarray, np.ndarray]:
    """[λ, rows]: how each child changes each row's loss. Then the parts of the parent's loss."""
    shares: list[Scores] = population.map("score", range(workers), workers, generation)
    changes = np.empty((config.offspring, shares[0].changes.shape[1]), np.float32)
    for share in shares:
        changes[share.children] = share.changes
    return changes, shares[0].parent_losses


def _score_everyone(population: Unit, config: EvoCLConfig, generation: int, workers: int) -> np.ndarray:
    """[μ + λ, 3]: the parts of each parent's and each child's loss."""
    everyone = range(config.parents + config.offspring)
    bounds = (config.chunks * worker // workers * config.chunk for worker in range(workers + 1))
    return np.concatenate(population.map("score", [everyone[a:b] for a, b in pairwise(bounds)], generation))


def _compare_copies(population: Unit) -> None:
    checksums = population.map("checksum", range(population.pool.size))
    if not np.allclose(checksums, checksums[0], rtol=1e-3):
        raise DistclError("the workers' copies of the parents have drifted apart: a device computes wrongly")
