"""How far a whole run has come, between the ends of its tasks too."""

import logging
import time

log = logging.getLogger(__name__)

MOST_OF_A_TASK = 0.95


class RunProgress:
    """The tasks to come are taken to be as long as the earlier ones, or in the first task as that one."""

    def __init__(self, done: int, total: int) -> None:
        self.first, self.done, self.total = done, done, total
        self.begun = self.task_begun = time.monotonic()
        self.share = 0.0
        """Of the task in hand. It never falls."""

    def note(self, job_left: float | None = None) -> None:
        """`job_left`: the seconds that a part of the task in hand still needs."""
        spent, finished = time.monotonic() - self.task_begun, self.done - self.first
        usual = (self.task_begun - self.begun) / finished if finished else None
        left = None
        if usual or job_left:
            this_task = max(usual or 0, spent + (job_left or 0))
            self.share = max(self.share, min(MOST_OF_A_TASK, spent / this_task))
            left = this_task - spent + (self.total - self.done - 1) * (usual or this_task)
        log.info("tasks", extra={"progress": (self.done + self.share, self.total, left), "whole": True})

    def finish_task(self) -> None:
        self.done, self.share, self.task_begun = self.done + 1, 0.0, time.monotonic()
