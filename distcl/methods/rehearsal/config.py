"""The keys that ESGR, DGR and iCaRL have in common."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from distcl.settings import Backbone, NetworkConfig, Section, TrainConfig

Fraction = Annotated[float, Field(ge=0, lt=1)]
Selection = Literal["confident", "random", "herding"]


class GeneratorConfig(Section):
    kind: Literal["mlp", "conv", "conditional"] = "mlp"
    """A WGAN-GP for each class, or (`conditional`) one AC-WGAN-GP for each task."""
    width: PositiveInt = 192
    """The narrowest hidden layer, in units or channels."""
    iterations: PositiveInt = 2000
    """Steps of the generator."""
    critic_steps: PositiveInt = 2
    """Steps of the critic for each of them."""
    batch_size: Annotated[int, Field(ge=2)] = 64
    """Images of each kind in a step. The conditional critic takes half as many."""
    lr: PositiveFloat = 1e-3
    """Adam's learning rate."""
    anneal: bool = True
    """Lower the learning rate linearly to 0."""
    momentum: Fraction = 0.5
    """Adam's first β; the second is 0.9."""
    penalty: NonNegativeFloat = 10.0
    """Weight of the gradient penalty."""
    average: Fraction = 0.99
    """Decay of the moving average of the generator's weights, which is what is kept; 0 keeps the last."""
    group: Literal["auto"] | PositiveInt = "auto"
    """Classes of a task that are trained as one batched model; `auto` is 1, or 10 for `mlp` on a GPU."""
    mixed_precision: bool = True
    """Compute in bfloat16 on GPUs that have it."""

    @property
    def group_size(self) -> int:
        return 1 if self.group == "auto" else self.group


class RehearsalConfig(NetworkConfig):
    alters_images = True

    backbone: Backbone = "lenet"
    """The feature extractor, or your own as `module:function`."""
    widths: list[PositiveInt] = []
    """Hidden sizes (`mlp`) or channels of each stage; empty takes the backbone's usual ones."""
    latent: PositiveInt = 128
    """Size of a feature vector."""
    dropout: Fraction = 0.25
    """Dropout before the head."""
    train: TrainConfig = TrainConfig(epochs=3, lr=3e-3)
    """The classifier, in each task."""
    per_class: NonNegativeInt = 0
    """N: images of a class in a task's training set, at most; 0 is as many as the class came with."""
