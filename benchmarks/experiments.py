"""Every accuracy experiment, by the name of its file in `results/`."""

import os
from pathlib import Path
from typing import NamedTuple

import torch

from distcl.settings.config import presets

SEEDS = (0, 1, 2)
DATA = {"mnist": "mnist", "fashion": "fashion-mnist"}
ADAM = {
    "mnist": {"batch_size": 256, "step": 0.008},
    "fashion": {"batch_size": 256, "step": 0.004},
    "cifar100": {"batch_size": 768, "step": 0.0015},
}
"""EvoCL's rival: as many images a step as λ 1,024 sees, and the best rate on validation data."""


class Experiment(NamedTuple):
    preset: str
    changes: tuple = ()
    seeds: tuple = SEEDS
    lender: str = ""
    """The experiment whose generators it uses."""


def method(**keys):
    return tuple(f"method.{key.replace('__', '.')}={value}" for key, value in keys.items())


def evocl():
    for data, tasks in [("mnist", 5), ("mnist", 3), ("fashion", 5), ("fashion", 3), ("cifar100", 5)]:
        name, preset, split = f"evocl/{data}-t{tasks}", f"evocl-{data}", (f"scenario.tasks={tasks}",)
        yield f"{name}-default", Experiment(preset, split)
        if tasks == 5:
            for offspring in (16, 1024):
                yield f"{name}-{offspring}", Experiment(preset, split + method(offspring=offspring))
            yield f"{name}-adam", Experiment(preset, split + method(optimizer="adam", **ADAM[data]))
        yield f"{name}-frozen", Experiment(preset, split + method(freeze_extractor=True))
        if data != "cifar100":
            yield f"{name}-truncation", Experiment(preset, split + method(selection="truncation"))
    for tasks in (5, 10):
        split = (f"scenario.tasks={tasks}",)
        yield f"evocl/cifar100-t{tasks}-truncation", Experiment("evocl-cifar100-truncation", split)
    yield "evocl/mnist-t5-large", Experiment("evocl-mnist-large")
    yield "evocl/poster-mnist", Experiment("paper/evocl-mnist", method(mutation__rank=1, weight_penalty=0), (0,))
    yield "evocl/poster-mnist-frozen", Experiment("paper/evocl-mnist", method(freeze_extractor=True), (0,))


def for_a_gpu():
    yield "evocl/dense-poster-mnist", Experiment("paper/evocl-mnist", (), (0,))
    yield "evocl/mnist-8192", Experiment("evocl-mnist", method(offspring=8192), (0,))


def grocery():
    """All on the features of one ViT, each with its best settings on validation data."""
    data = (f"data.source={Path(os.environ.get('DISTCL_DATA', ''), 'grocery')}",)
    yield "grocery/evocl", Experiment("evocl-grocery", data)
    yield "grocery/frozen", Experiment("evocl-grocery", data + method(freeze_extractor=True))
    rivals = {
        "fecam": method(covariance="common", power=1, shrink_diagonal=0.2, shrink_rest=0, correlate_common=True),
        "dsal": method(expansion=4096, ridge=30, unit_length=True),
        "fetril": method(penalty=0.1),
    }
    for name, changes in rivals.items():
        trunk = method(name=name, pretrained="vit_small_patch16_224.dino")
        yield f"grocery/{name}", Experiment("evocl-grocery", data + trunk + changes)


def ranpac():
    """RanPAC's published setting, and the head of `photos` on the same features."""
    yield "ranpac/cifar100", Experiment("paper/ranpac-cifar100", (), (0,))
    trunk = method(name="lda", pretrained="vit_base_patch16_224.augreg_in21k")
    yield "ranpac/cifar100-lda", Experiment("paper/ranpac-cifar100", trunk, (0,))


def trainable():
    """All of grocery's classes in one task, so that only the trunk's learning differs."""
    data = (
        f"data.source={Path(os.environ.get('DISTCL_DATA', ''), 'grocery')}",
        "data.image_size=96",
        "scenario.tasks=1",
    )
    common = method(pretrained="resnet18.a1_in1k", train__epochs=3, train__batch_size=32, train__augment="[flip]")
    for part in ("none", "last", "lora", "all"):
        yield f"trainable/{part}", Experiment("compare/finetune", data + common + method(trainable=part), (0,))
    for part, factor in (("last", 0.03), ("last", 0.3), ("all", 0.1)):
        changes = method(trainable=part, train__pretrained_lr=factor)
        yield f"trainable/{part}-{factor}", Experiment("compare/finetune", data + common + changes, (0,))


def seed():
    yield "seed/default", Experiment("seed-cifar20")
    yield "seed/one-expert", Experiment("seed-cifar20", method(experts=1), (0,))
    yield "seed/means-only", Experiment("seed-cifar20", method(covariance="none"), (0,))


def esgr():
    variants = {
        "mix-2000": method(),
        "mix-2000-v2": method(balance="v2"),
        "mix-2000-unbalanced": method(balance="none"),
        "mix-100": method(exemplars=100),
        "mix-100-v2": method(exemplars=100, balance="v2"),
        "mix-100-unbalanced": method(exemplars=100, balance="none"),
        "mix-100-random": method(exemplars=100, selection="random"),
        "mix-100-confident": method(exemplars=100, selection="confident"),
        "gens-unbalanced": method(variant="gens", balance="none"),
    }
    for data in DATA:
        preset, lender = f"esgr-{data}", f"esgr/{data}-gens"
        yield lender, Experiment(preset, method(variant="gens"))
        for name, changes in variants.items():
            yield f"esgr/{data}-{name}", Experiment(preset, changes, (0,), lender)
        yield f"esgr/{data}-reals-2000", Experiment(preset, method(variant="reals"), (0,))
        for rule in ("herding", "random", "confident"):
            changes = method(variant="reals", exemplars=100, selection=rule)
            yield f"esgr/{data}-reals-100-{rule}", Experiment(preset, changes, (0,))


def replay():
    """With the network of ESGR's laptop presets, to stand beside its `reals`."""
    lenet = method(backbone="lenet", widths="[16,32]", latent=128)
    for name in ("replay", "derpp"):
        for data, source in DATA.items():
            yield f"replay/{data}-{name}", Experiment(f"compare/{name}", (f"data.source={source}", *lenet), (0,))


def cleas():
    for kind in ("permuted", "rotated"):
        for controller in ("cleas", "nas", "random"):
            yield (
                f"cleas/{kind}-{controller}",
                Experiment(f"cleas-{kind}-mnist", method(controller__kind=controller), (0,)),
            )


def kcema():
    yield "kcema/default", Experiment("kcema-fashion")
    yield "kcema/finetune", Experiment("kcema-fashion", method(fused_labels=False, dust=0, average="none"))
    yield "kcema/plain-average", Experiment("kcema-fashion", method(average="plain"))


def comparison():
    """`compare/evocl` is EvoCL's default, which `evocl()` already runs."""
    for preset in presets():
        group, _, name = preset.partition("/")
        if group == "compare" and name != "evocl":
            for data, source in DATA.items():
                yield f"compare/{data}-{name}", Experiment(preset, (f"data.source={source}",))


GROUPS = [evocl, grocery, ranpac, trainable, seed, esgr, replay, cleas, kcema, comparison]
if torch.cuda.is_available():
    GROUPS.append(for_a_gpu)
EXPERIMENTS = {name: each for group in GROUPS for name, each in group()}
