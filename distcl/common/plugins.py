"""Code that is not always there: the user's own, and optional extras."""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from itertools import chain, count
from pathlib import Path
from typing import Any

from distcl.errors import InputError

GIVEN: dict[str, object] = {}
"""The classes and functions that this program has put into a config, by name. They need no import, and so no trust."""


def name_of_own(code: Callable[..., object]) -> str:
    """`module:name`. Another of that name, as from a cell run again, gets `#2`, so that earlier runs keep theirs."""
    if not getattr(code, "__name__", "").isidentifier():
        raise InputError(f"{code!r:.80} has no name by which a stored run could find it: wrap it in a `def` or a class")
    plain = f"{code.__module__}:{code.__name__}"
    names = chain([plain], (f"{plain}#{number}" for number in count(2)))
    name = next(name for name in names if GIVEN.get(name, code) is code)
    GIVEN[name] = code
    return name


def import_own(name: str) -> Any:
    """`module:name`, from this program, an installed package or the current folder."""
    if name in GIVEN:
        return GIVEN[name]
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name.partition("#")[0])
    except (ImportError, AttributeError, ValueError) as error:
        hint = ". Define it again, in the program or notebook that opens the run" * name.startswith("__main__:")
        raise InputError(f"cannot import {name}: {error}{hint}") from None


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(f"this needs {module}, which the extra '{extra}' installs: pip install '.[{extra}]'")
