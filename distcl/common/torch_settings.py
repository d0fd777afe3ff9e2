"""What a device can do, and torch's global settings, changed for the length of a block."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from distcl.common.threads import usable_cores

MOST_FEEDING_THREADS = 8


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def bfloat16_if(wanted: bool, device: torch.device) -> AbstractContextManager[object]:
    """Without the cache of cast weights, which would outlive a step inside the calling program's own autocast."""
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if wanted else nullcontext()


def keep_narrow_convolutions_in_float32(model: nn.Module) -> None:
    """In bfloat16, oneDNN gets a convolution's weight gradient wrong if its input is narrower than its stride."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.stride[1] > 1:
            layer.forward = partial(_convolve, layer)  # type: ignore[method-assign]


def _convolve(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    if inputs.shape[-1] >= layer.stride[1] or not layer.weight.requires_grad:
        return type(layer).forward(layer, inputs)
    with torch.autocast("cpu", enabled=False):
        return type(layer).forward(layer, inputs.float())


def decoding_threads(device: torch.device) -> int:
    """One core cannot decode images as fast as a GPU takes them."""
    feeding = min(MOST_FEEDING_THREADS, usable_cores()) if device.type == "cuda" else 1
    return max(feeding, torch.get_num_threads())


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def usual_modes() -> Iterator[None]:
    """Gradients, float32 and no autocast, whatever the calling program has set."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad(), ExitStack() as autocasts:
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                autocasts.enter_context(torch.autocast(kind, enabled=False))
            yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def cudnn_flag(name: str, value: bool) -> Iterator[None]:
    """Torch's own `cudnn.flags` would set all the other flags too."""
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, name, before)
