"""The sections of a config, less the methods' own."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from distcl.errors import suggest

ARCHIVES = {
    "cub200": "CUB_200_2011.tgz, from https://data.caltech.edu/records/65de6-vp158",
    "tiny-imagenet": "tiny-imagenet-200.zip, from https://cs231n.stanford.edu/tiny-imagenet-200.zip",
    "imagenet-r": "imagenet-r.tar, from https://github.com/hendrycks/imagenet-r",
    "fgvc-aircraft": "fgvc-aircraft-2013b.tar.gz, from https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/",
    "domainnet": "each domain's cleaned .zip beside its two .txt lists, from https://ai.bu.edu/M3SDA/",
}
"""The data sets that a user has to fetch, and what to unpack of each."""
DATA_SETS = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100", *ARCHIVES)
IN_PYTHON = "(given in Python)"
"""The `source` of data that a program has handed over as an object."""

READING_KEYS = ("layout", "image_column", "label_column", "split_column", "domain_column")
"""The keys of `data` that only say how to read its `source`."""

Share = Annotated[float, Field(ge=0, le=1)]
ScenarioKind = Literal["class", "task", "permuted", "rotated", "instance", "domain"]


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
        if not isinstance(given, dict) or cls.model_config.get("extra") == "allow":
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
    """A data set's name, or the path or `s3://` or `gs://` address of [your own data](own-data.md)."""
    layout: str = ""
    """Which way to read a path that can be read in several; the refusal lists the values."""
    image_column: str = ""
    """The table's column, or the `.npz` array, with the images; empty finds it."""
    label_column: str = ""
    """The same for the labels."""
    split_column: str = ""
    """The table's column that gives each row's split; empty finds it, and `none` takes no column for that."""
    domain_column: str = ""
    """The column that gives each row's [domain](comparing.md#domains); empty takes one that is called `domain`."""
    test: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """Share of the images that is held out for the test, where the data has no test split."""
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share of the other images that is held out for validation, where the data has no such split."""
    learn_held_out: bool = False
    """Learn the images that `test` and `validation` held out, once they have measured the model, if the method can."""
    image_size: Literal["auto"] | Annotated[int, Field(ge=4, le=1024)] = "auto"
    """Side to which images are scaled; `auto` keeps a common size up to 224, else takes 64."""
    fit: Literal["auto", "stretch", "pad", "crop"] = "auto"
    """How an image of other proportions gets that size; `auto` cuts nothing off your own images."""
    channels: Literal["auto"] | Annotated[Literal[1, 3], BeforeValidator(lambda value: int(str(value)))] = "auto"
    """1 for grey, 3 for colour; `auto` goes by the first task. A pretrained backbone always takes colour."""
    pixel_range: list[float] = []
    """Black and white in images of more than 8 bits, such as `[0,4095]`; empty measures them in the first task."""

    @field_validator("pixel_range")
    @classmethod
    def _black_then_white(cls, values: list[float]) -> list[float]:
        if values and (len(values) != 2 or values[0] >= values[1]):
            raise ValueError("should be two values, black and then a greater one for white")
        return values

    @property
    def named(self) -> bool:
        return self.source in DATA_SETS


class ScenarioConfig(Section):
    kind: ScenarioKind = "class"
    """[What each task brings](comparing.md#scenarios). The default is the first that the method can learn."""
    tasks: Annotated[int, Field(ge=1, le=1000)] | Annotated[list[PositiveInt], Field(min_length=1, max_length=1000)] = 5
    """Number of tasks, or each one's classes, as in `[50,10,10]`. A `domain` scenario has one for each domain."""
    class_order: Literal["natural", "shuffled", "icarl"] | list[str] = "natural"
    """Order in which classes arrive; a list of names may leave classes out."""
    classes: NonNegativeInt = 0
    """Learn only the first so many of that order; 0 is all."""
    domains: list[str] = []
    """Order in which domains arrive. In a `class` or `task` scenario, each task's images come from the next one."""

    @property
    def task_ids(self) -> bool:
        return self.kind not in ("class", "instance", "domain")

    @property
    def uses_domains(self) -> bool:
        return self.kind == "domain" or bool(self.domains)


class ClusterConfig(Section):
    workers: Literal["auto"] | NonNegativeInt = "auto"
    """Ray actors; 0 works in this process. `auto` [starts what pays](clusters.md#workers-and-threads)."""
    min_workers: Literal["auto"] | PositiveInt = "auto"
    """The fewest to begin with, if the others do not come; `auto` is half of them."""
    cpus_per_worker: Literal["auto"] | PositiveInt = "auto"
    """Threads of a worker; `auto` takes idle cores. Runs with the same number agree bit for bit on CPUs of one kind."""
    max_cpus: NonNegativeInt = 0
    """The most cores that the two `auto`s take together; 0 is all."""
    gpus_per_worker: Literal["auto"] | Annotated[float, Field(ge=0, le=1)] = "auto"
    """Share of a GPU for each worker; `auto` is 1 where there are GPUs."""
    checkpoint_seconds: Literal["auto"] | NonNegativeFloat = "auto"
    """Time between checkpoints inside a task; `auto` is 30, or 300 in an object store, which may bill each one."""
    start_seconds: PositiveFloat = 600
    """How long to wait for the workers to start, or for a first replacement when all are lost."""
    silence_seconds: PositiveFloat = 60
    """How long a busy worker may leave a ping unanswered before it counts as lost."""

    @property
    def threads(self) -> int:
        """Of a worker, where no cores are left over for `auto`."""
        return 1 if self.cpus_per_worker == "auto" else self.cpus_per_worker

    def least_of(self, workers: float) -> float:
        """How many of these are enough to begin with."""
        return workers / 2 if self.min_workers == "auto" else min(workers, self.min_workers)

    def checkpoint_interval(self, remote: bool) -> float:
        if self.checkpoint_seconds == "auto":
            return 300 if remote else 30
        return self.checkpoint_seconds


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
    pretrained_lr: Literal["auto"] | PositiveFloat = "auto"
    """Factor on `lr` for a pretrained model; `auto` is 0.01 if all of it learns, 0.1 for its last blocks, else 1."""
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
    augment: list[Literal["crop", "resized_crop", "flip", "policy", "cutout"]] = []
    """Augmentations, in order; `resized_crop` is ImageNet's usual one, and `policy` is AutoAugment's for CIFAR-10."""
    mixed_precision: bool = True
    """Compute in bfloat16 on GPUs and CPUs that have it."""
    compile: bool = False
    """Use `torch.compile` on CUDA."""
