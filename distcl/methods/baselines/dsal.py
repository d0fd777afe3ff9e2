"""DS-AL: dual-stream analytic learning (Zhuang et al., AAAI 2024)."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.arrays import Tree
from distcl.methods.baselines.config import DsalConfig
from distcl.methods.baselines.frozen import FrozenFeatures, Readout
from distcl.methods.footprint import DOUBLE, FLOAT, Need, Scale
from distcl.randomness import Key, numpy_rng

SHARPNESS = 10
"""Turns regression outputs into logits, for confidences. It changes no label."""
BLOCK = 4096


class DsalReadout(Readout[DsalConfig]):
    """Recursive least squares in its information form: each stream keeps its `gram` matrix and its `weight`."""

    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> Tree:
        size = self.config.expansion
        expand = self.memory.get("expand")
        if expand is None:
            expand = features.new_tensor(numpy_rng(*key, "expand").standard_normal((features.shape[1], size)))
        # X and T are the two streams' inputs and Y the one-hot labels, which are never built: XᵀX, XᵀY and so on.
        xx, tt, tx = (features.new_zeros(size, size, dtype=torch.float64) for _ in range(3))
        yx, yt = (features.new_zeros(classes, size, dtype=torch.float64) for _ in range(2))
        for block, block_labels in zip(features.split(BLOCK), labels.split(BLOCK)):
            expanded = F.normalize(block) @ expand
            x, t = expanded.relu().double(), expanded.tanh().double()
            xx.addmm_(x.T, x)
            tt.addmm_(t.T, t)
            tx.addmm_(t.T, x)
            yx.index_add_(0, block_labels, x)
            yt.index_add_(0, block_labels, t)
        main = self._regress("main", xx, yx.T)
        present = labels.bincount(minlength=classes) > 0  # previous label cleansing: other classes' targets stay at 0
        residue = (yt.T - tx @ main["weight"]) * present
        return {"expand": expand, "main": main, "second": self._regress("second", tt, residue)}

    def logits(self, features: Tensor) -> Tensor:
        expanded = F.normalize(features) @ self.memory["expand"]
        return torch.cat([expanded.relu(), expanded.tanh()], 1) @ self._weight

    @cached_property
    def _weight(self) -> Tensor:
        """[2 × expansion, classes]: both streams, as they count in the logits."""
        main, second = (self.memory[stream]["weight"].float() for stream in ("main", "second"))
        return torch.cat([main, self.config.compensation * second]).mul_(SHARPNESS)

    def _regress(self, stream: str, xx: Tensor, xy: Tensor) -> dict[str, Tensor]:
        """W ← W + (G + XᵀX)⁻¹ (XᵀY − XᵀX W), which is ridge regression on all inputs so far."""
        if known := self.memory.get(stream):
            gram, old = known["gram"] + xx, known["weight"]
        else:
            gram, old = xx.diagonal_scatter(xx.diagonal() + self.config.ridge), xy[:, :0]
        errors = xy.clone()
        errors[:, : old.shape[1]] -= xx @ old
        weight = torch.cholesky_solve(errors, torch.linalg.cholesky(gram))
        weight[:, : old.shape[1]] += old
        return {"gram": gram, "weight": weight}


class Dsal(FrozenFeatures[DsalConfig]):
    readout = DsalReadout

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from super().needs(scale)
        size = self.config.expansion
        expand, stream = FLOAT * self.feature_size * size, DOUBLE * size * (size + scale.classes)
        yield Need("the regressions", f"method.expansion or {self.feature_key}", expand + 2 * stream, 4 * stream)
