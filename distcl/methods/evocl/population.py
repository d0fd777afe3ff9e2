"""What a worker's copy of the parents can do, whichever the search."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np

from distcl.common.arrays import Weights

SnapshotT = TypeVar("SnapshotT")
SelectionT = TypeVar("SelectionT")


class Population(ABC, Generic[SnapshotT, SelectionT]):
    """A *selection* is what the driver has made of a generation's scores. It turns the parents into the next ones."""

    @abstractmethod
    def first_snapshot(self, weights: Weights) -> SnapshotT:
        """In which all parents have these weights."""

    @abstractmethod
    def snapshot(self, generation: int) -> SnapshotT:
        """Where the next round starts."""

    @abstractmethod
    def restore(self, snapshot: SnapshotT) -> None: ...

    @abstractmethod
    def select(self, generation: int, selection: SelectionT) -> None: ...

    @abstractmethod
    def best(self) -> Weights: ...

    @abstractmethod
    def checksum(self, _: int) -> np.ndarray: ...
