"""One run in Avalanche, fed as its own benchmarks are: `with_avalanche.py CONFIG.json`. It imports nothing of distcl.

The network, the optimiser, the batches and the epochs are those of the config. It prints the final accuracy.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import EWC, LwF, Naive
from avalanche.training.plugins import EvaluationPlugin
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.models.resnet import BasicBlock, conv1x1, conv3x3

AUGMENTATIONS = {"crop": transforms.RandomCrop(32, 4), "flip": transforms.RandomHorizontalFlip()}


class Arrays(torch.utils.data.Dataset):
    """As torchvision's MNIST and CIFAR are: arrays in memory that give PIL images."""

    def __init__(self, images, labels):
        self.images, self.targets = images, labels.tolist()

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        return Image.fromarray(self.images[row]), self.targets[row]


def network(method, inputs, classes):
    head = [nn.ReLU(), nn.Linear(method["latent"], classes)]
    if method["backbone"] == "mlp":
        (width,) = method["widths"]
        return nn.Sequential(
            nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, method["latent"]), *head
        )
    layers, width = [conv3x3(3, 16), nn.BatchNorm2d(16), nn.ReLU()], 16
    for outputs in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        shortcut = nn.Sequential(conv1x1(width, outputs, 2), nn.BatchNorm2d(outputs)) if outputs > width else None
        layers.append(BasicBlock(width, outputs, outputs // width, shortcut))
        width = outputs
    return nn.Sequential(*layers, nn.Conv2d(64, method["latent"], 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


def main(config):
    method, train, data = config["method"], config["method"]["train"], np.load(config["data"]["source"])
    sets = [Arrays(data[f"x_{split}"], data[f"y_{split}"]) for split in ("train", "test")]
    plain = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.4, 0.3)])
    augmented = transforms.Compose([*(AUGMENTATIONS[name] for name in train["augment"]), plain])
    stream = nc_benchmark(
        *sets, config["scenario"]["tasks"], False, shuffle=False, train_transform=augmented, eval_transform=plain
    )
    model = network(method, sets[0].images[0].size, stream.n_classes)
    if train["optimizer"] == "adam":
        optimizer = torch.optim.AdamW(model.parameters(), train["lr"], weight_decay=0)
    else:
        optimizer = torch.optim.SGD(model.parameters(), train["lr"], momentum=0.9)
    kind, own = {
        "finetune": (Naive, {}),
        "lwf": (LwF, {"alpha": 1, "temperature": 2}),
        "ewc": (EWC, {"ewc_lambda": 1}),
    }[method["name"]]
    strategy = kind(
        model=model,
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=train["batch_size"],
        train_epochs=train["epochs"],
        eval_mb_size=256,
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
        **own,
    )
    for task, experience in enumerate(stream.train_stream):
        strategy.train(experience)
        found = strategy.eval(stream.test_stream[: task + 1])
    print(*found.values())


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
