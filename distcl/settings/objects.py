"""Python objects among a run's settings. A config holds a name in the place of each."""

import os
from collections.abc import Mapping
from typing import Any

from distcl.common.plugins import name_of_own
from distcl.errors import InputError
from distcl.settings.sections import IN_PYTHON

CODE_KEYS = ("method.name", "method.backbone")


def without_data(tree: Mapping[str, Any]) -> tuple[dict[str, Any], object]:
    """A config or changes to one, with `IN_PYTHON` for any data that is no path; and that data, or None."""
    if "data.source" in tree:
        source, data = source_of(tree["data.source"])
        return {**tree, "data.source": source}, data
    section = tree.get("data")
    if isinstance(section, Mapping) and "source" in section:
        source, data = source_of(section["source"])
        return {**tree, "data": {**section, "source": source}}, data
    return dict(tree), None


def source_of(data: Any) -> tuple[str | os.PathLike[str], object]:
    """What `data.source` is for it, and the data itself if that is not enough to find it."""
    if data is None:
        raise InputError("data.source is None: give a path, a data set's name, or the data")
    return (data, None) if isinstance(data, str | os.PathLike) else (IN_PYTHON, data)


def with_code_named(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config or changes to one, with `module:name` for a method or a backbone that is given as a class."""

    def named(key: str, value: Any) -> Any:
        if key == "method" and isinstance(value, Mapping):
            return with_code_named(value, "method.")
        return name_of_own(value) if key in CODE_KEYS and callable(value) else value

    return {key: named(f"{prefix}{key}", value) for key, value in tree.items()}
