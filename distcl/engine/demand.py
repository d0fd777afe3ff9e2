"""How many workers and threads are worth starting for a run."""

import math

from distcl.engine.setup import Setup
from distcl.runtime.capacity import Demand
from distcl.settings import MethodConfig

IMAGES_A_WORKER = 256
"""So many are worth another worker, to compute their features."""
WORK_A_THREAD = 2**23
"""Multiply-adds in a step's forward pass. With less for each, threads spend their time waiting for each other."""
MOST_THREADS = 16
SMALL_DATA_VALUES = 2**20
"""With fewer pixel values in all, a run is over before a second thread, or a baseline's second worker, has paid."""


def demand_of(method: MethodConfig, setup: Setup, step_work: int = 0) -> Demand:
    classes, images = len(setup.plan.classes), setup.plan.images
    units, steady = method.units(classes), method.steady_units(classes)
    threads = min(MOST_THREADS, max(1, step_work // WORK_A_THREAD))
    if setup.embedding_trunk:
        units, threads = max(units, images // IMAGES_A_WORKER), MOST_THREADS
    if images * math.prod(setup.frame.shape) < SMALL_DATA_VALUES:
        units, threads = units if method.distributed else 1, 1
    return Demand(units, steady, threads, needs_actors=method.distributed)
