"""The methods. Importing their configs fills the registry; a config names the class that does the work."""

import importlib

for _package in ("evocl", "seed", "esgr", "cleas", "kcema", "baselines"):
    importlib.import_module(f"{__name__}.{_package}.config")
