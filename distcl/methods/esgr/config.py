import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from distcl.errors import InputError
from distcl.settings import Backbone, NetworkConfig, Section, Share, TrainConfig, method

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
    group: PositiveInt = 1
    """Classes of a task that are trained as one batched model. Raise it on a GPU."""


class RehearsalConfig(NetworkConfig):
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


@method("esgr", "esgr.method:Esgr")
class EsgrConfig(RehearsalConfig):
    """Rehearses old classes with a generator for each, and a few real exemplars."""

    fixed = (*RehearsalConfig.fixed, "variant", "generator.kind", "generator.width", "generator.group")

    variant: Literal["mix", "gens", "reals"] = "mix"
    """What stands for an old class: exemplars and generated images, or one of the two."""
    balance: Literal["none", "v1", "v2"] = "v1"
    """Give new classes the old ones' share of real images: by dropping real ones (`v1`) or adding generated ones."""
    exemplars: NonNegativeInt = 2000
    """K: real images kept, over all classes."""
    selection: Selection = "herding"
    """Which images to keep: those that the classifier is surest of, as published, any, or by herding."""
    real_share: Share = 0.25
    """`mix` repeats a class's exemplars until they are this share of its images; 0 takes each once, as published."""
    generator: GeneratorConfig = GeneratorConfig()
    generators_from: str = ""
    """A finished run, with the same data, seed and `generator` keys, whose generators to use."""

    @model_validator(mode="after")
    def _reals_needs_exemplars(self) -> Self:
        if self.variant == "reals" and not self.exemplars:
            raise ValueError("variant 'reals' needs exemplars above 0")
        return self

    def units(self, classes: int) -> int:
        return 1 if self.variant == "reals" else 1 + math.ceil(classes / self.generator.group)

    def loan(self) -> tuple[str, str] | None:
        return ("generators_from", "generator") if self.generators_from else None


@method("dgr", "esgr.dgr:Dgr")
class DgrConfig(RehearsalConfig):
    """Deep generative replay: one generator for all classes, whose samples the previous classifier labels."""

    fixed = (*RehearsalConfig.fixed, "replay", "generator.kind", "generator.width")

    generator: GeneratorConfig = GeneratorConfig()
    real_weight: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """r: weight of a real image in the loss; a replayed one has 1 − r."""
    replay: Literal["latest", "each"] = "latest"
    """A generator learns the past from the one before it, or from each earlier one in equal parts."""

    @model_validator(mode="after")
    def _unconditional(self) -> Self:
        if self.generator.kind == "conditional":
            raise ValueError("generator.kind: dgr's generator knows no classes; choose mlp or conv")
        return self

    def units(self, classes: int) -> int:
        return 2


@method("icarl", "esgr.icarl:Icarl")
class IcarlConfig(RehearsalConfig):
    """iCaRL: herded exemplars, distillation, and the nearest exemplar mean."""

    dropout: Fraction = 0.0
    """Dropout before the head."""
    exemplars: PositiveInt = 2000
    """K: real images kept, over all classes."""

    def check(self, classes: int) -> None:
        if self.exemplars < classes:
            raise InputError(f"method.exemplars: {classes} classes need one each, but there are {self.exemplars}")
