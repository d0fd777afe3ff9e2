"""Says what a run would learn, where, and at what cost. It tries the real method on the real workers, in short."""

import logging
import math
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil

from distcl.common.randomness import numpy_rng
from distcl.common.torch_settings import threads, usual_modes
from distcl.data.images import Images, Selection
from distcl.data.scenarios import Scenario
from distcl.engine.evaluation import Evaluator
from distcl.engine.launch import first_inputs, outline_of, scale_of, start_workers
from distcl.engine.reading import SHARD, read_on_workers
from distcl.engine.setup import Setup, set_up
from distcl.methods.base import create_method
from distcl.reporting.forecast import Forecast, PlannedTask
from distcl.runtime.connect import Cluster
from distcl.runtime.pool import Pool
from distcl.settings.config import Config
from distcl.store.folder import Folder
from distcl.training.dry import DryWorkspace

log = logging.getLogger(__name__)

LEAST_TASKS, ENOUGH_SECONDS = 2, 20
"""Once both are reached, the remaining tasks are taken to be like the last one tried."""


class Cost(NamedTuple):
    """A task's, in seconds."""

    spent: float
    in_turn: float
    """Skipped work that the method waits for, piece by piece."""
    in_background: list[float]
    """Skipped jobs that any workers can share."""


def dry_run(config: Config, cluster: Cluster, given: object, started: float) -> Forecast:
    """`started`: when the verb began, by `time.monotonic`."""
    with usual_modes(), threads(1):
        setup = set_up(config, None, given)
        config, pool, images = start_workers(config, setup, cluster)
        reading = 0.0
        if images is None:
            images, reading = _stand_ins(setup, pool)
        scenario = setup.plan.scenario(images, setup.by_content)
        before = time.monotonic() - started + reading
        first, *later = _task_costs(config, setup, scenario, pool)
        needs = outline_of(config, setup).needs(scale_of(setup.plan))
    return Forecast(
        tasks=[_planned(scenario, position) for position in range(len(scenario.tasks))],
        workers=pool.backend.describe(),
        memory={"the images": _image_bytes(setup)} | {each.what: each.size(True) for each in needs},
        measured_memory=_memory_in_use(),
        seconds=before + _seconds([first], pool.size) + _seconds(later, pool.size),
    )


def _task_costs(config: Config, setup: Setup, scenario: Scenario, pool: Pool) -> list[Cost]:
    method = create_method(config.method, first_inputs(setup, scenario), pool, setup.model, tasks=[])
    evaluator, costs = Evaluator(scenario, config.scenario, inherited=[]), list[Cost]()
    for task in scenario.tasks:
        if len(costs) >= LEAST_TASKS and sum(each.spent for each in costs) > ENOUGH_SECONDS:
            break
        log.info("trying a few steps of task %d", task.index)
        work, begun = DryWorkspace(config.seed, task.index, pool), time.monotonic()
        method.prepare(task, work)
        method.learn(scenario.with_earlier_data(task) if config.method.sees_old_data else task, work)
        method.tasks.append(task.classes)
        evaluator.measure(method)
        in_turn = sum(seconds for name, seconds in work.skipped.items() if name not in work.in_background)
        costs.append(Cost(time.monotonic() - begun, in_turn, [work.skipped[name] for name in work.in_background]))
    return costs + costs[-1:] * (len(scenario.tasks) - len(costs))


def _seconds(costs: list[Cost], workers: int) -> float:
    in_turn, jobs = sum(each.in_turn for each in costs), [job for each in costs for job in each.in_background]
    return sum(each.spent for each in costs) + max(in_turn + max(jobs, default=0), (in_turn + sum(jobs)) / workers)


def _stand_ins(setup: Setup, pool: Pool) -> tuple[list[Images], float]:
    """Repeats of a few images, for a data set that is slow to read; and the seconds that the rest would take."""
    train, rng = setup.plan.source.splits["train"], numpy_rng("dry run")
    rows = rng.permutation(len(train))[: (SHARD + 1) * pool.size].tolist()
    with tempfile.TemporaryDirectory() as scratch:
        read_on_workers(setup, pool, Folder(scratch), [Selection(train, [row]) for row in rows[: pool.size]])  # imports
        begun = time.monotonic()
        (sample,) = read_on_workers(setup, pool, Folder(scratch), [Selection(train, rows)])
        seconds = (time.monotonic() - begun) * max(0, setup.plan.images / max(1, len(rows) - pool.size) - 1)

    def stand_in(count: int) -> Images:
        values = sample.values[rng.integers(len(rows), size=count)]
        if setup.embedding_trunk:  # repeats alone would have a singular covariance
            values = values + sample.values.std() * rng.standard_normal(values.shape, np.float32)
        return Images(values, rng.integers(2**63, size=count, dtype=np.uint64))

    return [stand_in(len(each.rows)) for each in setup.plan.selections], seconds


def _planned(scenario: Scenario, position: int) -> PlannedTask:
    task, domain = scenario.tasks[position], scenario.domains[position] if scenario.domains else None
    return PlannedTask(scenario.names_in(task), len(task.train), domain)


def _image_bytes(setup: Setup) -> int:
    plan = setup.plan
    if setup.embedding_trunk:
        return 4 * setup.embedding_trunk.features * plan.images
    held = plan.images if plan.fits_in_memory(setup.frame) else plan.learned_images(all_tasks=False)
    return held * math.prod(setup.frame.shape)


def _memory_in_use() -> int:
    """By this process and those that it has started. Pages that they share count once."""
    own, total = psutil.Process(), 0
    for child in own.children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total + own.memory_info().rss
