"""A pretrained network as a run stores it. `pretrained` builds it, and imports timm, which takes seconds."""

from dataclasses import dataclass, field

from torch import nn

from distcl.common.arrays import Weights
from distcl.data.inputs import Inputs, Shape
from distcl.runtime.requests import Bulky


@dataclass(frozen=True, eq=False)
class Trunk(Bulky):
    """It is stored once and sent once. What a method makes of its `trainable` weights is that method's own state."""

    name: str
    options: dict[str, int | list[int]]
    weights: Weights
    mean: list[float]
    std: list[float]
    insert: bool
    """Whether it stops before the last block's feed-forward part, and gives the class token."""
    features: int
    trainable: list[str] = field(default_factory=list)
    lora_rank: int = 0
    adaptformer: bool = False
    token_blocks: list[int] = field(default_factory=list)
    """Those whose class token and mean patch token are the features. With none, its pooled output is."""
    bfloat16: bool = False

    @property
    def learns(self) -> bool:
        return bool(self.trainable or self.lora_rank or self.adaptformer)

    @property
    def frozen_weights(self) -> Weights:
        return {name: self.weights[name] for name in self.weights.keys() - self.trainable}

    def inputs(self, shape: Shape) -> Inputs:
        return Inputs(shape, tuple(self.mean), tuple(self.std))


class TrunkModule(nn.Module):
    """From standardised images to features [N, D]. Its parameters, and its state, are only what learns."""

    usual_lr_factor: float
