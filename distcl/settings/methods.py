"""What the methods' configs are built from, and their registry."""

import importlib
from collections.abc import Callable
from typing import Annotated, ClassVar, Literal, NamedTuple, Self, TypeVar, get_args

from pydantic import Field, PositiveInt, model_validator

from distcl.settings.sections import ScenarioKind, Section, TrainConfig

BuiltInBackbone = Literal["mlp", "convnet", "lenet", "resnet10", "resnet18", "resnet20", "resnet32"]
Backbone = BuiltInBackbone | Annotated[str, Field(pattern=r"^[\w.]+:\w+(#\d+)?$")]


class Chart(NamedTuple):
    """A picture for the report, of the metrics with these `names` from the units that match `unit`."""

    title: str
    unit: str
    names: tuple[str, ...]
    step: str = ""
    """What a step is; empty for metrics that have one value a task."""
    dots: bool = False
    log: bool = False


class MethodConfig(Section):
    """What every method's config says about its method."""

    implementation: ClassVar[str]
    """`module:Class`, imported only when a run needs it."""
    scenarios: ClassVar[tuple[ScenarioKind, ...]] = ("class", "task")
    """The kinds that the method can learn; the first is its default."""
    revisits: ClassVar[bool] = False
    """Whether a task may bring new classes and more images of known ones together."""
    distributed: ClassVar[bool] = False
    """Whether it runs on Ray actors even where one worker is all that it can use."""
    sees_old_data: ClassVar[bool] = False
    adds_up: ClassVar[bool] = False
    """Whether it learns by adding to statistics, so that more images of a class never cost it another."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """Keys that shape what is stored, and so cannot change in an update."""
    shortcuts: ClassVar[tuple[str, ...]] = ()
    """Keys that only save one run some time. They change no result, and an update drops them."""
    charts: ClassVar[tuple[Chart, ...]] = ()

    name: str
    """The method; every other key of this section is that method's own."""

    def units(self, classes: int) -> int:
        """How many workers the method can keep busy."""
        return 1

    def steady_units(self, classes: int) -> int:
        """How many of them are busy for most of a run. Further cores become the workers' threads."""
        return self.units(classes)

    def for_device(self, gpu: bool) -> Self:
        """With the sizes that are `auto` chosen for the workers' kind of device."""
        return self

    def check(self, classes: int) -> None:
        """Raises `InputError`, before any training, if the method cannot learn so many."""

    @property
    def learns_from_features(self) -> bool:
        """Whether a frozen pretrained trunk's features stand for the images, so that each image passes it once."""
        return False

    @property
    def is_own(self) -> bool:
        """Whether the method is the user's."""
        return ":" in self.name

    def own_code(self) -> list[str]:
        """The user's own classes and functions that the config names, as `module:name`."""
        return [name for name in (self.name, getattr(self, "backbone", "")) if ":" in name]


class UnreadConfig(MethodConfig, extra="allow"):
    """The keys of a user's method whose module has not been imported."""

    scenarios = get_args(ScenarioKind)


class TrunkConfig(MethodConfig):
    """A method that can start from a pretrained network, its trunk."""

    fixed: ClassVar[tuple[str, ...]] = ("pretrained", "pretrained_file", "features", "bfloat16")

    pretrained: str = ""
    """A timm model to start from, at `data.image_size` or its own size."""
    pretrained_file: str = ""
    """Its weights, from a local file in place of a download."""
    features: Literal["pooled", "tokens"] = "pooled"
    """[What the model gives](pretrained.md#features): its usual output or, of a ViT, tokens from several blocks."""
    bfloat16: bool = True
    """Where its features are computed once, do that in bfloat16 on GPUs and CPUs that have it."""

    @property
    def learns_from_features(self) -> bool:
        return bool(self.pretrained)

    @property
    def inserts(self) -> bool:
        """Whether the backbone lies inside the trunk, and not on top of it."""
        return False

    @model_validator(mode="after")
    def _file_has_a_name(self) -> Self:
        if self.pretrained_file and not self.pretrained:
            raise ValueError("pretrained_file needs pretrained, the name of its timm architecture")
        return self


class NetworkConfig(TrunkConfig):
    """A method built on one of the backbones."""

    fixed: ClassVar[tuple[str, ...]] = (
        *TrunkConfig.fixed,
        *("backbone", "widths", "latent", "trainable", "last_blocks", "lora_rank"),
    )
    bottleneck: ClassVar[bool] = False
    """Whether a trunk that learns is followed by a layer of `latent` outputs, or gives the features itself."""
    alters_images: ClassVar[bool] = False
    """Whether the method itself makes or alters images."""

    backbone: Backbone = "mlp"
    """The feature extractor, or your own as `module:function`."""
    widths: list[PositiveInt] = []
    """Hidden sizes (`mlp`) or channels of each stage; empty takes the backbone's usual ones."""
    latent: PositiveInt = 64
    """Size of a feature vector."""
    trainable: Literal["none", "all", "last", "lora", "adaptformer"] = "none"
    """[What learns](pretrained.md) of a `pretrained` model. Unless that is `none`, it takes the backbone's place."""
    last_blocks: PositiveInt = 2
    """How many blocks learn with `trainable: last`."""
    lora_rank: PositiveInt = 8
    """Rank of the adapters of `trainable: lora`."""

    @property
    def needs_pixels(self) -> bool:
        """Whether features cannot stand for the images."""
        return self.alters_images or any(isinstance(section, TrainConfig) and section.augment for _, section in self)

    @property
    def learns_from_features(self) -> bool:
        return bool(self.pretrained) and self.trainable == "none" and not self.needs_pixels

    @model_validator(mode="after")
    def _backbone_suits_the_trunk(self) -> Self:
        if self.trainable != "none" and not self.pretrained:
            raise ValueError("trainable needs pretrained, the name of a timm model")
        if self.trainable != "none" and ":" in self.backbone:
            raise ValueError("a pretrained model that learns takes the backbone's place, so it cannot be your own")
        if self.pretrained and self.trainable == "none" and self.backbone != "mlp" and not self.inserts:
            raise ValueError("on top of a frozen pretrained model, backbone must be mlp; or set trainable")
        return self


_REGISTRY: dict[str, type[MethodConfig]] = {}

ConfigClass = TypeVar("ConfigClass", bound=type[MethodConfig])


def method(name: str, implementation: str) -> Callable[[ConfigClass], ConfigClass]:
    """Registers a config, and the class under `distcl.methods` that does its work."""

    def register(config: ConfigClass) -> ConfigClass:
        config.implementation, _REGISTRY[name] = f"distcl.methods.{implementation}", config
        return config

    return register


def registered_methods() -> dict[str, type[MethodConfig]]:
    """By name. They are plug-ins to this package: each registers itself as it is imported."""
    importlib.import_module("distcl.methods")
    return _REGISTRY
