"""What each worker did and when, in a number of spans that does not grow with the calls."""

from dataclasses import dataclass, replace

GAP_SECONDS = 0.2
"""A worker's spans of the same work are one, if they are closer than this."""
MOST_SPANS = 1000


@dataclass(slots=True)
class Span:
    """A worker's time on units of one class."""

    worker: int
    work: str
    start: float
    stop: float


class Timeline:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._latest: dict[int, Span] = {}
        self._limit = MOST_SPANS

    def note(self, span: Span) -> None:
        last = self._latest.get(span.worker)
        if last and last.work == span.work and span.start - last.stop < GAP_SECONDS:
            last.stop = span.stop
            return
        self._latest[span.worker] = span
        self.spans.append(span)
        if len(self.spans) > self._limit:
            self.spans, self._latest = coarsened(self.spans, MOST_SPANS // 2), {}
            self._limit = max(MOST_SPANS, 2 * len(self.spans))


def coarsened(spans: list[Span], most: int = MOST_SPANS) -> list[Span]:
    """Closes ever longer gaps, until `most` spans are left, or one for each worker and kind of work."""
    most, gap = max(most, len({(span.worker, span.work) for span in spans})), GAP_SECONDS
    while len(spans) > most:
        merged: list[Span] = []
        latest: dict[tuple[int, str], Span] = {}
        for span in spans:
            last = latest.get((span.worker, span.work))
            if last and span.start - last.stop < gap:
                last.stop = span.stop
            else:
                merged.append(replace(span))
                latest[span.worker, span.work] = merged[-1]
        spans, gap = merged, 2 * gap
    return spans
