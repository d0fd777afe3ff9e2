"""Candidates a second, against a masked full-width network: `python -m benchmarks.cleas`."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.common import Independent, in_turns, publish, seconds
from distcl.common.torch_settings import threads
from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.methods.cleas.method import decode
from distcl.methods.cleas.network import Choice, SharedNetwork
from distcl.methods.cleas.rollouts import Rollouts
from distcl.runtime.connect import open_pool
from distcl.settings import ClusterConfig
from distcl.settings.config import load_config

WIDTH = 1000


def middle_task():
    """Task 5 of `cleas-permuted-mnist`, after tasks that each added 20 neurons a layer, and one update's candidates."""
    config, rng = load_config("cleas-permuted-mnist").method, np.random.default_rng(0)
    inputs = Inputs((1, 28, 28), (0.5,), (0.3,))
    shared = SharedNetwork(config, inputs.shape)
    for task in range(5):
        candidate = [Choice(np.arange(w), 20, 1) for w in shared.widths] if task else shared.first_candidate()
        shared.commit(shared.addition(shared.network(candidate, 10, rng)))
    data = Split(rng.integers(0, 256, (54_000, *inputs.shape), np.uint8), rng.integers(0, 10, 54_000))
    actions = rng.integers(0, 2, (config.rollouts, sum(shared.widths) + 2 * config.new))
    candidates = [(number, decode(string, shared)) for number, string in enumerate(actions)]
    groups = [candidates[start : start + config.group_size] for start in range(0, len(candidates), config.group_size)]
    return ((0, 5), shared, inputs, data), groups


def plain_candidate(shared, data, candidate):
    """One 784-1000-1000-10 network, with masks on its neurons and on its gradients."""
    config, images, labels = shared.config, torch.tensor(data.images).flatten(1), torch.tensor(data.labels)
    used, new = torch.zeros(2, 2, WIDTH)
    for depth, (choice, width) in enumerate(zip(candidate, shared.widths)):
        new[depth, width : width + choice.added] = 1
        used[depth, choice.reused] = 1
    used += new
    trainable = [new[0, :, None], new[0], new[1, :, None].maximum(new[0]), new[1]]

    def work():
        layers = nn.ModuleList(nn.Linear(a, b) for a, b in itertools.pairwise([784, WIDTH, WIDTH, 10]))
        optimizer = torch.optim.Adam(layers.parameters(), 1e-3)

        def forward(rows):
            return layers[2](layers[1](layers[0](images[rows] / 255).relu() * used[0]).relu() * used[1])

        for rows in torch.randint(len(labels), (config.steps, config.batch_size)):
            optimizer.zero_grad()
            F.cross_entropy(forward(rows), labels[rows]).backward()
            for parameter, mask in zip(layers.parameters(), trainable):
                parameter.grad *= mask
            optimizer.step()
        with torch.no_grad():
            forward(torch.arange(round(config.holdout * len(labels))))

    return work


def one_group_alone(number):
    arguments, groups = middle_task()
    rollouts = Rollouts(torch.device("cpu"), *arguments)
    rollouts.accuracies(groups[number])
    return lambda: rollouts.accuracies(groups[number])


def main():
    torch.set_num_threads(1)
    (arguments, groups), apart = middle_task(), Independent(one_group_alone)
    count, plain = sum(map(len, groups)), plain_candidate(arguments[1], arguments[3], groups[0][0][1])

    def plain_seconds():
        with threads(2):
            return seconds(plain)

    with open_pool(ClusterConfig(workers=2), 2) as pool:
        rollouts = pool.host(Rollouts, *arguments)
        rollouts.map(Rollouts.accuracies, groups)
        contenders = {
            "ours": lambda: seconds(lambda: rollouts.map(Rollouts.accuracies, groups), 2) / count,
            "independent": lambda: apart.seconds(2) / count,
            "plain": plain_seconds,
        }
        times = in_turns(contenders, 5)
    figures = {
        "times_plain": times["plain"] / times["ours"],
        "share_of_independent": times["independent"] / times["ours"],
    }
    publish("speed/cleas", {"candidates_a_second": {name: 1 / value for name, value in times.items()}} | figures)


if __name__ == "__main__":
    main()
