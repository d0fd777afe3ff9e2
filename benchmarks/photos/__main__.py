import sys
from functools import partial

from benchmarks.common import load, publish
from benchmarks.photos import accuracy, choice, cost, serving, speed

PARTS = {
    "choice": choice.measure,
    "grocery": partial(accuracy.measure, "photos"),
    "grocery-large": partial(accuracy.measure, "photos-large"),
    "calibration": accuracy.other_methods,
    "speed": speed.measure,
    "serving": serving.measure,
    "cost": cost.measure,
}

for part in sys.argv[1:] or [part for part in PARTS if not load(f"photos/{part}")]:
    publish(f"photos/{part}", PARTS[part]())
