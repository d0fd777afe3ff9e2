"""The poster's ablation: gradient descent on EvoCL's loss, in place of evolution."""

import torch
from torch import Tensor

from distcl.common.arrays import Weights, weights_of
from distcl.common.randomness import Key
from distcl.data.split import Split
from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.objective import ADAM_BETAS, Objective, Problem
from distcl.training.loop import Loop
from distcl.training.optimizers import AdamW, Sgd
from distcl.training.supervised import warm_cosine


class Descent(Loop[Weights]):
    model: Individual

    def __init__(self, device: torch.device, key: Key, problem: Problem, data: Split, start: Weights) -> None:
        super().__init__(device, key)
        config, self.steps = problem.config, problem.generations
        self.objective = Objective(device, problem, data)
        self.model = Individual.of(device, problem.architecture, start)
        weights = [weight.requires_grad_() for weight in self.model.changing_weights(config)]
        self.weight_penalty, self.penalised = config.weight_penalty, self.model.evolving_stages(config)
        if config.optimizer == "adam":
            self.optimizers = [AdamW(weights, betas=ADAM_BETAS)]
            self.lr, self.clip = config.step, 0.0
        else:
            self.optimizers = [Sgd(weights)]
            self.lr, self.clip = config.sgd_lr, 1.0

    def loss(self, rows: Tensor) -> Tensor:
        batch = self.objective.batch_of(rows)
        loss = self.objective.losses(self.model, self.objective.features(self.model, batch), batch).by_row().sum()
        if self.weight_penalty:
            return loss + self.weight_penalty * sum(weight.square().sum() for weight in self.penalised.parameters())
        return loss

    def step(self, index: int) -> Tensor:
        rows = self.objective.rows_of(self.key, index)
        return self.descend(self.loss, [rows], self.optimizers[0], self.lr * warm_cosine(index, self.steps), self.clip)

    def result(self) -> Weights:
        return weights_of(self.model)
