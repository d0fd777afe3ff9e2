"""Continual learning on Ray. Importing this package loads neither torch nor Ray."""

import importlib
from typing import TYPE_CHECKING

from distcl.api.comparing import report, sweep
from distcl.api.outcomes import Run, Sweep
from distcl.api.stored import edit, evaluate, export, info, load, predict, serve
from distcl.api.training import resume, run, update
from distcl.common.threads import spin_briefly
from distcl.errors import DistclError, InputError

if TYPE_CHECKING:
    from distcl.inference.model import Model
    from distcl.inference.prediction import Prediction
    from distcl.methods.base import Method
    from distcl.testing import check_method

__all__ = [
    "DistclError",
    "InputError",
    "Method",
    "Model",
    "Prediction",
    "Run",
    "Sweep",
    "check_method",
    "edit",
    "evaluate",
    "export",
    "info",
    "load",
    "predict",
    "report",
    "resume",
    "run",
    "serve",
    "sweep",
    "update",
]

spin_briefly()

_NEED_TORCH = {
    "Method": "methods.base",
    "Model": "inference.model",
    "Prediction": "inference.prediction",
    "check_method": "testing",
}


def __getattr__(name: str) -> object:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'distcl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"distcl.{_NEED_TORCH[name]}"), name)
