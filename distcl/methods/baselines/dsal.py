"""DS-AL: dual-stream analytic learning (Zhuang et al., AAAI 2024)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.randomness import Key, numpy_rng
from distcl.methods.baselines.config import DsalConfig
from distcl.methods.baselines.frozen import Fitter, FrozenFeatures, summed, without_copy
from distcl.methods.shared.footprint import DOUBLE, FLOAT, Need, Scale
from distcl.methods.state import Entry
from distcl.models.classifier import Readout

SHARPNESS = 10
"""Turns regression outputs into logits, for confidences. It changes no label."""
BLOCK = 4096


@dataclass(frozen=True)
class Stream:
    """Recursive least squares in its information form."""

    gram: np.ndarray
    """[expansion, expansion]"""
    weight: np.ndarray
    """[expansion, classes]"""


@dataclass(frozen=True)
class Streams:
    expand: np.ndarray
    """[D, expansion]: the random layer."""
    main: Stream
    second: Stream


class DsalFitter(Fitter[DsalConfig, Streams]):
    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> Streams:
        size, known = self.config.expansion, self.known
        expand = features.new_tensor(known.expand if known else self._random_layer(features.shape[1], key))
        # X and T are the two streams' inputs and Y the one-hot labels, which are never built: XᵀX, XᵀY and so on.
        xx, tt, tx = (features.new_zeros(size, size, dtype=torch.float64) for _ in range(3))
        yx, yt = (features.new_zeros(classes, size, dtype=torch.float64) for _ in range(2))
        for block, block_labels in zip(features.split(BLOCK), labels.split(BLOCK)):
            expanded = (F.normalize(block) if self.config.unit_length else block) @ expand
            x, t = expanded.relu().double(), expanded.tanh().double()
            xx.addmm_(x.T, x)
            tt.addmm_(t.T, t)
            tx.addmm_(t.T, x)
            yx.index_add_(0, block_labels, x)
            yt.index_add_(0, block_labels, t)
        main_gram, main_weight = self._regress(known.main if known else None, xx, yx.T)
        present = labels.bincount(minlength=classes) > 0  # previous label cleansing: other classes' targets stay at 0
        residue = (yt.T - tx @ main_weight) * present
        second_gram, second_weight = self._regress(known.second if known else None, tt, residue)
        main = Stream(without_copy(main_gram), without_copy(main_weight))
        return Streams(without_copy(expand), main, Stream(without_copy(second_gram), without_copy(second_weight)))

    def _random_layer(self, inputs: int, key: Key) -> np.ndarray:
        rng, shape = numpy_rng(*key, "expand"), (inputs, self.config.expansion)
        return rng.standard_normal(shape) if self.config.unit_length else rng.uniform(-1, 1, shape) / inputs**0.5

    def _regress(self, known: Stream | None, xx: Tensor, xy: Tensor) -> tuple[Tensor, Tensor]:
        """The next G and W. W ← W + (G + XᵀX)⁻¹ (XᵀY − XᵀX W), which is ridge regression on all inputs so far."""
        if known:
            gram, old = xx.new_tensor(known.gram).add_(xx), xx.new_tensor(known.weight)
        else:
            gram, old = xx.diagonal_scatter(xx.diagonal() + self.config.ridge), xy[:, :0]
        errors = xy.clone()
        errors[:, : old.shape[1]] -= xx @ old
        weight = torch.cholesky_solve(errors, torch.linalg.cholesky(gram))
        weight[:, : old.shape[1]] += old
        return gram, weight


class DsalReadout(Readout):
    def __init__(self, device: torch.device, config: DsalConfig, streams: Streams) -> None:
        super().__init__()
        self.expand, self.unit_length = torch.tensor(streams.expand, device=device), config.unit_length
        main, second = (torch.tensor(each.weight, device=device).float() for each in (streams.main, streams.second))
        self.weight = torch.cat([main, config.compensation * second]).mul_(SHARPNESS)

    def forward(self, features: Tensor) -> Tensor:
        expanded = (F.normalize(features) if self.unit_length else features) @ self.expand
        return torch.cat([expanded.relu(), expanded.tanh()], 1) @ self.weight


class Dsal(FrozenFeatures[DsalConfig, Streams]):
    statistics = Entry("readout", Streams)
    fitter, readout = DsalFitter, DsalReadout

    def regroup(self, groups: list[list[int]]) -> str:
        known = self.statistics
        main, second = (Stream(each.gram, summed(each.weight.T, groups).T) for each in (known.main, known.second))
        self.statistics = Streams(known.expand, main, second)
        return "the Gram matrices, which are sums over all images"

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from super().needs(scale)
        size = self.config.expansion
        expand, stream = FLOAT * self.feature_size * size, DOUBLE * size * (size + scale.classes)
        yield Need("the regressions", f"method.expansion or {self.feature_key}", expand + 2 * stream, 4 * stream)
