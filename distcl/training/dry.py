"""The workspace of a dry run: each long piece of work takes a few steps, and the time of the rest is estimated."""

from typing import TypeVar

from distcl.runtime.pool import Pool, Unit
from distcl.training.loop import Finished, Loop
from distcl.training.workspace import Workspace

R = TypeVar("R")

TIMED_SECONDS = 0.5


class DryWorkspace(Workspace):
    def __init__(self, seed: int, task: int, pool: Pool) -> None:
        super().__init__(seed, task, pool, TIMED_SECONDS)
        self.skipped: dict[str, float] = {}
        """The seconds that each piece of work would still take."""
        self.in_background: set[str] = set()

    def progress(self, name: str, done: int, total: int) -> None:
        spent, left = self._pace(name, done, total)
        if left is not None and spent >= TIMED_SECONDS:
            self.skipped.setdefault(name, left)

    def skips(self, name: str) -> bool:
        return name in self.skipped

    def _run_slice(self, name: str, loop: Unit[Loop[R]], seconds: float) -> None:
        def arrived(outcome: tuple[Finished[R], float]) -> None:
            finished, self.skipped[name] = outcome
            self._finish(name, finished)

        if loop.copies.rank:
            self.in_background.add(name)
        loop.call(Loop.cut_short, TIMED_SECONDS).on_result = arrived
