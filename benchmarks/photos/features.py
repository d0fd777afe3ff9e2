"""The data sets, and a trunk's features of their images, which are kept from one experiment to the next."""

import hashlib
import os
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from benchmarks.accuracy import shared_features
from benchmarks.common import RUNS
from distcl.data.formats import Request
from distcl.data.sources import open_source
from distcl.engine.reading import SHARD, Reader, _key
from distcl.models.embedder import Embedder
from distcl.models.pretrained import fetch
from distcl.settings import DataConfig
from distcl.settings.config import load_config

HERE = RUNS / "photos"


@cache
def images_of(name, split="train"):
    """Each class's files."""
    source = open_source(
        Request(DataConfig(source=name if name == "cifar100" else str(Path(os.environ["DISTCL_DATA"], name))))
    )
    pictures = source.splits[split]
    return {each: [pictures.items[row].read() for row in pictures.rows_of(each)] for each in source.classes}


def some_of_cifar():
    return {name: files[:20] for name, files in list(images_of("cifar100").items())[:40]}


def write_folders(root, classes):
    shutil.rmtree(root, ignore_errors=True)
    for name, files in classes.items():
        (root / name).mkdir(parents=True)
        for number, content in enumerate(files):
            (root / name / f"{number}.jpg").write_bytes(content)
    return root


class Features:
    def __init__(self, preset, *changes):
        config = load_config(preset, ["data.source=./photos", *changes])
        self.trunk, self.frame = fetch(config.method, config.data)
        self.cache = shared_features(None, self.frame, self.trunk)
        self.reader = Reader(
            torch.device("cuda" if torch.cuda.is_available() else "cpu"), self.frame, False, self.trunk
        )

    def of(self, files):
        missing = [file for file in files if _key(file) not in self.cache.known]
        for start in range(0, len(missing), SHARD):
            self.cache.add(self.reader.read({_key(file): file for file in missing[start : start + SHARD]}))
        return np.stack([self.cache.known[_key(file)].feature for file in files])

    def last_class_token(self, files):
        """The ViT's pooled output, at unit length."""
        width = self.trunk.features // (2 * len(self.trunk.token_blocks))
        return self.of(files)[:, -2 * width : -width]

    @contextmanager
    def remembered(self, files):
        """Inside it, distcl's verbs look these files' features up."""

        def digest(pixels):
            return hashlib.sha256(pixels.tobytes()).digest()

        def embed(self, split):
            return np.stack([known[digest(pixels)] for pixels in split.images])

        known = dict(zip((digest(self.frame.decode(file, "").pixels) for file in files), self.of(files)))
        with mock.patch.object(Embedder, "embed", embed):
            yield


def flat(classes):
    """The files, and their labels."""
    files = [file for each in classes.values() for file in each]
    return files, np.repeat(range(len(classes)), [len(each) for each in classes.values()])


def probe(train, labels, test, truth):
    """Logistic regression on all classes at once. Its penalty is chosen on a fifth of the training images."""
    held = np.arange(len(labels)) % 5 == 0
    train, test = (normalize(each.reshape(len(each), -1)) for each in (train, test))

    def fit(rows, strength):
        return LogisticRegression(C=strength, max_iter=300).fit(train[rows], labels[rows])

    best = max((10, 100, 1000, 10_000), key=lambda strength: fit(~held, strength).score(train[held], labels[held]))
    return fit(slice(None), best).score(test, truth)
