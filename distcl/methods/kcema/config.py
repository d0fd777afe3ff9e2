from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from distcl.settings import Chart, NetworkConfig, Share, TrainConfig, method


@method("kcema", "kcema.method:KcEma")
class KcEmaConfig(NetworkConfig):
    """Based on KC-EMA: more images of the same classes teach a student, now and then merged into the teacher."""

    scenarios = ("instance",)
    alters_images = True
    charts = (Chart("Teacher and student, on the phase's own images", "accuracy", ("teacher", "student"), "epoch"),)

    train: TrainConfig = TrainConfig(epochs=10, lr=3e-3)
    """The base model."""
    finetune: TrainConfig = TrainConfig(epochs=6, lr=1e-3)
    """The student, in each later phase."""
    fused_labels: bool = True
    """Learn the mean of the label and the teacher's prediction, in place of the label."""
    dust: NonNegativeFloat = 1.0
    """δ: noise on standardised images, on which the student imitates the teacher; 0 turns it off."""
    dust_weight: NonNegativeFloat = 0.1
    """λ: the weight of that imitation."""
    average: Literal["intermittent", "plain", "none"] = "intermittent"
    """Merge the student into the teacher after some epochs, or after every step; `none` keeps the student."""
    freeze: NonNegativeInt = 1
    """Epochs before the first merge can happen."""
    interval: PositiveInt = 1
    """Epochs between merges."""
    momentum: Share = 0.99
    """α₀: the teacher's share in a merge, at most; `plain` always uses it."""
    warm_up: PositiveFloat = 30
    """w: after epoch e, the teacher's share is w / (e + w)."""
