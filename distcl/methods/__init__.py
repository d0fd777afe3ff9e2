"""The methods. Importing their configs fills the registry; a config names the class that does the work."""

import importlib

from distcl.settings import METHODS

for _package in ("evocl", "seed", "esgr", "cleas", "kcema", "baselines"):
    importlib.import_module(f"{__name__}.{_package}.config")

__all__ = ["METHODS"]
