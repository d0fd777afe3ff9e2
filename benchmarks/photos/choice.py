"""The preset's size, features and head, by accuracy on training images that are held out."""

import pkgutil

import numpy as np
import torch

from benchmarks.photos.features import Features, flat, images_of, probe, some_of_cifar
from distcl.data.split import Split
from distcl.settings.config import load_config

LEARNED, ALL = 8, 20
"""Images of a class. With more to learn from, every choice gets nearly all of the groceries right."""
HEADS = {
    "lda": [{}],
    "fecam": [{"covariance": "common", "shrink_diagonal": value} for value in (0.1, 1, 10)],
    "dsal": [{"ridge": value, "expansion": 2048} for value in (1e-3, 1e-2, 0.1)],
    "ranpac": [{"expansion": 5000}],
}
"""A rival gets the best of its settings on these very images."""


def accuracy(name, keys, features, labels, learn):
    config, cpu = load_config({"method": {"name": name, "pretrained": "vit"} | keys}).method, torch.device("cpu")
    method = pkgutil.resolve_name(config.implementation)
    data = Split(features[learn, :, 0, 0], labels[learn])
    readout = method.readout(cpu, config, method.fitter(cpu, config, None).fit_split(data, labels.max() + 1, (0,)))
    return float((readout(torch.tensor(features[~learn, :, 0, 0])).argmax(1).numpy() == labels[~learn]).mean())


def measure():
    sets = {"grocery": {name: files[:ALL] for name, files in images_of("grocery").items()}, "cifar100": some_of_cifar()}
    rows = []
    for size in (112, 168, 224, 280):
        trunk = Features("photos", f"data.image_size={size}")
        for data, classes in sets.items():
            files, labels = flat(classes)
            learn = np.concatenate([np.arange(len(each)) < LEARNED for each in classes.values()])
            for kind, features in (("pooled", trunk.last_class_token(files)), ("tokens", trunk.of(files))):
                row = {"size": size, "features": kind, "data": data, "images": int((~learn).sum())}
                for name, settings in HEADS.items() if size == 224 else [("lda", [{}])]:
                    row[name] = max(accuracy(name, keys, features, labels, learn) for keys in settings)
                if size == 224:
                    row["logistic"] = probe(features[learn], labels[learn], features[~learn], labels[~learn])
                rows.append(row)
    return {"rows": rows}
