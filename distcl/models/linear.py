"""Convex fits on fixed features."""

import torch
from torch import Tensor
from torch.nn import functional as F

ITERATIONS = 50
BLOCK_VALUES = 2**22
"""Logits computed at once, so that memory does not grow with images × classes."""


def fit_head(features: Tensor, labels: Tensor, classes: int, penalty: float) -> tuple[Tensor, Tensor]:
    """Logistic regression in which classes weigh alike: weight [classes, D] and bias [classes].

    It runs on whitened features, where L-BFGS converges in a few dozen steps. `penalty` multiplies the
    squared weights there.
    """
    mean = features.mean(0)
    centred = features - mean
    variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(features))
    whiten = (axes * (variances.clamp(min=0) + 1e-3 * variances.mean() + 1e-12).rsqrt()).float()
    white = centred @ whiten
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    balance = 1 / torch.bincount(labels, minlength=classes).clamp(min=1)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, line_search_fn="strong_wolfe")
    rows, total = max(1, BLOCK_VALUES // classes), balance[labels].sum()

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = penalty * weight.square().sum()
        value.backward()
        for block, wanted in zip(white.split(rows), labels.split(rows)):
            part = F.cross_entropy(F.linear(block, weight, bias), wanted, balance) * (balance[wanted].sum() / total)
            part.backward()
            value = value.detach() + part.detach()
        return value

    optimizer.step(loss)
    unwhitened = weight.detach() @ whiten.T
    return unwhitened, bias.detach() - unwhitened @ mean


def fit_drift(before: Tensor, after: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The affine map that best takes features [N, D] `before` to `after`, as `before @ matrix + shift`.

    `ridge`, relative to the features' mean variance, draws it towards the identity.
    """
    x, change = before.double(), (after - before).double()
    centred = x - x.mean(0)
    covariance = centred.T @ centred / len(x)
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    damping = ridge * covariance.diagonal().mean() + 1e-12
    slope = torch.linalg.solve(covariance + damping * identity, centred.T @ change / len(x))
    return (identity + slope).float(), (change.mean(0) - x.mean(0) @ slope).float()
