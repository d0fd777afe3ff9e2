"""The layers that `weighted` can evolve, and the step from a layer's outputs to its own weights."""

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from distcl.errors import InputError
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.individual import Individual
from distcl.models.products import linear

Layer = nn.Linear | nn.Conv2d


def plain_layers(individual: Individual, config: EvoCLConfig) -> list[Layer]:
    """The linear layers and convolutions that may change, and that compute as torch's own do."""
    changing = set(individual.changing_weights(config))
    return [
        layer
        for layer in individual.modules()
        if isinstance(layer, Layer)
        and type(layer).forward in (nn.Linear.forward, nn.Conv2d.forward)
        and layer.weight in changing  # which a weight that is computed from others never is
    ]


def check_layers(individual: Individual, config: EvoCLConfig) -> None:
    """Refuses a search that could not work, before the first task is spent on it."""
    layers = plain_layers(individual, config)
    is_weighted = config.optimizer == "evolution" and config.selection == "weighted"
    if is_weighted and config.offspring < len(layers):
        raise InputError(f"method.offspring: this network has {len(layers)} layers, and each needs a child")
    if config.freeze_extractor:
        return
    changing = [layer.weight for layer in layers] if is_weighted else individual.changing_weights(config)
    if set(individual.extractor.parameters()).isdisjoint(changing):
        cause = f"after method.frozen_stages={config.frozen_stages} " if config.frozen_stages else ""
        raise InputError(
            f"{cause}the extractor has no plain nn.Linear or nn.Conv2d that could evolve; "
            "to keep it as it is, set method.freeze_extractor=true"
        )


def weight_slopes(layer: Layer, inputs: Tensor, output_slopes: Tensor) -> dict[Tensor, Tensor]:
    """The loss's slopes along the layer's weight and bias, from its `inputs` and the slopes along its outputs."""
    if isinstance(layer, nn.Linear):
        by_row = output_slopes.flatten(0, -2)
        weight, bias = linear(by_row.T, inputs.flatten(0, -2).T), by_row.sum(0)
    else:
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padded = F.pad(inputs, layer._reversed_padding_repeated_twice, mode).contiguous()
        options = layer.stride, 0, layer.dilation, layer.groups
        weight = conv2d_weight(padded, layer.weight.shape, output_slopes.contiguous(), *options).contiguous()
        bias = output_slopes.sum((0, 2, 3))
    return {layer.weight: weight} if layer.bias is None else {layer.weight: weight, layer.bias: bias}
