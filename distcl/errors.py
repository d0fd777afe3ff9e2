"""Failures that are reported by their message alone, without a traceback."""

import difflib
from collections.abc import Iterable


class DistclError(Exception):
    """A failure with a known cause."""

    exit_status = 1


class InputError(DistclError):
    """The user's config, data or folder is at fault."""

    exit_status = 2


class DivergedError(DistclError):
    """A loss or a weight stopped being finite."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: its nearest match, or else the choices."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"did you mean '{nearest[0]}'?"
    return "choose from " + ", ".join(known[:30]) + (", ..." if len(known) > 30 else "")
