"""What a dry run has found."""

from dataclasses import dataclass
from typing import NamedTuple

from rich.filesize import decimal

from distcl.errors import at_most, some_of
from distcl.reporting.wording import duration

SHOWN = 20


class PlannedTask(NamedTuple):
    classes: list[str]
    images: int
    domain: str | None


@dataclass(frozen=True, repr=False)
class Forecast:
    tasks: list[PlannedTask]
    workers: list[str]
    """Where each is, and on which device."""
    memory: dict[str, int]
    """Estimated bytes, by what takes them."""
    measured_memory: int
    """Bytes that the dry run held on this machine at its end, with its workers here."""
    seconds: float
    """Estimated, from the run's start to its end."""

    def __repr__(self) -> str:
        tasks = [
            f"task {index}: {images:,} images{f' from {domain}' if domain else ''} of {len(classes)} "
            f"class{'es' * (len(classes) > 1)} ({some_of(classes)})"
            for index, (classes, images, domain) in enumerate(self.tasks)
        ]
        memory = [
            f"{decimal(size)} for {what}" for what, size in sorted(self.memory.items(), key=lambda each: -each[1])
        ]
        sections = {
            "Tasks": at_most(tasks, SHOWN),
            "Workers": at_most(self.workers, SHOWN),
            "Memory": [f"{decimal(self.measured_memory)} in use on this machine, libraries included", *memory[:3]],
            "Time": [f"about {duration(self.seconds)}, estimated from a few steps"],
        }
        return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())
