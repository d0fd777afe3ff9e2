"""Continual learning on Ray. Importing this package loads neither torch nor Ray."""

from distcl.api import evaluate, export, load, predict, report, resume, run, sweep, update
from distcl.errors import DistclError, InputError

__all__ = [
    "DistclError",
    "InputError",
    "evaluate",
    "export",
    "load",
    "predict",
    "report",
    "resume",
    "run",
    "sweep",
    "update",
]
