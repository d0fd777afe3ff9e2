"""Ray Tune's search spaces and its early stopping. Neither starts Ray: trials are a sweep's ordinary runs."""

from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.sample import Domain

__all__ = ["Domain", "EarlyStopping", "between", "one_of"]

FIRST_CUT = 2
"""Tasks. One alone says nothing about forgetting."""
KEPT = 2
"""One trial in so many goes on, after `FIRST_CUT` tasks and again after each `KEPT` times as many."""
MOST_TASKS = 1000


def one_of(values: list[Any]) -> Domain:
    return tune.choice(values)


def between(low: float, high: float, whole: bool) -> Domain:
    """With both ends. A range that spans a factor of ten is drawn evenly in the logarithm."""
    is_wide = 0 < 10 * low <= high
    if whole:
        return (tune.lograndint if is_wide else tune.randint)(int(low), int(high) + 1)
    return (tune.loguniform if is_wide else tune.uniform)(low, high)


class EarlyStopping:
    """Asynchronous successive halving (Li et al., MLSys 2020), so no trial ever waits for another."""

    def __init__(self) -> None:
        self._scheduler: Any = ASHAScheduler(
            "tasks", "accuracy", "max", MOST_TASKS, FIRST_CUT, KEPT, stop_last_trials=False
        )

    def goes_on(self, name: str, tasks: int, accuracy: float) -> bool:
        trial = SimpleNamespace(trial_id=name)
        self._scheduler.on_trial_add(None, trial)
        return self._scheduler.on_trial_result(None, trial, {"tasks": tasks, "accuracy": accuracy}) != "STOP"
