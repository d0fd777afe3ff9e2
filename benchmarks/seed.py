"""`seed-cifar20` against a plain PyTorch version, and Gaussian scoring: `python -m benchmarks.seed`."""

import copy
import itertools
import shutil
import time

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.accuracy import run_seed
from benchmarks.common import RUNS, by_precision, in_turns, publish, seconds
from distcl.data.frames import Frame
from distcl.data.images import decode_all
from distcl.data.scenarios import Plan
from distcl.models.backbones import Architecture
from distcl.models.gaussians import Gaussians, LogLikelihoods
from distcl.settings.config import load_config

BATCH, SEED = 128, 2
AUGMENT = transforms.Compose([transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()])


class Images(torch.utils.data.Dataset):
    def __init__(self, split, transform):
        self.images, self.labels, self.transform = split.images.transpose(0, 2, 3, 1), split.labels, transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.transform(Image.fromarray(self.images[row])), self.labels[row]


class PlainSeed:
    """The published recipe: PIL transforms image by image, float32 in the default memory format, experts in turn."""

    def __init__(self, config, architecture):
        self.config, self.architecture, self.experts, self.gaussians = config, architecture, [], []

    def learn(self, task):
        if task.index < self.config.experts:
            self.experts.append(copy.deepcopy(self.experts[0]) if self.experts else self.architecture.build())
            self.gaussians.append({})
            self.train(self.experts[-1], task, None, self.config.train.epochs, [3, 6, 8], 5e-4)
        else:
            pairs = [itertools.permutations(self.fit(expert, task).values(), 2) for expert in self.experts]
            chosen = self.experts[np.argmax([np.mean([kl_divergence(*pair) for pair in each]) for each in pairs])]
            self.train(chosen, task, copy.deepcopy(chosen).eval(), self.config.finetune.epochs, [2, 3, 4], 0)
        for expert, known in zip(self.experts, self.gaussians):
            known |= self.fit(expert, task)

    def train(self, expert, task, teacher, epochs, milestones, decay):
        head = nn.Linear(self.config.latent, len(task.classes))
        parameters = [*expert.train(teacher is None).parameters(), *head.parameters()]
        optimizer = torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=decay)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)
        for _ in range(epochs):
            for images, labels in DataLoader(Images(task.train, AUGMENT), BATCH, shuffle=True):
                features = expert(images)
                loss = F.cross_entropy(head(features), labels - task.classes.start)
                if teacher:
                    with torch.no_grad():
                        before = teacher(images)
                    loss = 0.01 * loss + 0.99 * F.mse_loss(features, before)
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(parameters, 1)
                optimizer.step()
            schedule.step()

    @torch.no_grad()
    def fit(self, expert, task):
        fitted = {}
        for label in task.classes:
            batches = DataLoader(Images(task.train.of_class(label), transforms.ToTensor()), BATCH)
            features = torch.cat([expert.eval()(view) for images, _ in batches for view in (images, images.flip(3))])
            fitted[label] = MultivariateNormal(features.mean(0), features.T.cov() + 1e-5 * torch.eye(features.shape[1]))
        return fitted

    @torch.no_grad()
    def accuracy(self, splits):
        right = []
        for split in splits:
            for images, labels in DataLoader(Images(split, transforms.ToTensor()), BATCH):
                votes, voters = torch.zeros(len(images), len(self.gaussians[0])), torch.zeros(len(self.gaussians[0]))
                for expert, known in zip(self.experts, self.gaussians):
                    features = expert.eval()(images)
                    votes[:, list(known)] += (
                        torch.stack([g.log_prob(features) for g in known.values()], 1) / 3
                    ).softmax(1)
                    voters[list(known)] += 1
                right.append((votes / voters).argmax(1) == labels)
        return float(torch.cat(right).float().mean())


def plain_protocol():
    start, config = time.perf_counter(), load_config("seed-cifar20", {"seed": SEED})
    plan = Plan(config.data, config.scenario, config.seed)
    scenario = plan.scenario(decode_all(plan.selections, Frame((3, 32, 32)), False), by_content=False)
    seed = PlainSeed(config.method, Architecture.of(config.method, scenario.tasks[0].train.measure()))
    for task in scenario.tasks:
        seed.learn(task)
        accuracy = seed.accuracy(scenario.test[: task.index + 1])
    return {"seconds": time.perf_counter() - start, "final_accuracy": accuracy}


def our_protocol():
    """It doubles as the last seed of the accuracy table."""
    shutil.rmtree(RUNS / f"seed/default/seed-{SEED}", ignore_errors=True)
    start = time.perf_counter()
    summary = run_seed("seed/default", SEED, []).summary
    return {"seconds": time.perf_counter() - start, "final_accuracy": summary["final_accuracy"]}


def scoring():
    """5 experts × 100 classes × 64 features, on 2,048 images. The plain version takes them a batch at a time."""
    features, labels = torch.randn(10_000, 64), torch.arange(10_000) % 100
    experts, images = [Gaussians.fit(features + k, labels, 0.1) for k in range(5)], torch.randn(2048, 64)
    scorers = [LogLikelihoods(each) for each in experts]
    singles = [[MultivariateNormal(*pair) for pair in zip(*each)] for each in experts]

    def plain(batch):
        return [torch.stack([g.log_prob(part) for g in each], 1) for part in images.split(batch) for each in singles]

    contenders = {
        "ours": lambda: seconds(lambda: [each(part) for each in scorers for part in images.split(each.rows_at_once)]),
        "plain": lambda: seconds(lambda: plain(BATCH)),
        "plain_in_one_batch": lambda: seconds(lambda: plain(len(images))),
    }
    times = in_turns(contenders, 5)
    return {"seconds": times, "times_plain": times["plain"] / times["ours"]}


def main():
    torch.manual_seed(0)
    torch.set_num_threads(2)
    figures = {"scoring": scoring(), "ours": our_protocol(), "plain": plain_protocol()}
    figures["times_plain"] = figures["plain"]["seconds"] / figures["ours"]["seconds"]
    publish(by_precision("speed/seed"), figures)


if __name__ == "__main__":
    main()
