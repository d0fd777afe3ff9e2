"""The memory that EvoCL takes: the first task, the probes, and the population."""

import math
from collections.abc import Iterator

from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.truncation import STEERING_PROBES
from distcl.methods.shared.footprint import FLOAT, Footprint, Need, Scale, head_fit_bytes, training_needs
from distcl.models.backbones import Architecture


def evocl_needs(config: EvoCLConfig, architecture: Architecture, scale: Scale) -> Iterator[Need]:
    yield from training_needs(config, architecture, scale.new_classes, scale.images)
    draws = config.probes.draws if config.probes.clusters else 0
    probes = draws * math.prod(architecture.inputs.shape) * (FLOAT if config.learns_from_features else 1)
    yield Need("the probes", "method.probes.draws or data.image_size", probes, 2 * probes)
    if config.refit:
        fit = head_fit_bytes(draws + scale.classes * min(config.buffer, scale.class_images), config.latent)
        yield Need("fitting the head", "method.latent, method.probes.draws or method.buffer", probes, fit)
    if scale.old_classes:
        adapter = FLOAT * 2 * config.latent * config.adapter_width
        yield Need("the adapter", "method.adapter_width or method.latent", adapter, 2 * adapter)
        if config.searches:
            needs = _truncation_needs if config.selection == "truncation" else _weighted_needs
            yield from needs(config, architecture, scale.classes)


def _weighted_needs(config: EvoCLConfig, architecture: Architecture, classes: int) -> Iterator[Need]:
    evolving = [] if config.freeze_extractor else Footprint.of(architecture).activations[config.frozen_stages :]
    layers = [classes, *evolving]
    outputs = max([config.latent, config.adapter_width, *layers])
    children = min(config.chunk_size, config.offspring) if config.optimizer == "evolution" else 1
    keys = "method.chunk, method.batch_size, method.widths or method.adapter_width"
    scoring = FLOAT * config.batch_size * (children * outputs + math.prod(architecture.inputs.shape))
    yield Need("scoring a chunk of children", keys, working=scoring)
    if config.optimizer == "evolution":
        scores = FLOAT * config.offspring * config.batch_size * min(config.round, config.generations)
        yield Need("a round's scores", "method.offspring, method.batch_size or method.round", scores, scores)
        noise = FLOAT * config.offspring * sum(layers) // len(layers)  # at least: wider layers get more children
        yield Need("the children's noise", "method.offspring, method.widths or data.image_size", working=noise)


def _truncation_needs(config: EvoCLConfig, architecture: Architecture, classes: int) -> Iterator[Need]:
    """`genes`, `matrices` and `outputs` count one individual's values; `outputs` are for one input."""
    evolves, latent = config.optimizer == "evolution", config.latent
    adapter_width = config.adapter_width if config.adapts else 0
    genes = matrices = latent * (classes + 2 * adapter_width)
    widest, rows = latent, classes
    if not config.freeze_extractor:
        extractor, widths = Footprint.of(architecture), architecture.widths
        widest, rows = max([latent, *extractor.activations]), classes + latent + sum(widths)
        matrices += latent * widths[-1]  # the first layer's is never built
        if evolves and config.mutation.steer:  # a gene for each class in place of one for each input
            genes = classes * (rows if config.backbone != "convnet" else classes + latent) + 2 * latent * adapter_width
            steering = 2 * FLOAT * min(config.probes.draws, STEERING_PROBES) * widest
            yield Need("steering", "method.widths or method.probes.draws", working=steering)
        else:
            genes += extractor.weights
    elif config.mutation.steer:
        genes = 2 * latent * adapter_width

    everyone, noise = (config.parents + config.offspring, config.mutation.rank * rows) if evolves else (1, 0)
    outputs = widest + 2 * max(classes, adapter_width)
    individual = genes + matrices + noise + config.batch_size * outputs
    scoring = FLOAT * (
        min(config.chunk_size, everyone) * individual + config.batch_size * math.prod(architecture.inputs.shape)
    )
    keys = "method.chunk, method.batch_size, method.widths, method.adapter_width or method.mutation.rank"
    yield Need("scoring a chunk of individuals", keys, working=scoring)
    if evolves:
        population = FLOAT * config.parents * (2 * genes + everyone)  # two generations, and each child's shares
        yield Need("the population", "method.parents, method.offspring or method.widths", working=population)
