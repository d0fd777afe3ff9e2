"""What is asked about an image, and the answer."""

from collections.abc import Sequence
from typing import NamedTuple, Self


class Question(NamedTuple):
    task: int | None = None
    top_k: int = 1
    reject: bool = False


class _Row(NamedTuple):
    input: str
    """The file, or the position among the inputs."""
    label: str
    """Empty for a stranger that `reject` has found."""
    confidence: float


class Prediction(_Row):
    """An image's most probable class, and that class's probability. It unpacks as `input, label, confidence`."""

    top: Sequence[tuple[str, float]] = ()
    """The `top_k` most probable classes, with their probabilities; also for a stranger."""
    novelty: float | None = None
    """With `reject`. Higher is stranger."""

    @classmethod
    def of(cls, name: str, top: list[tuple[str, float]]) -> Self:
        prediction = cls(name, *top[0])
        prediction.top = top
        return prediction

    def judged(self, novelty: float, threshold: float) -> Self:
        prediction = self._replace(label="" if novelty > threshold else self.label)
        prediction.top, prediction.novelty = self.top, novelty
        return prediction

    def columns(self) -> dict[str, str | float]:
        """As a row of the `predict` command."""
        row: dict[str, str | float] = self._asdict()
        for rank, (label, confidence) in enumerate(self.top[1:], 2):
            row |= {f"label_{rank}": label, f"confidence_{rank}": confidence}
        return row if self.novelty is None else row | {"novelty": self.novelty}
