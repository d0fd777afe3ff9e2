"""The sections of a config, less the methods' own. No config module imports torch."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from distcl.errors import suggest

DATA_SETS = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100")

Share = Annotated[float, Field(ge=0, le=1)]
ScenarioKind = Literal["class", "task", "permuted", "rotated"]
Backbone = Literal["mlp", "convnet", "lenet", "resnet10", "resnet18", "resnet20", "resnet32"]


class Section(BaseModel):
    """A group of keys. The docstring under each key is its line in the reference."""

    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, given: Any) -> Any:
        """Refuses unknown keys, and lays a partial subsection over this section's default for it."""
        if given in ("", None):  # a heading with nothing under it
            return {}
        if not isinstance(given, dict):
            return given
        given = dict(given)
        for key, value in given.items():
            if key not in cls.model_fields:
                raise UnknownKey(key, suggest(str(key), cls.model_fields))
            default = cls.model_fields[key].default
            if isinstance(default, Section) and (isinstance(value, dict) or value in ("", None)):
                given[key] = default.model_dump() | (value or {})
        return given


class UnknownKey(ValueError):
    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"unknown key; {hint}")
        self.key = key


class DataConfig(Section):
    source: Annotated[str, Field(min_length=1)] = "digits"
    """A data set's name, or the path of Parquet files, IDX files or class folders."""
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share of each class's training images that is held out for validation."""
    image_size: Literal["auto"] | Annotated[int, Field(ge=4, le=1024)] = "auto"
    """Side to which images are scaled and cropped; `auto` keeps a common size up to 224, else takes 64."""


class ScenarioConfig(Section):
    kind: ScenarioKind = "class"
    """`class` withholds task ids at test time; the others give them. The default is the method's first."""
    tasks: Annotated[int, Field(ge=1, le=1000)] = 5
    """Number of tasks; the first ones take the classes that an even split leaves over."""
    class_order: Literal["natural", "shuffled", "icarl"] | list[str] = "natural"
    """Order in which classes arrive; a list of names may leave classes out."""

    @property
    def task_ids(self) -> bool:
        return self.kind != "class"


class ClusterConfig(Section):
    workers: Literal["auto"] | NonNegativeInt = "auto"
    """Ray actors; `auto` is one per GPU, else as many as the CPUs hold; 0 runs in this process."""
    cpus_per_worker: PositiveInt = 1
    """Threads of a worker. Runs with the same value agree bit for bit on CPUs of one kind."""
    gpus_per_worker: Literal["auto"] | Annotated[float, Field(ge=0, le=1)] = "auto"
    """Share of a GPU for each worker; `auto` is 1 where there are GPUs."""
    checkpoint_seconds: NonNegativeFloat = 30
    """Time between checkpoints inside a task."""
    start_seconds: PositiveFloat = 600
    """How long to wait for a worker to start."""


class TrainConfig(Section):
    """Gradient descent on a classifier."""

    epochs: PositiveInt = 5
    """Passes over the task's images."""
    batch_size: PositiveInt = 128
    """Images a step, at most; an epoch is cut into batches of nearly equal size."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """AdamW, or SGD with momentum 0.9."""
    lr: PositiveFloat = 1e-3
    """Peak learning rate."""
    schedule: Literal["cosine", "steps"] = "cosine"
    """A short warm-up and a cosine decay, or a drop at each milestone."""
    milestones: list[PositiveInt] = []
    """Epochs after which the `steps` schedule drops."""
    decay: PositiveFloat = 0.1
    """Factor of each drop."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay."""
    clip: NonNegativeFloat = 0.0
    """Largest gradient norm; 0 does not clip."""
    augment: list[Literal["crop", "flip", "policy", "cutout"]] = []
    """Augmentations, in order; `policy` is AutoAugment's for CIFAR-10."""
    mixed_precision: bool = True
    """Compute in bfloat16 on CUDA devices that support it."""
    compile: bool = False
    """Use `torch.compile` on CUDA."""


class MethodConfig(Section):
    """What every method's config says about its method."""

    implementation: ClassVar[str]
    """`module:Class`, imported only when a run needs it."""
    scenarios: ClassVar[tuple[ScenarioKind, ...]] = ("class", "task")
    """The kinds that the method can learn; the first is its default."""

    name: str
    """The method; every other key of this section is that method's own."""

    def units(self, classes: int) -> int:
        """How many workers the method can keep busy."""
        return 1

    def loan(self) -> tuple[str, str] | None:
        """To build on another run: the key that holds its path, and the key on which both runs must agree."""
        return None


class NetworkConfig(MethodConfig):
    """A method built on one of the backbones."""

    backbone: Backbone = "mlp"
    """The feature extractor."""
    widths: list[PositiveInt] = []
    """Hidden sizes (`mlp`) or channels of each stage; empty takes the backbone's usual ones."""
    latent: PositiveInt = 64
    """Size of a feature vector."""
