"""Accuracy figures, all fractions from 0 to 1, from counts of right answers. None is a figure that lacks its data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distcl.common.transfer import backward_transfer
from distcl.store.state import Tally

History = Sequence[Sequence[Tally | None]]
"""Entry [t][j]: the tally of task j after learning task t."""


def tally(labels: np.ndarray, predicted: np.ndarray) -> Tally:
    _, positions, total = np.unique(labels, return_inverse=True, return_counts=True)
    right = np.bincount(positions[labels == predicted], minlength=len(total))
    return np.stack([right, total], axis=1).tolist()


def accuracy(*tallies: Tally | None) -> float | None:
    """Over all images of the tallies."""
    if None in tallies:
        return None
    counts = [pair for each in tallies for pair in each or ()]
    return sum(right for right, _ in counts) / sum(total for _, total in counts) if counts else None


def accuracy_at_hand(tallies: Sequence[Tally | None]) -> float | None:
    """In an update, that is on its own data."""
    return accuracy(*(each for each in tallies if each is not None))


def difference(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b


def accuracy_figures(history: History) -> dict[str, Any]:
    matrix = [[accuracy(each) if each else None for each in row] for row in history]
    curve = [accuracy(*row) for row in history]
    return {
        "accuracy_matrix": matrix,
        "incremental_accuracy": curve,
        "final_accuracy": curve[-1],
        "average_incremental_accuracy": _mean(curve),
        "forgetting": None if curve[-1] is None else _forgetting(matrix),
        "backward_transfer": None if curve[-1] is None else backward_transfer(matrix),
    }


def _forgetting(matrix: list[list[float | None]]) -> float | None:
    """Over the earlier tasks that have images to measure it on."""
    earlier = matrix[-1][: len(matrix) - 1]
    drops = [max(row[j] or 0 for row in matrix[j:-1]) - last for j, last in enumerate(earlier) if last is not None]
    return _mean(drops) if earlier else 0.0


def class_figures(history: History) -> dict[str, float | None]:
    """ESGR's three figures, in which every class counts alike."""

    def by_class(tallies: Sequence[Tally | None]) -> float | None:
        return None if None in tallies else _mean([right / total for each in tallies for right, total in each or ()])

    final, adaptation = by_class(history[-1]), by_class([row[-1] for row in history])
    rate = (adaptation - final) / adaptation if adaptation and final is not None else None
    return {"final": final, "adaptation": adaptation, "forget_rate": rate}


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known and len(known) == len(values) else None
