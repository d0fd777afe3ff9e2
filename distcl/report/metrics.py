"""Accuracy figures, all fractions from 0 to 1, from counts of right answers."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

Tally = list[list[int]]
"""For each class of a task: how many of its images were labelled right, and how many there are."""
History = Sequence[Sequence[Tally]]
"""Entry [t][j]: the tally of task j after learning task t."""


def tally(labels: np.ndarray, predicted: np.ndarray, classes: range) -> Tally:
    right = np.bincount(labels[labels == predicted], minlength=classes.stop)
    total = np.bincount(labels, minlength=classes.stop)
    return np.stack([right, total], axis=1)[classes.start :].tolist()


def accuracy(*tallies: Tally) -> float | None:
    """Over all images of the tallies; None where there are none."""
    right, total = np.sum(list(chain(*tallies)), axis=0).tolist()
    return right / total if total else None


def accuracy_figures(history: History) -> dict[str, Any]:
    matrix: list[list[Any]] = [[accuracy(each) for each in row] for row in history]
    curve = [accuracy(*row) for row in history]
    drops = [max(row[j] for row in matrix[j:-1]) - last for j, last in enumerate(matrix[-1][:-1]) if last is not None]
    return {
        "accuracy_matrix": matrix,
        "incremental_accuracy": curve,
        "final_accuracy": curve[-1],
        "average_incremental_accuracy": _mean(curve),
        "forgetting": _mean(drops) if len(matrix) > 1 else 0.0,
    }


def class_figures(history: History) -> dict[str, float | None]:
    """ESGR's three figures, in which every class counts alike."""
    final = _mean([accuracy([counts]) for each in history[-1] for counts in each])
    adaptation = _mean([accuracy([counts]) for row in history for counts in row[-1]])
    rate = (adaptation - final) / adaptation if adaptation and final is not None else None
    return {"final": final, "adaptation": adaptation, "forget_rate": rate}


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
