"""Which classes, and which domains, go to which task."""

from itertools import accumulate, cycle, pairwise
from typing import NamedTuple

import numpy as np

from distcl.data.classes import near_names
from distcl.data.formats import Source
from distcl.data.formats.readings import natural_order
from distcl.data.formats.spreadsheets import MISSING
from distcl.errors import InputError, suggest
from distcl.settings import DataConfig, ScenarioConfig


class Portion(NamedTuple):
    """The images of one class, from one domain or from all."""

    label: int
    domain: str | None = None


Group = list[Portion]
"""What one task brings."""


def domains_of(source: Source, data: DataConfig, config: ScenarioConfig) -> list[str]:
    """In the order in which they arrive."""
    train = source.splits["train"]
    if not all(each.domains for each in source.splits.values()):
        lacking = f"has no column '{data.domain_column}'" if data.domain_column else "shows no domains"
        raise InputError(
            f"{data.source} {lacking}: put each domain's class folders into a folder of its own, as in "
            "sketch/cat/ and photo/cat/, or set data.domain_column to the column that gives them"
        )
    present = sorted(set(train.domains), key=natural_order)
    for name in config.domains:
        if name not in present:
            raise InputError(f"scenario.domains: no domain is named '{name}'; {suggest(name, present)}")
        if config.kind == "domain" and config.domains.count(name) > 1:
            raise InputError(f"scenario.domains: '{name}' is listed twice")
    _refuse_slips(present, listed=config.domains)
    return config.domains or present


def _refuse_slips(domains: list[str], listed: list[str]) -> None:
    """Each would become a task of its own."""
    slips = [f"{pair} have nearly the same name" for pair in near_names(listed, domains, listed)]
    slips += [f"'{name}' may stand for a missing one" for name in domains if name in MISSING and not listed]
    if slips:
        raise InputError(
            f"among the domains, {'; '.join(slips[:10])}. Correct that or, if it is meant, list the domains in "
            "scenario.domains"
        )


def by_first_domain(classes: list[str], domains: list[str], source: Source) -> list[str]:
    """A class that the first domain lacks comes later, as a new one, since a model knows only what it has learned."""
    train = source.splits["train"]
    return list(dict.fromkeys(name for domain in domains for name in classes if train.rows_of(name, domain)))


def by_domain(classes: list[str], domains: list[str], source: Source) -> list[Group]:
    def has_images(name: str, domain: str) -> bool:
        return any(pictures.rows_of(name, domain) for pictures in source.splits.values())

    for domain in domains:
        if not any(source.splits["train"].rows_of(name, domain) for name in classes):
            raise InputError(f"the domain '{domain}' has none of the classes: leave it out of scenario.domains")
    return [
        [Portion(label, domain) for label, name in enumerate(classes) if has_images(name, domain)] for domain in domains
    ]


def by_class(classes: list[str], tasks: int | list[int], domains: list[str], source: Source) -> list[Group]:
    """With `domains`, each task takes its images from the next of them."""
    if isinstance(tasks, list) and sum(tasks) != len(classes):
        remedy = f"; scenario.classes={sum(tasks)} takes only so many" if sum(tasks) < len(classes) else ""
        raise InputError(
            f"scenario.tasks: these sizes add up to {sum(tasks)}, but there are {len(classes)} classes{remedy}"
        )
    sizes = tasks if isinstance(tasks, list) else map(len, np.array_split(range(len(classes)), tasks))
    bounds = pairwise(accumulate(sizes, initial=0))
    turns: list[str | None] = [*domains] or [None]
    groups = [[Portion(label, domain) for label in range(*each)] for each, domain in zip(bounds, cycle(turns))]
    for label, domain in (portion for group in groups for portion in group):
        if not source.splits["train"].rows_of(classes[label], domain):
            raise InputError(
                f"class '{classes[label]}' has no training images in the domain '{domain}', which its task takes: "
                "change the seed or scenario.class_order"
            )
    return groups
