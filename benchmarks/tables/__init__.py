"""Fills the tables of the README and the docs from `results/`: `python -m benchmarks.tables`.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, and is what the function NAME returns.
"""

import re

from benchmarks.tables import accuracy, commands, gpu, photos, speed
from benchmarks.tables.stored import ROOT

TABLES = vars(accuracy) | vars(speed) | vars(gpu) | vars(photos) | vars(commands)


def filled(text):
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda m: f"{m[1]}\n{TABLES[m[2]]()}\n{m[3]}",
        text,
        flags=re.DOTALL,
    )


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
