import math
from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from distcl.methods.rehearsal.config import GeneratorConfig, RehearsalConfig, Selection
from distcl.settings import Share, method


@method("esgr", "esgr.method:Esgr")
class EsgrConfig(RehearsalConfig):
    """Rehearses old classes with a generator for each, and a few real exemplars."""

    fixed = (*RehearsalConfig.fixed, "variant", "generator.kind", "generator.width", "generator.group")
    distributed = True
    shortcuts = ("generators_from",)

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

    def for_device(self, gpu: bool) -> Self:
        generator = self.generator  # grouped convolutions are slower than single ones, on a GPU too
        group = 10 if generator.group == "auto" and gpu and generator.kind == "mlp" else generator.group_size
        return self.model_copy(update={"generator": generator.model_copy(update={"group": group})})

    def units(self, classes: int) -> int:
        return 1 if self.variant == "reals" else 1 + math.ceil(classes / self.generator.group_size)
