"""What a run keeps of its data once that is gone."""

from dataclasses import dataclass

Shape = tuple[int, int, int]
"""Channels, height, width."""


@dataclass(frozen=True)
class Inputs:
    """The images' shape, and the mean and deviation (0 to 1) by which each channel is standardised."""

    shape: Shape
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @staticmethod
    def neutral(shape: Shape) -> "Inputs":
        """Standardising by these changes nothing."""
        return Inputs(shape, mean=(0.0,) * shape[0], std=(1.0,) * shape[0])


@dataclass(frozen=True)
class Past:
    """What an update starts from."""

    classes: list[str]
    tasks: int
    data: str
    """The hash of what it learned from, or that data set's name."""
    limits: list[float]
    """For each class, the draw below which an image may be held out; see `holdouts.by_content`."""
