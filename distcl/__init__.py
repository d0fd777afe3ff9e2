"""Continual learning on Ray. Importing this package loads neither torch nor Ray."""

from distcl.api import load, resume, run
from distcl.errors import DistclError, InputError

__all__ = ["DistclError", "InputError", "load", "resume", "run"]
