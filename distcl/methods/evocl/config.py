import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from distcl.settings import Chart, Section, TrainConfig, TrunkConfig, method


class MutationConfig(Section):
    sigma: PositiveFloat = 0.3
    """Noise at a task's start: if steered, about how far a layer moves the logits; else each weight's deviation."""
    final: PositiveFloat = 0.5
    """Share of `sigma` that is left at the task's end; it falls linearly."""
    first_layer: NonNegativeFloat = 1.0
    """Factor on `sigma` for the extractor's first layer."""
    head: NonNegativeFloat = 0.2
    """Factor on `sigma` for the head."""
    adapter: NonNegativeFloat = 0.005
    """Factor on `sigma` for the adapter, which is never steered."""
    rank: NonNegativeInt = 1
    """Rank of a matrix's noise; 0 is dense."""
    steer: bool = True
    """Mutate linear layers along a few directions that tell the probes' classes apart."""
    head_only: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Share of a task's generations, at its start, in which only the head mutates."""


class ProbeConfig(Section):
    clusters: NonNegativeInt = 8
    """Gaussians that describe each class's images, at most; 0 keeps none, as published."""
    rank: PositiveInt = 12
    """Principal components of each Gaussian."""
    draws: PositiveInt = 20000
    """Probes drawn for a task, over all classes; each class gets 32 at least."""


@method("evocl", "evocl.method:EvoCL")
class EvoCLConfig(TrunkConfig):
    """Evolves the extractor, a feature adapter and the head, without gradients."""

    fixed = (*TrunkConfig.fixed, "probes")
    charts = (Chart("The best individual's losses", "evolution", ("current", "past", "mse"), "generation", log=True),)

    backbone: Literal["mlp", "convnet", "insert"] = "mlp"
    """The feature extractor; `insert` is a residual MLP before a `pretrained` ViT's last feed-forward part."""
    widths: list[PositiveInt] = [512]
    """Hidden sizes (`mlp`) or channels of each stage; empty takes the backbone's usual ones."""
    latent: PositiveInt = 64
    """Size of a feature vector."""
    train: TrainConfig = TrainConfig(epochs=3, lr=1e-2)
    """The first task, which is learned by gradient descent."""
    parents: Annotated[int, Field(ge=1, le=1024)] = 16
    """μ: the individuals that survive a generation."""
    offspring: Annotated[int, Field(ge=1, le=2**20)] = 128
    """λ: the children of a generation."""
    generations: PositiveInt = 200
    """Generations a task."""
    epochs: NonNegativeInt = 0
    """If not 0, evolve for this many passes over the task's images in place of `generations`."""
    round: PositiveInt = 25
    """Generations between snapshots of the parents, at which steering takes new directions."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    """Inputs that all individuals are scored on: the task's images and, if there are any, probes."""
    chunk: PositiveInt = 24
    """Individuals scored in one batched pass. Raise it on a GPU."""
    mutation: MutationConfig = MutationConfig()
    probes: ProbeConfig = ProbeConfig()
    buffer: PositiveInt = 1024
    """K: the features kept of each class."""
    adapter_width: PositiveInt = 16
    """Hidden size of the adapter."""
    alpha: NonNegativeFloat = 0.1
    """Weight of the adapter's squared error."""
    past_loss: bool = True
    """Score individuals on old classes too: the adapted buffer, and probes."""
    refit: bool = True
    """Fit the head before and after evolving, and the buffer's drift after it; else keep what evolved."""
    head_penalty: NonNegativeFloat = 2e-4
    """Penalty on the squared weights of a fitted head."""
    freeze_extractor: bool = False
    """Keep the first task's extractor."""
    optimizer: Literal["evolution", "sgd"] = "evolution"
    """`sgd` descends the same loss, one step for each generation."""
    sgd_lr: PositiveFloat = 0.2
    """Peak learning rate of `optimizer: sgd`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mutation.steer and not self.probes.clusters:
            raise ValueError("mutation.steer needs probes: set it to false, or probes.clusters above 0")
        if self.backbone == "insert" and not (self.pretrained and len(self.widths) == 1):
            raise ValueError("backbone 'insert' needs a pretrained ViT, and one hidden size in widths")
        return self

    @property
    def chunks(self) -> int:
        return math.ceil((self.parents + self.offspring) / self.chunk)

    @property
    def adapts(self) -> bool:
        """Whether any loss involves the adapter."""
        return bool(self.alpha) or self.past_loss

    def generations_for(self, images: int) -> int:
        return self.epochs * math.ceil(images / self.batch_size) or self.generations

    def units(self, classes: int) -> int:
        return self.chunks
