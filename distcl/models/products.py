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


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Of [N, heads, tokens, D], one image at a time, so that its scores stay in the cache."""
    scale = queries.shape[-1] ** -0.5
    return torch.stack([(scale * q @ k.mT).softmax(-1) @ v for q, k, v in zip(queries, keys, values)])


class FastAttention(TorchFunctionMode):
    """For bfloat16 on a CPU without AMX, where torch's own attention runs at under half of `attention`'s rate."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is F.scaled_dot_product_attention and _is_plain(args, options):
            return attention(*args)
        return function(*args, **options)


def _is_plain(tensors: tuple[Tensor, ...], options: dict[str, object]) -> bool:
    """Self-attention with no mask, dropout or scale of its own."""
    has_options = any(isinstance(option, Tensor) or option for option in options.values())
    return len(tensors) == 3 and tensors[0].shape == tensors[1].shape and not has_options


full_precision_convolutions = cudnn_flag("allow_tf32", False)
"""A decorator. By default cuDNN rounds a convolution's operands to 11 bits, in which a small mutation is lost."""
