"""The driver's half of evolution: (μ+λ) selection, one round trip a generation."""

from itertools import pairwise

import numpy as np

from distcl.arrays import Weights
from distcl.errors import DistclError, DivergedError
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.objective import PARTS
from distcl.methods.workspace import CURVE_POINTS, Workspace
from distcl.runtime.pool import Unit


def evolve(population: Unit, config: EvoCLConfig, start: Weights, generations: int, work: Workspace) -> Weights:
    """Returns the best individual of the last generation.

    Each round starts from a snapshot. A new worker or a resumed run replays the selections since then.
    """
    state = work.saved.get("evolution")
    state = state or {"snapshot": population.call("around", start).result(), "first": 0, "survivors": []}
    population.tell("restore", state["snapshot"], resets=True)
    for generation, survivors in enumerate(state["survivors"], state["first"]):
        population.tell("select", generation, survivors)

    for generation in range(state["first"] + len(state["survivors"]), generations):
        if len(state["survivors"]) == config.round:
            _compare_copies(population)
            state = {"snapshot": population.call("snapshot", generation).result(), "first": generation, "survivors": []}
            population.tell("restore", state["snapshot"], resets=True)
        survivors, losses = advance(population, config, generation, work.task)
        if generation % max(1, generations // CURVE_POINTS) == 0:
            for part, loss in zip(PARTS, losses):
                work.record("evolution", part, loss, generation)
        state = state | {"survivors": [*state["survivors"], survivors]}
        work.save("evolution", state)
        work.progress("generations", generation + 1, generations)
    _compare_copies(population)
    return population.call("best").result()


def advance(population: Unit, config: EvoCLConfig, generation: int, task: int) -> tuple[list[int], np.ndarray]:
    """One generation. Returns its survivors, best first, and the parts of the best one's loss."""
    workers = min(population.pool.size, config.chunks)
    everyone = range(config.parents + config.offspring)
    bounds = (config.chunks * worker // workers * config.chunk for worker in range(workers + 1))
    losses = np.concatenate(population.map("score", [everyone[a:b] for a, b in pairwise(bounds)], generation))
    if not np.isfinite(losses).all():
        raise DivergedError(
            f"a loss is no longer finite in task {task}, generation {generation}; try a lower method.mutation.sigma"
        )
    survivors = losses.sum(1).argsort(kind="stable")[: config.parents].tolist()
    population.tell("select", generation, survivors)
    return survivors, losses[survivors[0]]


def _compare_copies(population: Unit) -> None:
    checksums = population.map("checksum", range(population.pool.size))
    if not np.allclose(checksums, checksums[0], rtol=1e-3):
        raise DistclError("the workers' copies of the parents have drifted apart: a device computes wrongly")
