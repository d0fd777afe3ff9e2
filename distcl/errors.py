"""Failures that are reported by their message alone, without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class DistclError(Exception):
    """A failure with a known cause."""

    exit_status = 1


class InputError(DistclError):
    """The user's config, data or folder is at fault."""

    exit_status = 2


class DivergedError(DistclError):
    """A loss or a weight stopped being finite."""


def refuse_non_utf8(path: str) -> None:
    """Neither a config nor Arrow can hold such a path."""
    if path != path.encode(errors="replace").decode():
        raise InputError(f"the path {path!a} is not in UTF-8: rename it")


def at_most(lines: list[str], count: int) -> list[str]:
    """The first lines of a message, and how many more there are."""
    return lines if len(lines) <= count else [*lines[:count], f"and {len(lines) - count:,} more"]


def some_of(names: Sequence[str], count: int = 10) -> str:
    return ", ".join(names[:count]) + (", ..." if len(names) > count else "")


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: its nearest match, or else the choices."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"did you mean '{nearest[0]}'?"
    return f"choose from {some_of(known, 30)}"
