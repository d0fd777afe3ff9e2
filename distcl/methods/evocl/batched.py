"""The loss of many individuals that each have weights of their own. Activations are [individuals, units, batch]."""

import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.methods.evocl.objective import Batch, Objective, cross_entropy
from distcl.models.backbones import FeedForward, InnerInsert
from distcl.models.products import FastLinearLayers


class BatchedObjective(Objective):
    def parts(self, matrices: list[Tensor], batch: Batch, first: Tensor | None = None) -> Tensor:
        """[individuals, 3]: the `PARTS`, weighted so that their sum is the loss. The last holds `weight_penalty`'s too.

        `matrices` are those of the space's layers, less the first if its output is given as `first`.
        """
        *extractor, head = matrices[:-2] if self.config.adapts else matrices
        size, rows = len(batch.images), len(batch.labels)
        features = self._extract(extractor, batch, first, len(head))
        entropy = cross_entropy(affine(head, features), batch.labels[:size])
        current, past = entropy[:, : batch.current].sum(1), entropy[:, batch.current :].sum(1)
        error = torch.zeros_like(past)
        if self.config.adapts:
            adapter_in, adapter_out = matrices[-2:]
            previous = batch.previous.expand(len(head), -1, -1)
            adapted = _unit(affine(adapter_out, F.gelu(affine(adapter_in, previous))).add_(previous))
            past = past + cross_entropy(affine(head, adapted[..., size:]), batch.labels[size:]).sum(1)
            error = (adapted[..., :size] - features).square().sum((1, 2)) * (self.config.alpha / size)
        if self.config.weight_penalty:
            error += self.config.weight_penalty * sum(matrix.square().sum((1, 2)) for matrix in extractor)
        return torch.stack([current / rows, past / rows, error], 1)

    def first_inputs(self, batch: Batch) -> Tensor:
        """[B, inputs]: what the first linear layer sees, which is the same for all individuals."""
        inputs = batch.images.flatten(1)
        return self.last_stage.normalised(inputs) if isinstance(self.last_stage, InnerInsert) else inputs

    def _extract(self, matrices: list[Tensor], batch: Batch, first: Tensor | None, count: int) -> Tensor:
        if self.config.freeze_extractor:
            return batch.previous[:, : len(batch.images)].expand(count, -1, -1)
        if self.config.backbone == "convnet":
            return _unit(affine(matrices[-1], _convolve(matrices[:-1], batch.images)))
        inputs = self.first_inputs(batch)
        if first is None:
            first, matrices = affine(matrices[0], inputs.T.expand(count, -1, -1)), matrices[1:]
        for matrix in matrices:
            first = affine(matrix, first.relu_())
        with FastLinearLayers():
            if isinstance(self.last_stage, InnerInsert):
                first = (batch.images + self.last_stage.branch(inputs + first.mT)).mT
            elif isinstance(self.last_stage, FeedForward):
                first = self.last_stage(inputs + first.mT).mT
        return _unit(first)


def affine(matrices: Tensor, inputs: Tensor) -> Tensor:
    return torch.baddbmm(matrices[..., -1:], matrices[..., :-1], inputs)


def _convolve(matrices: list[Tensor], maps: Tensor) -> Tensor:
    """The `convnet` backbone's stages, with each individual as one group of channels."""
    count = len(matrices[0])
    for depth, matrix in enumerate(matrices):
        kernels = matrix[..., :-1].flatten(0, 1).unflatten(1, (-1, 3, 3))
        maps = F.gelu(F.conv2d(maps, kernels, matrix[..., -1].flatten(), 2, 1, groups=count if depth else 1))
    return maps.reshape(len(maps), count, -1).permute(1, 2, 0)


def _unit(features: Tensor) -> Tensor:
    return features * features.square().sum(1, keepdim=True).clamp(min=1e-24).rsqrt()
