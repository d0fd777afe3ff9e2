"""The images and the plug-in that the released runs were made from. Changing them makes the archives useless."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

PLUG_IN = """
from torch import nn


def thin(architecture):
    return [nn.Flatten(), nn.Linear(64, architecture.latent)]
"""


def write_inputs(root: Path) -> None:
    """Class folders `old` (0 to 3), `new` (6 and 7) and `known`, a flat `inbox`, and `plugged.py`."""
    digits = load_digits()
    images = (digits.images * 15).astype(np.uint8)
    for folder, labels, rows in (("old", "0123", range(20)), ("new", "67", range(20)), ("known", "01", range(20, 40))):
        for label in labels:
            (root / folder / label).mkdir(parents=True)
            for row in rows:
                Image.fromarray(images[digits.target == int(label)][row]).save(root / folder / label / f"{row}.png")

    (root / "inbox").mkdir()
    for number, image in enumerate(images[digits.target < 6][-24:]):
        forms = {
            "plain": image,
            # Each of these is brought to the model's input by a rule that a later release could change.
            "wide": np.pad(image, ((0, 0), (2, 6))),
            "clear": np.dstack([image, np.full_like(image, 60)]),
            "deep": image.astype(np.uint16) * 200,
        }
        for form, pixels in forms.items():
            Image.fromarray(pixels).save(root / f"inbox/{form}-{number:02}.png")
    (root / "plugged.py").write_text(PLUG_IN)
