"""The memory that rehearsal takes: the classifier and its training set, and the generators."""

import math
from collections.abc import Iterator

from distcl.data.inputs import Shape
from distcl.methods.rehearsal.config import GeneratorConfig, RehearsalConfig
from distcl.methods.rehearsal.gan import NETWORKS
from distcl.methods.shared.footprint import FLOAT, Footprint, Need, Scale, training_needs
from distcl.models.backbones import Architecture


def classifier_needs(
    config: RehearsalConfig, architecture: Architecture, scale: Scale, replays: bool
) -> Iterator[Need]:
    """A method that `replays` gives each old class as many images as a new one."""
    images = min(scale.images, scale.new_classes * config.per_class or scale.images)
    yield from training_needs(config, architecture, scale.classes, images)
    if replays:
        per_class = min(scale.class_images, config.per_class or scale.class_images)
        pixels = scale.classes * per_class * math.prod(architecture.inputs.shape)
        yield Need("the replayed images", "method.per_class or data.image_size", pixels, 2 * pixels)


def generator_needs(config: GeneratorConfig, shape: Shape, classes: int, kept: int) -> Iterator[Need]:
    """For training one model of so many `classes`, and for keeping `kept` such models."""
    build_generator, build_critic = NETWORKS[config.kind]
    groups = 1 if config.kind == "conditional" else classes
    batch_shape = (groups * shape[0], shape[1], shape[2])
    generator = Footprint(lambda: build_generator(shape, config.width, classes), batch_shape)
    critic = Footprint(lambda: build_critic(shape, config.width, classes), batch_shape)
    trained, average = FLOAT * (generator.weights + critic.weights), FLOAT * generator.weights
    keys = "method.generator.width, method.generator.group or data.image_size"
    yield Need("training a generator", keys, 3 * trained + average, 4 * trained + average)  # with Adam's moments
    yield Need("the generators", keys, kept * average // 2)  # each is written on its own, so none is held twice

    images = 3 * (config.batch_size // 2 if config.kind == "conditional" else config.batch_size)  # real, fake, between
    values = images * (2 * math.prod(batch_shape) + 2 * sum(critic.activations))
    yield Need("a step of a generator", f"method.generator.batch_size, {keys}", working=FLOAT * values)
