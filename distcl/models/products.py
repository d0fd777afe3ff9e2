"""The rate and the precision of matrix products, where no gradient is wanted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from distcl.common.torch_settings import cudnn_flag

ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. On AMD's CPUs torch's default library runs at under half of oneDNN's rate."""
    if ONEDNN and inputs.device.type == "cpu" and weight.ndim == 2 and weight.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


class FastLinearLayers(TorchFunctionMode):
    """Inside it, any network's linear layers go through `linear`."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return linear(*args) if function is F.linear and not kwargs else function(*args, **(kwargs or {}))


full_precision_convolutions = cudnn_flag("allow_tf32", False)
"""A decorator. By default cuDNN rounds a convolution's operands to 11 bits, in which a small mutation is lost."""
