"""Which of a class's images are held out for testing and validation, where the data does not say."""

import math
from typing import NamedTuple

import numpy as np

from distcl.common.randomness import numpy_rng, seed_of


class Shares(NamedTuple):
    test: float
    validation: float
    """Of what the test share leaves."""


class Sides(NamedTuple):
    """Rows of a class's images."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def by_content(digests: np.ndarray, shares: Shares, limit: float) -> tuple[Sides, float]:
    """An image's content gives it a draw from 0 to 1, and the low draws are held out.

    So copies of an image share a side, in this run, in its updates and for every seed. No image that the class has
    ever learned has a draw below `limit`, and only such draws are held out. Its next limit is returned with the sides.
    """
    draws = np.array([seed_of(0, "hold-out", digest) / 2**63 for digest in digests.tolist()])
    held_out = shares.test + shares.validation * (1 - shares.test)
    limit = min(limit, held_out, float(draws.max()) if len(draws) else limit)  # a class always learns something
    test = draws < min(shares.test, limit)
    order = np.argsort(digests, kind="stable")  # so that the files' names change nothing
    sides = draws >= limit, (draws < limit) & ~test, test
    return Sides(*(order[side[order]] for side in sides)), limit


def by_position(count: int, shares: Shares, seed: int, test_seed: int, name: str) -> Sides:
    """Exact shares, for a named data set, whose rows never change. The draw depends on a seed and the class alone."""
    train, held_out = np.arange(count), {}
    for purpose, own_seed in (("test", test_seed), ("validation", seed)):
        size = math.ceil(shares.test * len(train)) if purpose == "test" else round(shares.validation * len(train))
        shuffled, size = numpy_rng(own_seed, purpose, name).permutation(train), min(size, len(train) - 1)
        train, held_out[purpose] = np.sort(shuffled[size:]), np.sort(shuffled[:size])
    return Sides(train, **held_out)
