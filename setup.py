"""Ships the top-level `configs/` folder as `distcl/presets`; all else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["distcl*"]), "distcl.presets", "distcl.presets.compare", "distcl.presets.paper"],
    package_dir={"distcl.presets": "configs"},
    package_data={"": ["*.yaml", "*.jinja", "py.typed"]},
)
