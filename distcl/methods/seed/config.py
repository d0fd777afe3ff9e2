from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from distcl.settings import Backbone, Chart, NetworkConfig, Share, TrainConfig, method


@method("seed", "seed.method:Seed")
class SeedConfig(NetworkConfig):
    """An ensemble of experts; each task trains the one that tells its classes apart best."""

    fixed = (*NetworkConfig.fixed, "experts", "shared", "covariance", "final_relu")
    bottleneck = distributed = True
    charts = (
        Chart("The expert that learned each task", "selection", ("expert",), dots=True),
        Chart("Each expert's divergence between the new classes", r"expert \d+", ("divergence",), dots=True),
    )

    backbone: Backbone = "resnet20"
    """The feature extractor, or your own as `module:function`."""
    experts: PositiveInt = 5
    """K: the first K tasks each train a new expert."""
    train: TrainConfig = TrainConfig(epochs=10, batch_size=64, optimizer="sgd", lr=0.05, weight_decay=5e-4, clip=1.0)
    """A new expert."""
    finetune: TrainConfig = TrainConfig(epochs=5, optimizer="sgd", lr=0.05, clip=1.0)
    """The chosen expert, in later tasks."""
    start: Literal["copy", "random"] = "copy"
    """A new expert starts as a copy of the first, or afresh."""
    shared: NonNegativeInt = 0
    """Stages (a ResNet's stem, then its blocks) that all experts take from the first, frozen and stored once."""
    choice: Literal["divergence", "random", "round_robin"] = "divergence"
    """Which expert to fine-tune; `divergence` takes the largest mean KL between the new classes."""
    alpha: Share = 0.99
    """Weight of feature distillation in fine-tuning; cross-entropy has the rest."""
    covariance: Literal["full", "diagonal", "none"] = "full"
    """`none` keeps the means only."""
    shrinkage: Share = 0.0
    """Draws each covariance towards a sphere."""
    mirror: bool = True
    """Fit Gaussians to the mirrored images too. Turn it off for digits and text."""
    carry: bool = True
    """Move a fine-tuned expert's old Gaussians by the affine map that fits its features' change."""
    temperature: PositiveFloat = 10.0
    """τ: divides the log-likelihoods in the vote."""
    final_relu: bool = False
    """Put a ReLU after the bottleneck."""

    def units(self, classes: int) -> int:
        return self.experts

    def steady_units(self, classes: int) -> int:
        """The first expert trains alone, and so does each one that is fine-tuned."""
        return 1
