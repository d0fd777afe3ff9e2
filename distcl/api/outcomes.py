"""What the verbs that train give back."""

from dataclasses import dataclass, field
from typing import Any

from distcl.reporting.compare import Comparison


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand for its folder's path, and shows itself in a notebook."""

    path: str
    summary: dict[str, Any] = field(repr=False)
    """What its `summary.json` holds."""

    def __fspath__(self) -> str:
        return self.path

    def _repr_html_(self) -> str:
        from distcl.reporting.page import run_card  # Matplotlib is slow to import

        return run_card(self.summary, self.path)


@dataclass(frozen=True)
class Sweep:
    """A sweep whose runs have all been tried. It can stand for its folder's path, and shows itself in a notebook."""

    path: str
    comparison: Comparison = field(repr=False)
    failures: dict[str, str]
    """For each run that failed, why."""
    best: Run | None = None
    """If the sweep was tuned: the run with the highest final accuracy on validation data."""

    def __fspath__(self) -> str:
        return self.path

    def _repr_html_(self) -> str:
        return self.comparison._repr_html_()
