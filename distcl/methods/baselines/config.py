"""Each class here registers a method, and holds its keys."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from distcl.settings import NetworkConfig, Share, TrainConfig, TrunkConfig, method


class TrainedConfig(NetworkConfig):
    train: TrainConfig = TrainConfig(epochs=5, lr=3e-3)
    """Each task."""


@method("finetune", "baselines.bounds:Finetune")
class FinetuneConfig(TrainedConfig):
    """The lower bound: trains on each task in turn, and does nothing against forgetting."""

    scenarios = ("class", "task", "permuted", "rotated", "instance")
    revisits = True


@method("joint", "baselines.bounds:Joint")
class JointConfig(FinetuneConfig):
    """The upper bound: trains a fresh network on all the data so far."""

    sees_old_data = True


@method("lwf", "baselines.lwf:Lwf")
class LwfConfig(TrainedConfig):
    """Learning without forgetting: distils the old classes' outputs, on the new images."""

    distillation: NonNegativeFloat = 1.0
    """λ: the weight of distillation."""
    temperature: PositiveFloat = 2.0
    """Softens both networks' outputs."""


@method("ewc", "baselines.ewc:Ewc")
class EwcConfig(TrainedConfig):
    """Elastic weight consolidation: holds each weight in place by its Fisher information."""

    stiffness: NonNegativeFloat = 1000.0
    """λ: the weight of the penalty."""
    fisher_images: PositiveInt = 512
    """Images from which a task's Fisher information is estimated."""


class PrototypeConfig(NetworkConfig):
    train: TrainConfig = TrainConfig(epochs=3, lr=3e-3)
    """The first task."""
    finetune: TrainConfig = TrainConfig(epochs=3, lr=1e-3)
    """Later tasks."""
    distillation: NonNegativeFloat = 30.0
    """Weight of the mean distance between an image's old and new features."""
    replay: NonNegativeFloat = 1.0
    """Weight of the old classes' prototypes in the loss."""
    temperature: PositiveFloat = 0.1
    """Divides the logits in training."""


@method("pass", "baselines.pass_:Pass")
class PassConfig(PrototypeConfig):
    """PASS: replays noisy class prototypes, and learns each class's four rotations."""


@method("il2a", "baselines.il2a:Il2a")
class Il2aConfig(PrototypeConfig):
    """IL2A: learns mixtures of two classes as classes, and replays prototypes with their covariances."""

    semantic: NonNegativeFloat = 2.0
    """γ: scales the covariances."""


@method("ssre", "baselines.ssre:Ssre")
class SsreConfig(PrototypeConfig):
    """SSRE: trains side branches and folds them in; images like old prototypes distil, and the others teach."""

    threshold: Share = 0.8
    """σ: the cosine to an old prototype above which an image distils."""


class FrozenConfig(TrunkConfig):
    train: TrainConfig = TrainConfig(epochs=2, lr=3e-3)
    """The first task, which trains the extractor unless it is `pretrained`."""


@method("fetril", "baselines.fetril:Fetril")
class FetrilConfig(FrozenConfig):
    """FeTrIL: a frozen extractor; new classes' features, moved to an old class's mean, stand for that class."""

    penalty: NonNegativeFloat = 1e-3
    """Penalty on the head's squared weights."""
    per_class: PositiveInt = 1000
    """Features of a class in the head's fit, at most."""


@method("fecam", "baselines.fecam:Fecam")
class FecamConfig(FrozenConfig):
    """FeCAM: a frozen extractor, and the Mahalanobis distance to each class's mean."""

    revisits = True
    fixed = (*FrozenConfig.fixed, "covariance", "power")

    covariance: Literal["class", "common"] = "class"
    """One for each class, or one for all."""
    power: PositiveFloat = 0.5
    """Tukey's transformation: features are raised to it, keeping their sign."""
    shrink_diagonal: PositiveFloat = 1.0
    """γ₁: adds so many mean variances to the diagonal."""
    shrink_rest: NonNegativeFloat = 1.0
    """γ₂: adds so many mean covariances off it."""


@method("dsal", "baselines.dsal:Dsal")
class DsalConfig(FrozenConfig):
    """DS-AL: a frozen extractor, recursive ridge regression, and a second stream that fits its residue."""

    revisits = True
    fixed = (*FrozenConfig.fixed, "expansion")

    expansion: PositiveInt = 1024
    """Size of the random layer; memory grows with its square."""
    ridge: PositiveFloat = 0.1
    """γ: the penalty of both regressions."""
    compensation: NonNegativeFloat = 0.6
    """Weight of the second stream."""
