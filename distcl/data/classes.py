"""Classes' names: their order, and names that differ only by a slip."""

import re
import unicodedata
from collections.abc import Collection, Iterable

from distcl.common.randomness import numpy_rng
from distcl.errors import InputError, suggest
from distcl.settings import ScenarioConfig

# fmt: off
ICARL_ORDER = [
    68, 56, 78, 8, 23, 84, 90, 65, 74, 76, 40, 89, 3, 92, 55, 9, 26, 80, 43, 38, 58, 70, 77, 1, 85,
    19, 17, 50, 28, 53, 13, 81, 45, 82, 6, 59, 83, 16, 15, 44, 91, 41, 72, 60, 79, 52, 20, 10, 31, 54,
    37, 95, 14, 71, 96, 98, 97, 2, 64, 66, 42, 22, 35, 86, 24, 34, 87, 21, 99, 0, 88, 27, 18, 94, 11,
    12, 47, 25, 30, 46, 62, 69, 36, 61, 7, 63, 75, 5, 32, 4, 51, 48, 73, 93, 39, 67, 29, 49, 57, 33,
]
# fmt: on


def listed_classes(config: ScenarioConfig) -> list[str]:
    """Those that `scenario.class_order` names, and so vouches for."""
    order = config.class_order
    return [unicodedata.normalize("NFC", name) for name in order] if isinstance(order, list) else []


def order_classes(classes: list[str], config: ScenarioConfig, seed: int) -> list[str]:
    if config.class_order == "natural":
        return classes
    if config.class_order == "shuffled":
        return [classes[i] for i in numpy_rng(seed, "class order").permutation(len(classes))]
    if config.class_order == "icarl":
        if len(classes) != len(ICARL_ORDER):
            raise InputError(f"scenario.class_order: 'icarl' orders 100 classes, but there are {len(classes)}")
        return [classes[i] for i in ICARL_ORDER]
    order, present, seen = listed_classes(config), set(classes), set()
    for name in order:
        if name not in present:
            raise InputError(f"scenario.class_order: no class is named '{name}'; {suggest(name, classes)}")
        if name in seen:
            raise InputError(f"scenario.class_order: '{name}' is listed twice")
        seen.add(name)
    if not order:
        raise InputError("scenario.class_order: the list is empty")
    return order


def near_names(known: Iterable[str], new: Iterable[str], listed: Collection[str]) -> list[str]:
    """A new class that differs from another only in case, spacing, accents or leading zeros is most likely that one."""
    owners, slips = {_skeleton(name): name for name in known}, []
    for name in new:
        other = owners.setdefault(_skeleton(name), name)
        if other != name and name not in listed:
            slips.append(f"'{name}' and '{other}'")
    return slips


def refuse_near_names(known: Iterable[str], new: Iterable[str], listed: Collection[str]) -> None:
    if slips := near_names(known, new, listed):
        raise InputError(
            f"some classes have nearly the same name: {'; '.join(slips[:10])}. Give one class one name or, if they "
            "do differ, list this data's classes in scenario.class_order"
        )


def _skeleton(name: str) -> str:
    name = name.strip().rstrip(".\0") or name
    if len(name) == 1:  # the letters of an alphabet differ in just these ways
        return name
    bare = re.sub("[\u0300-\u036f\u200b-\u200f\ufeff]", "", unicodedata.normalize("NFKD", name.casefold()))
    bare = re.sub(r"(?<=\D)[\s_-]+(?=\w)|(?<=\w)[\s_-]+(?=\D)", "", bare)
    return re.sub(r"(?<![\d.])0+(?=\d)", "", bare).removesuffix(".0")
