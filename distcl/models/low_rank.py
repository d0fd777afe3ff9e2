"""LoRA (Hu et al., arXiv 2106.09685): a trainable product of two thin layers, beside a frozen layer."""

from torch import Tensor, nn


def add_adapters(network: nn.Module, rank: int) -> None:
    """To each plain linear layer and convolution. They start at zero, so the network computes as before."""
    for layer in list(network.modules()):
        if hasattr(layer, "qkv_bias_separate"):  # or timm's attention would use its layer's weight without calling it
            layer.qkv_bias_separate = True  # type: ignore[assignment]
        down: nn.Module
        up: nn.Linear | nn.Conv2d
        if type(layer) is nn.Linear:
            down, up = nn.Linear(layer.in_features, rank, bias=False), nn.Linear(rank, layer.out_features, bias=False)
        elif type(layer) is nn.Conv2d and layer.groups == 1:
            window = layer.kernel_size, layer.stride, layer.padding, layer.dilation
            down = nn.Conv2d(layer.in_channels, rank, *window, bias=False)  # type: ignore[arg-type]
            up = nn.Conv2d(rank, layer.out_channels, 1, bias=False)
        else:
            continue
        nn.init.zeros_(up.weight)
        layer.add_module("adapter", nn.Sequential(down, up))
        layer.register_forward_hook(_with_adapter)


def _with_adapter(layer: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    return outputs + layer.get_submodule("adapter")(*inputs)
