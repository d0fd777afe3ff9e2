"""DS-AL: dual-stream analytic learning (Zhuang et al., AAAI 2024)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.arrays import Tree
from distcl.methods.baselines.config import DsalConfig
from distcl.methods.baselines.frozen import FrozenFeatures, Readout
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
        expanded, targets = F.normalize(features) @ expand, F.one_hot(labels, classes).double()
        main = self._regress("main", expanded.relu(), targets)
        residue = targets - expanded.relu() @ main["weight"].float()
        present = targets.amax(0)  # previous label cleansing: other classes' targets stay at zero
        return {"expand": expand, "main": main, "second": self._regress("second", expanded.tanh(), residue * present)}

    def logits(self, features: Tensor) -> Tensor:
        expanded = F.normalize(features) @ self.memory["expand"]
        main, second = (self.memory[stream]["weight"].float() for stream in ("main", "second"))
        return SHARPNESS * (expanded.relu() @ main + self.config.compensation * expanded.tanh() @ second)

    def _regress(self, stream: str, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """W ← W + (G + XᵀX)⁻¹ Xᵀ (Y − X W), which is ridge regression on all inputs so far."""
        identity = torch.eye(inputs.shape[1], dtype=torch.float64, device=self.device)
        known = self.memory.get(stream) or {"gram": self.config.ridge * identity, "weight": identity[:, :0]}
        gram, weight = known["gram"], F.pad(known["weight"], (0, targets.shape[1] - known["weight"].shape[1]))
        moments = torch.zeros_like(weight)
        for block, wanted in zip(inputs.split(BLOCK), targets.split(BLOCK)):
            x = block.double()
            gram, moments = gram + x.T @ x, moments + x.T @ (wanted - x @ weight)
        return {"gram": gram, "weight": weight + torch.cholesky_solve(moments, torch.linalg.cholesky(gram))}


class Dsal(FrozenFeatures[DsalConfig]):
    readout = DsalReadout
