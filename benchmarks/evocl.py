"""One generation of EvoCL's `truncation` against its peers, and how it scales: `python -m benchmarks.evocl`."""

import itertools
import logging
import resource

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.common import Independent, in_turns, publish, seconds
from distcl.arrays import weights_of
from distcl.config import load_config
from distcl.data.split import Inputs, Split
from distcl.methods.evocl.evolution import advance
from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.truncation import TruncationPopulation
from distcl.models.backbones import Architecture
from distcl.runtime.connect import connected, inline_pool, open_pool
from distcl.runtime.inline import threads
from distcl.settings import ClusterConfig

SIZES, PARENTS, OFFSPRING, BATCH = [784, 128, 64, 32, 10], 16, 128, 128
SMALL = ["method.widths=[128,64]", "method.latent=32", "method.alpha=0", "method.past_loss=false"]
UNSTEERED = ["method.mutation.steer=false", "method.mutation.sigma=1e-3"]


class Measured(TruncationPopulation):
    def peak_megabytes(self, _):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def host(pool, *changes):
    """The population of `evocl-fashion`'s last task, on random images."""
    config, rng = (
        load_config("evocl-fashion", ["method.selection=truncation", *changes]).method,
        np.random.default_rng(0),
    )
    architecture = Architecture.of(config, Inputs((1, 28, 28), (0.5,), (0.3,)))
    labels = np.concatenate([rng.integers(8, 10, 2000), np.arange(2000) // 200])
    data = Split(rng.integers(0, 256, (4000, 1, 28, 28), np.uint8), labels)
    buffer = {"features": rng.random((800, config.latent), np.float32), "labels": rng.integers(0, 8, 800)}
    past = {"network": weights_of(Individual(architecture, 8)), "buffer": buffer, "real": 2000, "old_probes": 1600}
    unit = pool.host(Measured, (0, 4), config, architecture, data, past, 10**6)
    start = weights_of(Individual(architecture, 10, config.adapter_width))
    unit.tell("restore", unit.call("around", start).result())
    return unit, config


def generation(unit, config):
    numbers = itertools.count()

    def work():
        advance(unit, config, next(numbers), 4)

    work()
    return work


def dense_generation():
    """Builds every child's weights, with a Gaussian number for each, and scores all in one batch."""
    parents = [torch.randn(PARENTS, a + 1, b) * 0.05 for a, b in itertools.pairwise(SIZES)]
    images, labels = torch.rand(BATCH, SIZES[0]), torch.randint(10, (BATCH,))

    def work():
        (mother, father), share = torch.randint(PARENTS, (2, OFFSPRING)), torch.rand(OFFSPRING, 1, 1)
        everyone, values = [], images.expand(PARENTS + OFFSPRING, -1, -1)
        for depth, layer in enumerate(parents):
            children = layer[mother].lerp_(layer[father], share)
            everyone.append(torch.cat([layer, children.add_(torch.randn_like(children), alpha=1e-3)]))
            values = torch.baddbmm(everyone[-1][:, -1:], values.relu() if depth else values, everyone[-1][:, :-1])
        losses = F.cross_entropy(values.mT, labels.expand(len(values), -1), reduction="none").mean(1)
        parents[:] = [layer[losses.argsort()[:PARENTS]] for layer in everyone]

    return work


def evotorch_step():
    from evotorch.algorithms import PGPE
    from evotorch.neuroevolution import SupervisedNE

    logging.getLogger("evotorch").setLevel(logging.ERROR)
    layers = [layer for a, b in itertools.pairwise(SIZES) for layer in (nn.Linear(a, b), nn.ReLU())]
    data = torch.utils.data.TensorDataset(torch.rand(4000, SIZES[0]), torch.randint(10, (4000,)))
    problem = SupervisedNE(
        data, nn.Sequential(*layers[:-1]), nn.CrossEntropyLoss(), minibatch_size=BATCH, common_minibatch=True
    )
    searcher = PGPE(
        problem, popsize=PARENTS + OFFSPRING, stdev_init=1e-3, center_learning_rate=1e-2, stdev_learning_rate=0.1
    )
    searcher.step()
    return searcher.step


def on_two_threads(work, repeats):
    def measure():
        with threads(2):
            return seconds(work, repeats)

    return measure


def operations(config):
    """Floating-point operations in a generation's matrix products, on 2 workers, for the small network."""
    directions, individuals = 11, config.parents + config.offspring
    each = SIZES[1] * directions * (BATCH + PARENTS)
    each += sum(b * (a * BATCH + directions * (a + PARENTS)) for a, b in itertools.pairwise(SIZES[1:]))
    return 2 * (individuals * each + 2 * (SIZES[1] + directions) * SIZES[0] * BATCH)


def half_of_1024(number):
    torch.manual_seed(number)
    return generation(*host(inline_pool(ClusterConfig()), *SMALL, "method.offspring=504"))


def against_peers(pool):
    matrix, small = torch.randn(2048, 2048), host(pool, *SMALL)
    ours = {"ours": small, "unsteered": host(pool, *SMALL, *UNSTEERED), "preset": host(pool)}
    contenders = {name: lambda work=generation(*each): seconds(work, 30) for name, each in ours.items()}  # noqa: B008
    peers = {"dense": dense_generation(), "evotorch": evotorch_step(), "product": lambda: matrix @ matrix}
    times = in_turns(contenders | {name: on_two_threads(work, 2) for name, work in peers.items()}, 5)
    rate = 2 * 2048**3 / times.pop("product")
    return {
        "milliseconds": {name: 1000 * value for name, value in times.items()},
        "times_dense": times["dense"] / times["ours"],
        "times_evotorch": times["evotorch"] / times["ours"],
        "unsteered_times_dense": times["dense"] / times["unsteered"],
        "machine_gflops": rate / 1e9,
        "share_of_product_rate": operations(small[1]) / times["ours"] / rate,
    }


def scaling(pool):
    sizes = {}
    for offspring in (128, 1024, 12800):
        unit, config = host(pool, *SMALL, f"method.offspring={offspring}")
        work = generation(unit, config)
        time = in_turns({"": lambda: seconds(work, max(1, 5000 // offspring))}, 3)[""]  # noqa: B023
        peak = max(unit.map("peak_megabytes", range(2)))
        sizes[offspring] = {"microseconds_each": 1e6 * time / (PARENTS + offspring), "peak_megabytes": peak}
    work, apart = generation(*host(pool, *SMALL, "method.offspring=1024")), Independent(half_of_1024)
    times = in_turns({"together": lambda: seconds(work, 10), "apart": lambda: apart.seconds(10)}, 9)
    return {"by_offspring": sizes, "share_of_independent": times["apart"] / times["together"]}


def main():
    torch.set_num_threads(1)
    cluster = ClusterConfig(workers=2)
    with connected(cluster, None), open_pool(cluster, 2) as pool:
        figures = scaling(pool)  # first, while the workers' peak memory is still that of λ 128
        publish("speed/evocl", against_peers(pool) | figures)


if __name__ == "__main__":
    main()
