"""Each class here registers a method, and holds its keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from distcl.errors import InputError
from distcl.methods.rehearsal.config import Fraction, GeneratorConfig, RehearsalConfig
from distcl.settings import NetworkConfig, Share, TrainConfig, method


class TrainedConfig(NetworkConfig):
    train: TrainConfig = TrainConfig(epochs=5, lr=3e-3)
    """Each task."""


@method("finetune", "baselines.bounds:Finetune")
class FinetuneConfig(TrainedConfig):
    """The lower bound: trains on each task in turn, and does nothing against forgetting."""

    scenarios = ("class", "task", "permuted", "rotated", "instance", "domain")
    revisits = True


@method("joint", "baselines.bounds:Finetune")
class JointConfig(FinetuneConfig):
    """The upper bound: trains a fresh network on all the data so far."""

    sees_old_data = True


@method("lwf", "baselines.lwf:Lwf")
class LwfConfig(TrainedConfig):
    """Learning without forgetting: distils the old classes' outputs, on the new images."""

    scenarios = ("class", "task", "domain")

    distillation: NonNegativeFloat = 1.0
    """λ: the weight of distillation."""
    temperature: PositiveFloat = 2.0
    """Softens both networks' outputs."""


@method("ewc", "baselines.ewc:Ewc")
class EwcConfig(TrainedConfig):
    """Elastic weight consolidation: holds each weight in place by its Fisher information."""

    scenarios = ("class", "task", "domain")

    stiffness: NonNegativeFloat = 1000.0
    """λ: the weight of the penalty."""
    fisher_images: PositiveInt = 512
    """Images from which a task's Fisher information is estimated."""


@method("replay", "baselines.replay:Replay")
class ReplayConfig(FinetuneConfig):
    """Experience replay: keeps a random sample of all images so far, and learns some of it in every step."""

    exemplars: PositiveInt = 2000
    """Real images kept, over all classes."""


@method("derpp", "baselines.derpp:Derpp")
class DerppConfig(ReplayConfig):
    """DER++: replays a random sample of the images, with their labels and with the logits that they once had."""

    alpha: NonNegativeFloat = 0.1
    """α: weight of the squared error of the old logits."""
    beta: NonNegativeFloat = 1.0
    """β: weight of the old labels."""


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

    alters_images = True


@method("il2a", "baselines.il2a:Il2a")
class Il2aConfig(PrototypeConfig):
    """IL2A: learns mixtures of two classes as classes, and replays prototypes with their covariances."""

    alters_images = True

    semantic: NonNegativeFloat = 2.0
    """γ: scales the covariances."""


@method("ssre", "baselines.ssre:Ssre")
class SsreConfig(PrototypeConfig):
    """SSRE: trains side branches and folds them in; images like old prototypes distil, and the others teach."""

    threshold: Share = 0.8
    """σ: the cosine to an old prototype above which an image distils."""


@method("dgr", "baselines.dgr:Dgr")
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

    def steady_units(self, classes: int) -> int:
        return 1


@method("icarl", "baselines.icarl:Icarl")
class IcarlConfig(RehearsalConfig):
    """iCaRL: herded exemplars, distillation, and the nearest exemplar mean."""

    dropout: Fraction = 0.0
    """Dropout before the head."""
    exemplars: PositiveInt = 2000
    """K: real images kept, over all classes."""

    def check(self, classes: int) -> None:
        if self.exemplars < classes:
            raise InputError(f"method.exemplars: {classes} classes need one each, but there are {self.exemplars}")


class FrozenConfig(NetworkConfig):
    train: TrainConfig = TrainConfig(epochs=2, lr=3e-3)
    """The first task, which trains the extractor unless that is a frozen `pretrained` model."""

    @property
    def needs_pixels(self) -> bool:
        """With a frozen pretrained model nothing is trained, and so nothing augmented."""
        return False


@method("fetril", "baselines.fetril:Fetril")
class FetrilConfig(FrozenConfig):
    """FeTrIL: a frozen extractor; new classes' features, moved to an old class's mean, stand for that class."""

    penalty: NonNegativeFloat = 1e-3
    """Penalty on the head's squared weights."""
    per_class: PositiveInt = 1000
    """Features of a class in the head's fit, at most."""


class StatisticsConfig(FrozenConfig):
    scenarios = ("class", "task", "domain")
    revisits = adds_up = True


@method("fecam", "baselines.fecam:Fecam")
class FecamConfig(StatisticsConfig):
    """FeCAM: a frozen extractor, and the Mahalanobis distance to each class's mean."""

    fixed = (*FrozenConfig.fixed, "covariance", "power", "unit_length")

    covariance: Literal["class", "common"] = "class"
    """One for each class, or one for all."""
    power: PositiveFloat = 0.5
    """Tukey's transformation: features are raised to it, keeping their sign. With `pretrained`, the default is 1."""
    unit_length: bool = False
    """Give features unit length before their statistics are taken, as is the default with `pretrained`."""
    shrink_diagonal: PositiveFloat = 3.0
    """γ₁: adds so many mean variances to the diagonal. With `pretrained`, the default is 1."""
    shrink_rest: NonNegativeFloat = 3.0
    """γ₂: adds so many mean covariances off it. With `pretrained`, the default is 0."""
    correlate_common: bool = False
    """Scale a `common` covariance to correlations, as those of single classes are."""

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, given: Any) -> Any:
        """The authors have one recipe for a network that they train, and another for a pretrained one."""
        if isinstance(given, dict) and given.get("pretrained"):
            return {"power": 1, "unit_length": True, "shrink_diagonal": 1, "shrink_rest": 0} | given
        return given


@method("dsal", "baselines.dsal:Dsal")
class DsalConfig(StatisticsConfig):
    """DS-AL: a frozen extractor, recursive ridge regression, and a second stream that fits its residue."""

    fixed = (*FrozenConfig.fixed, "expansion", "unit_length")

    expansion: PositiveInt = 1024
    """Size of the random layer; memory grows with its square. The authors have 8,192 for CIFAR-100."""
    unit_length: bool = False
    """Give the random layer features of unit length and weights of variance 1, in place of the authors' scale."""
    ridge: PositiveFloat = 0.1
    """γ: the penalty of both regressions."""
    compensation: NonNegativeFloat = 0.6
    """Weight of the second stream."""


@method("ranpac", "baselines.ranpac:Ranpac")
class RanpacConfig(StatisticsConfig):
    """RanPAC: a frozen extractor, a wide random layer, and ridge regression whose penalty each task chooses."""

    fixed = (*FrozenConfig.fixed, "expansion")

    train: TrainConfig = TrainConfig(epochs=20, batch_size=48, optimizer="sgd", lr=0.01, weight_decay=5e-4)
    """The first task, which trains the extractor or, with `trainable: adaptformer`, a pretrained ViT's adapters."""
    expansion: PositiveInt = 10_000
    """M: size of the random layer; memory grows with its square."""


@method("lda", "baselines.lda:Lda")
class LdaConfig(StatisticsConfig):
    """Linear discriminant analysis on a frozen extractor. It sets its own shrinkage, and can forget a class."""

    shrinkage: Literal["auto"] | PositiveFloat = "auto"
    """Mean variances added to the pooled covariance's diagonal; `auto` chooses by leaving one image out."""
