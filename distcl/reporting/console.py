"""Log lines and progress bars on stderr, the result table on stdout.

A log record with a `progress` attribute, (done, total, seconds left), is a bar on a terminal and an
occasional line anywhere else.
"""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.table import Table
from rich.text import Text

from distcl.common.signals import interrupting_on_sigterm
from distcl.reporting import assessment, wording
from distcl.reporting.compare import Comparison
from distcl.store.folder import Folder

log = logging.getLogger(__name__)

LINE_SECONDS = 15


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        if hasattr(record, "progress"):
            done, total, left = record.progress
            line += f": {round(done, 1)}/{total}" + (f", {wording.duration(left)} left" if left else "")
        return line


class _Occasionally(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.last = dict.fromkeys([False, True], time.monotonic())
        """When a line last came: the `whole` run's progress keeps a time of its own."""

    def filter(self, record: logging.LogRecord) -> bool:
        is_whole = hasattr(record, "whole")
        if hasattr(record, "progress") and time.monotonic() - self.last[is_whole] < LINE_SECONDS:
            return False
        self.last[is_whole] = time.monotonic()
        return True


class _LogFile(logging.FileHandler):
    """On a full disk it says nothing: the run's next real write reports that."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class _Bars(logging.Handler):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self.progress = progress
        self.bars: dict[str, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if not hasattr(record, "progress"):
            self.progress.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
            return
        done, total, left = record.progress
        if text not in self.bars:
            self.bars[text] = self.progress.add_task(text, total=total, left="")
        self.progress.update(self.bars[text], completed=done, left=f"{wording.duration(left)} left" if left else "")
        if done == total:
            self.progress.remove_task(self.bars.pop(text))


@contextmanager
def _handling(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("distcl")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.close()


def _plain(handler: logging.Handler, date_format: str) -> logging.Handler:
    handler.setFormatter(_Lines("%(asctime)s %(message)s", date_format))
    handler.addFilter(_Occasionally())
    return handler


@contextmanager
def logged(folder: Folder, progress: bool) -> Iterator[None]:
    """For a verb that trains: its log goes into the `folder`, and SIGTERM stops it as Ctrl-C does."""
    with interrupting_on_sigterm(), folder.log_file() as file:
        lines = _plain(_LogFile(file, encoding="utf-8", errors="backslashreplace"), "%Y-%m-%d %H:%M:%S")
        with _handling(lines):
            try:
                with showing_progress() if progress else nullcontext():
                    yield
            except BaseException as error:
                log.info("stopped: %r", error)
                raise


@contextmanager
def showing_progress(bars: bool = True) -> Iterator[None]:
    console = Console(stderr=True)
    if not (bars and console.is_terminal):
        with _handling(_plain(logging.StreamHandler(), "%H:%M:%S")):
            yield
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[left]}"),
    )
    progress = Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False)
    with progress, _handling(_Bars(progress)):
        yield


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, heading in enumerate(headings):
        table.add_column(Text(heading), justify="right" if position else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=1000).print(table)  # a terminal would otherwise cut figures short


def _print_titled(tables: list[wording.Table]) -> None:
    for title, headings, rows in tables:
        print(title)
        print_table(headings, rows)
        print()


def print_summary(summary: dict[str, Any], folder: str) -> None:
    _print_titled(wording.changes(summary))
    print_table([summary["method"], "Test", "Validation"], wording.figures(summary))
    _, meaning = wording.headline(summary)
    print("", meaning, wording.protocol(summary), wording.cost(summary), f"Saved in {folder}", sep="\n")


def print_assessment(found: dict[str, Any]) -> None:
    _print_titled(assessment.tables(found))
    print(*assessment.verdict(found), sep="\n")


def print_info(info: dict[str, Any]) -> None:
    def shown(value: object) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return f"{value:,}" if isinstance(value, int) else str(value or "–")

    print_table(["Class", "Images"], [[name, shown(count)] for name, count in info["classes"].items()])
    print()
    for key, value in (info | {"classes": len(info["classes"])}).items():
        print(f"{key.replace('_', ' ').capitalize()}: {shown(value)}")


def print_comparison(comparison: Comparison) -> None:
    _print_titled(comparison.as_text())
