"""What every format offers: readings of a listing, which give parts, which make a source."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distcl.data.images import Pictures
from distcl.data.listing import File
from distcl.errors import InputError
from distcl.settings import DataConfig

UNLABELLED = "-1"


@dataclass(frozen=True)
class Request:
    config: DataConfig
    expected: Collection[str] = ()
    """Names that are known to be classes, from the model or from `scenario.class_order`."""
    numbered: Sequence[str] = ()
    """The classes that integer labels stand for, in files that name none."""
    for_training: bool = True
    """If not, the held-out splits need no training split beside them."""
    by_domain: bool = False
    """Whether to look for the images' domains."""


class Part(NamedTuple):
    """The images of one file or folder."""

    name: str
    split: str | None
    pictures: Pictures


@dataclass
class Content:
    parts: list[Part]
    files: Collection[File]
    """Those that the parts account for."""
    order: Sequence[str] = ()
    """The classes' own order, if the files give one."""
    left_out: Counter[str] = field(default_factory=Counter)
    columns: str = ""
    """Which columns were read, for the log."""


@dataclass(frozen=True)
class Reading:
    """One way to understand what is under a path."""

    name: str
    """Its value for `data.layout`."""
    about: str
    read: Callable[[], Content]
    last_resort: bool = False
    """It could hardly be what the user means, so it yields to any other reading."""


@dataclass(frozen=True)
class Source:
    classes: list[str]
    """Names in their natural order."""
    splits: dict[str, Pictures]
    """`train` and, if the data has them, `validation` and `test`."""
    layout: str
    left_out: Counter[str] = field(default_factory=Counter)


def source_of(content: Content, layout: str, for_training: bool) -> Source:
    """Sets unlabelled images aside and joins each split's parts. Validation stands in for an absent test."""
    parts, left_out = [], content.left_out
    for part in content.parts:
        labelled = part.pictures.select([row for row, name in enumerate(part.pictures.names) if name != UNLABELLED])
        left_out["unlabelled images"] += len(part.pictures) - len(labelled)
        if len(labelled):
            parts.append(part._replace(pictures=labelled))
    if not parts:
        raise InputError(f"there is no labelled image in {layout}")

    splits = {split: Pictures.join([part.pictures for part in alike]) for split, alike in _by_split(parts).items()}
    if for_training and "train" not in splits:
        raise InputError(f"{parts[0].name} is a {parts[0].split} split, but there is no training split beside it")
    present = {name for split, each in splits.items() if split == "train" or not for_training for name in each.names}
    for split, pictures in splits.items():
        if unseen := set(pictures.names) - present:
            raise InputError(f"class {min(unseen)!r} has {split} images but no training images")
    for name in present:
        if re.search("[\ud800-\udfff]", name):
            raise InputError(f"the name of class {name!a} is not in UTF-8: rename its folder")
    if "validation" in splits and "test" not in splits:
        splits["test"] = splits.pop("validation")
    listed = [name for name in dict.fromkeys(content.order) if name in present]
    classes = listed + sorted(present.difference(listed), key=natural_order)
    return Source(classes, splits, f"{layout} ({content.columns})" if content.columns else layout, left_out)


def _by_split(parts: list[Part]) -> dict[str, list[Part]]:
    """If they are all of one split, that is all the data there is."""
    splits = defaultdict(list)
    for part in parts:
        splits[part.split].append(part)
    if len(splits) == 1:
        return {"train": parts}
    placed = {split: alike for split, alike in splits.items() if split}
    split, (example, *_) = next(iter(placed.items()))
    if None in splits:
        raise InputError(
            f"{example.name} is a {split} split, but which is {splits[None][0].name}? "
            "Put train, validation or test in its name, or move it away"
        )
    return placed


def natural_order(name: str) -> tuple[list[int | str], str]:
    """Numbers sort by their value."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,100})", name))], name
