import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from distcl.settings import Chart, Section, Share, TrunkConfig, method


class ControllerConfig(Section):
    kind: Literal["cleas", "nas", "random"] = "cleas"
    """CLEAS's LSTM over the previous candidate, the standard autoregressive one, or a fair coin for each neuron."""
    hidden: PositiveInt = 32
    """Size of the LSTM."""
    lr: PositiveFloat = 0.01
    """RMSProp's learning rate."""
    exploration: Share = 0.3
    """Chance that an episode starts from a random state."""
    episode: PositiveInt = 1
    """U: candidates in an episode, each the state of the next."""


@method("cleas", "cleas.method:Cleas")
class CleasConfig(TrunkConfig):
    """Searches, neuron by neuron, what a task should reuse and add. It needs task ids, and never forgets."""

    fixed = (*TrunkConfig.fixed, "widths", "kernels", "head")
    charts = (
        Chart("Candidates' rewards", "search", ("reward",), "candidate", dots=True),
        Chart("Reused and new neurons", r"layer \d+", ("reused", "new")),
    )
    distributed = True
    scenarios = ("task", "permuted", "rotated")

    widths: Annotated[list[PositiveInt], Field(min_length=1)] = [312, 128]
    """Neurons or filters in each layer of the first task's network."""
    kernels: list[PositiveInt] = []
    """Each layer's kernel size; empty makes the network an MLP."""
    grow_kernels: bool = False
    """CLEAS-C: a layer's filters may vote to widen its kernel by one."""
    head: list[PositiveInt] = []
    """Hidden sizes of the layers that are private to a task."""
    new: PositiveInt = 30
    """Neurons that a task may add to each layer."""
    alpha: NonNegativeFloat = 1e-4
    """What a new neuron costs, in validation accuracy from 0 to 1."""
    candidates: PositiveInt = 32
    """Candidates a task."""
    rollouts: PositiveInt = 8
    """Episodes that run side by side, for one update of the controller."""
    group: Literal["auto"] | PositiveInt = "auto"
    """Candidates that a worker trains as one batched model; `auto` is 4, or 16 for an MLP on a GPU."""
    controller: ControllerConfig = ControllerConfig()
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.08
    """Share of a task's training images that gives the rewards, and that candidates do not train on."""
    steps: PositiveInt = 150
    """Training steps of a candidate."""
    final_steps: NonNegativeInt = 4000
    """Steps of the winner, on all of the task's images; 0 keeps it as it was trained."""
    first_steps: PositiveInt = 4000
    """Steps of the first task's network."""
    batch_size: PositiveInt = 100
    """Images a step."""
    lr: PositiveFloat = 0.01
    """AdamW's peak learning rate."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """A short warm-up and a cosine decay, or neither."""
    weight_decay: NonNegativeFloat = 0.05
    """Weight decay, of trainable weights only."""

    @model_validator(mode="after")
    def _kernels_fit(self) -> Self:
        if self.kernels and len(self.kernels) != len(self.widths):
            raise ValueError(f"kernels needs one size for each of the {len(self.widths)} widths")
        if self.grow_kernels and not self.kernels:
            raise ValueError("grow_kernels needs a convolutional network: give kernels")
        if self.pretrained and self.kernels:
            raise ValueError("on top of a pretrained model's features the network is an MLP, so kernels must be []")
        return self

    def for_device(self, gpu: bool) -> Self:
        group = 16 if self.group == "auto" and gpu and not self.kernels else self.group_size
        return self.model_copy(update={"group": group})

    @property
    def group_size(self) -> int:
        return 4 if self.group == "auto" else self.group

    def units(self, classes: int) -> int:
        return math.ceil(self.rollouts / self.group_size)
