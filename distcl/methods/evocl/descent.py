"""The poster's ablation: gradient descent on EvoCL's loss, in place of evolution."""

import torch
from torch import Tensor, nn

from distcl.arrays import Tree, Weights
from distcl.data.split import Split
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.objective import Objective
from distcl.methods.evocl.space import Space, survey
from distcl.models.backbones import Architecture
from distcl.randomness import Key, numpy_rng
from distcl.training.loop import Loop, descend
from distcl.training.supervised import warm_cosine


class Descent(Loop):
    def __init__(
        self,
        device: torch.device,
        key: Key,
        config: EvoCLConfig,
        architecture: Architecture,
        data: Split,
        past: Tree,
        steps: int,
        start: Weights,
    ) -> None:
        super().__init__(device, key)
        self.steps, self.lr = steps, config.sgd_lr
        self.objective = Objective(device, config, architecture, data, past)
        self.space = Space(survey(Individual.of(architecture, start, device), config, None), device)
        self.genome = nn.Parameter(torch.zeros(1, self.space.size, device=device))
        self.model = nn.ParameterList([self.genome])
        self.optimizers = [torch.optim.SGD([self.genome], momentum=0.9, fused=True)]

    def step(self, index: int) -> Tensor:
        matrices = [layer.matrices(genes) for layer, genes in zip(self.space.layers, self.space.genes(self.genome))]
        loss = self.objective.losses(matrices, self.objective.batch(numpy_rng(*self.key, "batch", index))).sum()
        descend(loss, self.optimizers[0], self.lr * warm_cosine(index, self.steps), clip=1.0)
        return loss

    def result(self) -> Weights:
        return self.space.express(self.genome[0])
