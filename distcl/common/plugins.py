"""Code that is not always there: the user's own, and optional extras."""

import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

from distcl.errors import InputError


def import_own(name: str) -> Any:
    """`module:name`, from an installed package or from the current folder."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {name}: {error}") from None


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(f"this needs {module}, which the extra '{extra}' installs: pip install '.[{extra}]'")
