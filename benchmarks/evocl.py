"""A generation of each of EvoCL's searches against its peers and the machine's limit: `python -m benchmarks.evocl`."""

import itertools
import logging
import resource

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.common import Independent, in_turns, publish, seconds
from distcl.common.arrays import weights_of
from distcl.common.torch_settings import threads
from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.methods.evocl.evolution import SEARCHES, Round
from distcl.methods.evocl.families import plan_families
from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.objective import Buffer, Problem
from distcl.methods.evocl.population import Population
from distcl.models.backbones import Architecture
from distcl.models.products import linear
from distcl.runtime.connect import connected, inline_pool, open_pool
from distcl.settings import ClusterConfig
from distcl.settings.config import load_config
from distcl.training.workspace import Workspace

SIZES, PARENTS, OFFSPRING, BATCH = [784, 128, 64, 32, 10], 16, 128, 128
STEERED = ["method.selection=truncation", "method.widths=[128,64]", "method.latent=32"]
STEERED += ["method.alpha=0", "method.past_loss=false"]
UNSTEERED = [*STEERED, "method.mutation.steer=false", "method.mutation.sigma=1e-3"]
WEIGHTED_SIZES = [784, 512, 64, 10]
PRODUCT_SIDE = 2048


class Meter:
    def __init__(self, device):
        pass

    def peak_megabytes(self, _):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def host(pool, *changes):
    """The search of `evocl-fashion`'s last task, on random images."""
    config, rng = (
        load_config("evocl-fashion", [*changes, f"method.generations={10**6}"]).method,
        np.random.default_rng(0),
    )
    architecture = Architecture.of(config, Inputs((1, 28, 28), (0.5,), (0.3,)))
    labels = np.concatenate([rng.integers(8, 10, 2000), np.arange(2000) // 200])
    data = Split(rng.integers(0, 256, (4000, 1, 28, 28), np.uint8), labels)
    buffer = Buffer(rng.random((800, config.latent), np.float32), rng.integers(0, 8, 800))
    previous = weights_of(Individual(architecture, 8))
    problem = Problem(config, architecture, previous, buffer, images=2000, old_probes=1600)
    search = SEARCHES[config.selection](problem, data, Workspace(0, 4, pool, 1))
    start = weights_of(Individual(architecture, 10, config.adapter_width))
    search.begin_round(Round(search.population.call(Population.first_snapshot, start).result(), 0, []))
    return search


def generation(search):
    numbers = itertools.count()

    def work():
        search.advance(next(numbers))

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


def on_workers(work, repeats):
    return lambda: seconds(work, repeats)


def product(_):
    matrix = torch.randn(PRODUCT_SIDE, PRODUCT_SIDE)
    return lambda: linear(matrix, matrix)


def weighted_operations(offspring):
    """Floating-point operations in a generation's matrix products. What every worker repeats counts once."""
    layers = [2 * BATCH * a * b for a, b in itertools.pairwise(WEIGHTED_SIZES)]
    total = 0
    for family in plan_families(offspring, WEIGHTED_SIZES[1:]):
        children = len(family.children) * sum(layers[family.layer + 1 :])
        slopes = 2 * BATCH * len(family.children) * WEIGHTED_SIZES[family.layer + 1]
        total += children + slopes + 2 * layers[family.layer]  # the parent's pass, and the weights' slopes
    return total


def half_of_1024(number):
    torch.manual_seed(number)
    return generation(host(inline_pool(ClusterConfig()), "method.offspring=512"))


def weighted(pool):
    sizes = {}
    for offspring in (16, 128, 1024, 8192):
        work = generation(host(pool, f"method.offspring={offspring}"))
        time = in_turns({"": on_workers(work, max(2, 2048 // offspring))}, 5)[""]
        sizes[offspring] = {
            "milliseconds": 1000 * time,
            "peak_megabytes": max(pool.host(Meter).map(Meter.peak_megabytes, range(2))),
        }

    apart, products_apart = Independent(half_of_1024), Independent(product)
    contenders = {
        "together": on_workers(generation(host(pool, "method.offspring=1024")), 10),
        "apart": lambda: apart.seconds(10),
        "product": on_two_threads(product(0), 3),
        "products_apart": lambda: products_apart.seconds(3) / 2,
    }
    times = in_turns(contenders, 11)
    rate = 2 * PRODUCT_SIDE**3 / min(times["product"], times["products_apart"])
    return {
        "by_offspring": sizes,
        "machine_gflops": rate / 1e9,
        "share_of_product_rate": weighted_operations(1024) / times["together"] / rate,
        "share_of_independent": times["apart"] / times["together"],
    }


def truncation(pool):
    ours = {"unsteered": host(pool, *UNSTEERED), "steered": host(pool, *STEERED)}
    peers = {"dense": dense_generation(), "evotorch": evotorch_step()}
    contenders = {name: on_workers(generation(hosted), 30) for name, hosted in ours.items()}
    times = in_turns(contenders | {name: on_two_threads(work, 2) for name, work in peers.items()}, 7)
    return {name: 1000 * value for name, value in times.items()}


def main():
    torch.set_num_threads(1)
    cluster = ClusterConfig(workers=2)
    with connected(cluster, None), open_pool(cluster, 2) as pool:
        publish("speed/evocl", {"weighted": weighted(pool), "truncation_milliseconds": truncation(pool)})


if __name__ == "__main__":
    main()
