"""Data sets in the forms that the benchmarks of whole commands take."""

import numpy as np
from PIL import Image

from benchmarks.common import RUNS
from distcl.data.formats import Request
from distcl.data.frames import Frame
from distcl.data.images import Selection, decode_all
from distcl.data.pixels import header_of
from distcl.data.sources import open_source
from distcl.settings import DataConfig


def arrays_of(name, classes, split):
    """Images [N, H, W(, 3)] and labels, of a named data set's first classes."""
    source = open_source(Request(DataConfig(source=name)))
    pictures = source.splits[split]
    header = header_of(pictures.items[0])
    selections = [Selection(pictures, pictures.rows_of(each)) for each in source.classes[:classes]]
    decoded = [each.values for each in decode_all(selections, Frame((3 if header.colour else 1, *header.size)), False)]
    return np.concatenate(decoded).transpose(0, 2, 3, 1).squeeze(), np.repeat(range(classes), list(map(len, decoded)))


def as_npz(name, classes):
    path = RUNS / "inputs" / f"{name}-{classes}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (x_train, y_train), (x_test, y_test) = (arrays_of(name, classes, split) for split in ("train", "test"))
        np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return path


def as_folders(name, classes, each):
    """PNG files of the first test images of these classes, enlarged so that no preset was tuned to them."""
    root = RUNS / "inputs" / f"{name}-{classes.start}-{classes.stop}-{each}"
    if not root.exists():
        images, labels = arrays_of(name, classes.stop, "test")
        for label in classes:
            (folder := root.with_suffix(".partial") / f"class {label}").mkdir(parents=True, exist_ok=True)
            for number, image in enumerate(images[labels == label][:each]):
                Image.fromarray(image).resize((32, 32)).save(folder / f"{number}.png")
        root.with_suffix(".partial").rename(root)
    return root
