"""Finds a data set by name or path."""

import dataclasses
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from distcl.common.addresses import is_remote
from distcl.data.formats import Request, Source, read_listing, read_published
from distcl.data.formats.published import LAYOUTS
from distcl.data.images import Pictures
from distcl.data.listing import list_path
from distcl.data.remote import download, list_address
from distcl.errors import InputError, suggest
from distcl.settings import ARCHIVES, DATA_SETS, IN_PYTHON

# IDX files name no classes.
FASHION = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
NAMES = {"mnist": list("0123456789"), "fashion-mnist": FASHION}
TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}


def open_source(request: Request, given: object = None) -> Source:
    """`given`: the data itself, if the config says that it comes from Python."""
    source = request.config.source
    if source == IN_PYTHON:
        if given is None:
            raise InputError(
                'this run\'s data came from Python: give it again, as in distcl.resume(path, {"data.source": data})'
            )
        from distcl.data.formats.objects import read_object  # it imports torch

        return read_object(given, request)
    if request.config.named:
        return _named(source, request)
    if is_remote(source):
        found = read_listing(list_address(source), request)
        download(image for pictures in found.splits.values() for image in pictures.items)
        return found
    path = Path(source)
    if not path.exists():
        raise InputError(f"data.source: {path} does not exist; for a named data set, {suggest(path.name, DATA_SETS)}")
    return read_listing(list_path(path), request)


def _named(name: str, request: Request) -> Source:
    if name == "digits":
        return _digits()
    shelved = Path(os.environ.get("DISTCL_DATA") or os.devnull, name)
    if not shelved.exists():
        if name in ARCHIVES:
            raise InputError(f"$DISTCL_DATA/{name} does not exist. Make that folder, and unpack there {ARCHIVES[name]}")
        return _from_torchvision(name)
    listing, config = list_path(shelved), request.config
    if name in LAYOUTS and not any(file.suffix == ".parquet" for file in listing.files):
        return read_published(listing, name, request)
    if name == "cifar100" and not config.label_column:  # it has coarse labels too
        config = config.model_copy(update={"label_column": "fine_label"})
    return read_listing(listing, dataclasses.replace(request, config=config, numbered=NAMES.get(name, ())))


def _digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, names = (digits.images * 255 / 16).round().astype(np.uint8), digits.target.astype(str)
    test = np.arange(len(images)) // 10 % 5 == 0  # the set has no split, and its labels come in runs of ten
    splits = {
        "train": _pictures("digits", images[~test], names[~test]),
        "test": _pictures("digits", images[test], names[test]),
    }
    return Source(list("0123456789"), splits, "scikit-learn's digits")


def _from_torchvision(name: str) -> Source:
    cache = platformdirs.user_cache_path("distcl")
    try:
        sets = _cached_or_downloaded(name, cache)
    except (OSError, RuntimeError, EOFError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise InputError(
            f"could not download {name} into {cache}: {reason}\n"
            f"To work offline, put its Parquet or IDX files in $DISTCL_DATA/{name}."
        ) from None
    names = NAMES.get(name, sets[0].classes)
    splits = {
        split: _pictures(name, np.asarray(each.data), np.array(names)[np.asarray(each.targets)])
        for split, each in zip(("train", "test"), sets)
    }
    return Source(names, splits, f"torchvision's {name}")


def _cached_or_downloaded(name: str, cache: Path) -> list[Any]:
    """The training and the test set. A download moves into the cache whole, since a sweep's runs may all make one."""
    from torchvision import datasets

    kind = getattr(datasets, TORCHVISION[name])
    with suppress(RuntimeError):
        return [kind(cache, train) for train in (True, False)]
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        sets = [kind(scratch, train, download=True) for train in (True, False)]
        for path in Path(scratch).iterdir():
            with suppress(OSError):  # another run was first
                path.rename(cache / path.name)
    return sets


def _pictures(source: str, images: np.ndarray, names: np.ndarray) -> Pictures:
    origins = [f"{source}, image {row}" for row in range(len(images))]
    return Pictures(images.reshape(*images.shape[:3], -1), names.tolist(), origins)
