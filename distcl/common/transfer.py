"""Backward transfer (Lopez-Paz and Ranzato, NeurIPS 2017), for new runs and for those that were stored without it."""


def backward_transfer(matrix: list[list[float | None]]) -> float | None:
    """The mean change in the earlier tasks' accuracy, from when each was new to the end."""
    pairs = [(matrix[task][task], last) for task, last in enumerate(matrix[-1][: len(matrix) - 1])]
    changes = [last - first for first, last in pairs if first is not None and last is not None]
    return sum(changes) / len(changes) if changes else None
