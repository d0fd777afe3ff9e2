import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from distcl.settings import Backbone, Chart, NetworkConfig, Section, TrainConfig, method


class MutationConfig(Section):
    """Of `truncation`'s children."""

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
    head_only_boost: PositiveFloat = 1.0
    """Further factor on the head's noise in those generations."""


class ProbeConfig(Section):
    clusters: NonNegativeInt = 12
    """Gaussians that describe each class's images, at most; 0 keeps none, as published."""
    rank: PositiveInt = 20
    """Principal components of each Gaussian."""
    shared_rank: NonNegativeInt = 0
    """Components of one more Gaussian, for all classes, of the variation that their own leave out."""
    jitter: NonNegativeFloat = 0.0
    """With `shared_rank`: the variance of noise on each value, as a share of that Gaussian's. It curbs overfitting."""
    draws: PositiveInt = 40000
    """Probes drawn for a task, over all classes; each class gets 32 at least."""
    mirrored: bool = False
    """Draw them in pairs on opposite sides of a Gaussian's mean, so that their own mean is exact."""

    @model_validator(mode="after")
    def _jitter_has_a_scale(self) -> Self:
        if self.jitter and not self.shared_rank:
            raise ValueError("jitter needs shared_rank above 0")
        return self


INSERTS = ("insert", "inner-insert")
TRUNCATION_KEYS = ("parents", "mutation", "weight_penalty")
TRUNCATION_DEFAULTS: dict[str, Any] = {
    "generations": 200,
    "round": 25,
    "buffer": 1024,
    "adapter_width": 16,
}
TRUNCATION_PROBES = {"clusters": 8, "rank": 12, "draws": 20000}


@method("evocl", "evocl.method:EvoCL")
class EvoCLConfig(NetworkConfig):
    """Evolves the extractor and the head, by forward passes alone."""

    fixed = (*NetworkConfig.fixed, "probes", "frozen_stages")
    bottleneck = distributed = True
    charts = (Chart("The best individual's losses", "evolution", ("current", "past", "mse"), "generation", log=True),)

    selection: Literal["weighted", "truncation"] = "weighted"
    """The search. `truncation` is the poster's (μ+λ), with [its own keys and defaults](evocl.md#truncation)."""
    backbone: Backbone | Literal["insert", "inner-insert"] = "mlp"
    """The feature extractor. The [inserts](evocl.md#inside-a-pretrained-vit) are a small MLP in a `pretrained` ViT."""
    widths: list[PositiveInt] = [512]
    """Hidden sizes (`mlp`) or channels of each stage. Other backbones take their usual ones, unless it is set."""
    latent: PositiveInt = 64
    """Size of a feature vector."""
    train: TrainConfig = TrainConfig(epochs=3, lr=1e-2)
    """The first task, which is learned by gradient descent."""
    evolve_first_task: bool = False
    """Evolve the first task too, in place of `train`. It suits a backbone that starts with good features."""
    rotations: bool = False
    """In the first task, an image's quarter turns are classes of their own, which makes its features more general."""
    temperature: PositiveFloat = 1.0
    """Divides the first task's logits. Features have unit length, so below 1 it speeds up learning many classes."""
    parents: Annotated[int, Field(ge=1, le=1024)] = 16
    """`truncation`: μ, the individuals that survive a generation."""
    offspring: Annotated[int, Field(ge=1, le=2**20)] = 128
    """λ: the children of a generation."""
    generations: PositiveInt = 500
    """Generations a task."""
    epochs: NonNegativeInt = 0
    """If not 0, evolve for this many passes over the task's images in place of `generations`."""
    round: PositiveInt = 100
    """Generations between snapshots of the parents, at which `truncation`'s steering takes new directions."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    """Inputs that all individuals are scored on: the task's images and, if there are any, probes."""
    chunk: Literal["auto"] | PositiveInt = "auto"
    """Individuals scored in one batched pass; `auto` is 32 (`truncation`: 24), or 256 for an MLP on a GPU."""
    step: PositiveFloat = 0.004
    """`weighted`, and `optimizer: adam`: Adam's peak learning rate."""
    noise: PositiveFloat = 0.003
    """`weighted`: the size of a child's mutation, as a share of that of the layer's outputs."""
    frozen_stages: NonNegativeInt = 0
    """`weighted`: stages of the extractor that stay as the first task left them. Probes describe their outputs."""
    mutation: MutationConfig = MutationConfig()
    probes: ProbeConfig = ProbeConfig()
    buffer: PositiveInt = 64
    """K: the features kept of each class."""
    adapter_width: NonNegativeInt = 0
    """Hidden size of the adapter; 0 has none, and leaves the old classes to the probes."""
    alpha: NonNegativeFloat = 0.1
    """Weight of the adapter's squared error."""
    weight_penalty: NonNegativeFloat = 0.0
    """`truncation`: weight of the extractor's squared weights in an individual's loss."""
    past_loss: bool = True
    """Score individuals on old classes too: the adapted buffer, and probes."""
    refit: bool = True
    """Fit the head before and after evolving, and the buffer's drift after it; else keep what evolved."""
    head_penalty: NonNegativeFloat = 2e-4
    """Penalty on the squared weights of a fitted head."""
    freeze_extractor: bool = False
    """Keep the first task's extractor."""
    optimizer: Literal["evolution", "sgd", "adam"] = "evolution"
    """`sgd` and `adam` descend the same loss, one step for each generation."""
    sgd_lr: PositiveFloat = 0.2
    """Peak learning rate of `optimizer: sgd`."""

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, given: Any) -> Any:
        """Those that depend on other keys. The two searches were tuned apart."""
        if not isinstance(given, dict):
            return given
        if given.get("backbone", "mlp") not in ("mlp", *INSERTS):
            given = {"widths": []} | given
        if given.keys() & TRUNCATION_KEYS:
            given = {"selection": "truncation"} | given
        if given.get("selection") != "truncation":
            return given
        probes = given.get("probes") or {}
        if isinstance(probes, dict):
            probes = TRUNCATION_PROBES | probes
        return TRUNCATION_DEFAULTS | given | {"probes": probes}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in TRUNCATION_KEYS if self.selection == "weighted" else ():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} belongs to selection 'truncation', so with 'weighted' it must be its default")
        is_batched = self.backbone in ("mlp", "convnet") or self.inserts
        if self.selection == "truncation" and (not is_batched or self.frozen_stages):
            raise ValueError(
                "selection 'truncation' takes the backbones mlp, convnet, insert and inner-insert, and no frozen_stages"
            )
        if self.evolve_first_task and (self.frozen_stages or (self.selection == "truncation" and self.mutation.steer)):
            raise ValueError("evolve_first_task works with neither frozen_stages nor mutation.steer")
        if not self.adapter_width and not (self.refit and (self.probes.clusters or not self.past_loss)):
            raise ValueError("without probes or refit, the old classes need an adapter: set adapter_width above 0")
        if self.selection == "truncation" and self.mutation.steer and not self.probes.clusters:
            raise ValueError("mutation.steer needs probes: set it to false, or probes.clusters above 0")
        if self.pretrained and not self.learns_from_features and (self.inserts or self.selection == "truncation"):
            raise ValueError(
                "inserts and selection 'truncation' take a frozen model's features, which are computed once: "
                "trainable must be none, rotations false and every augment []"
            )
        if self.inserts and not (self.pretrained and len(self.widths) == 1):
            raise ValueError(f"backbone '{self.backbone}' needs a pretrained ViT, and one hidden size in widths")
        return self

    @property
    def inserts(self) -> bool:
        return self.backbone in INSERTS

    @property
    def needs_pixels(self) -> bool:
        return self.rotations or super().needs_pixels

    def for_device(self, gpu: bool) -> Self:
        is_light = self.inserts or (self.backbone == "mlp" and (self.learns_from_features or not self.pretrained))
        chunk = 256 if self.chunk == "auto" and gpu and is_light else self.chunk_size
        return self.model_copy(update={"chunk": chunk})

    @property
    def chunk_size(self) -> int:
        if self.chunk == "auto":
            return 32 if self.selection == "weighted" else 24
        return self.chunk

    @property
    def chunks(self) -> int:
        scored = self.offspring if self.selection == "weighted" else self.parents + self.offspring
        return math.ceil(scored / self.chunk_size)

    @property
    def searches(self) -> bool:
        """With a frozen extractor, the final fit of the head would replace all that a search had found."""
        return not (self.freeze_extractor and self.refit)

    @property
    def adapts(self) -> bool:
        """Whether any loss involves the adapter."""
        return bool(self.adapter_width) and (bool(self.alpha) or self.past_loss)

    def generations_for(self, images: int) -> int:
        return self.epochs * math.ceil(images / self.batch_size) or self.generations

    def units(self, classes: int) -> int:
        return self.chunks
