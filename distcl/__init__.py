"""Continual learning on Ray. Importing this package loads neither torch nor Ray."""

import importlib
from typing import TYPE_CHECKING

from distcl.api import (
    Run,
    Sweep,
    edit,
    evaluate,
    export,
    info,
    load,
    predict,
    report,
    resume,
    run,
    serve,
    sweep,
    update,
)
from distcl.common.threads import spin_briefly
from distcl.errors import DistclError, InputError

if TYPE_CHECKING:
    from distcl.inference.model import Model
    from distcl.inference.prediction import Prediction
    from distcl.methods.base import Method

__all__ = [
    "DistclError",
    "InputError",
    "Method",
    "Model",
    "Prediction",
    "Run",
    "Sweep",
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

_NEED_TORCH = {"Method": "methods.base", "Model": "inference.model", "Prediction": "inference.prediction"}


def __getattr__(name: str) -> type:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'distcl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"distcl.{_NEED_TORCH[name]}"), name)
