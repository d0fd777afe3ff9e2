"""Matrix products at the machine's best rate, where no gradient is wanted."""

import torch
from torch import Tensor
from torch.nn import functional as F

ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. On AMD's CPUs torch's default library runs at under half of oneDNN's rate."""
    if ONEDNN and inputs.device.type == "cpu":
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight.contiguous(), bias, "none", [], "")
    return F.linear(inputs, weight, bias)
