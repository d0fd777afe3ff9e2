"""One folder of images for each class, perhaps inside other folders, or below folders for the splits."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise

from distcl.data.formats.naming import is_plain, names_no_class, plain_split_of, split_of
from distcl.data.formats.readings import UNLABELLED, Content, Part, Reading
from distcl.data.images import Pictures
from distcl.data.listing import File, Listing, Parts
from distcl.errors import InputError

UNLABELLED_FOLDER = re.compile(r"(.*[\W_])?(unknown|unlabell?ed|pred|predict|predictions?|inference)", re.IGNORECASE)
BATCH = re.compile(r"(19|20)\d\d(\D.*)?|(batch|part|session|day|run)\W?_?\d+", re.IGNORECASE)
"""Folders that more likely divide one class than name several."""
STRAYS = 2
"""So many images among a folder's folders are previews."""


@dataclass
class Folder:
    """A folder with images somewhere below it."""

    parts: Parts
    images: list[File] = field(default_factory=list)
    children: dict[str, "Folder"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return unicodedata.normalize("NFC", self.parts[-1])

    @property
    def folders(self) -> list["Folder"]:
        return list(self.children.values())

    def all_images(self) -> Iterator[File]:
        yield from self.images
        for child in self.folders:
            yield from child.all_images()


ClassLevel = tuple[str | None, Folder]
"""A split, and a folder of that split whose own folders are classes."""


def folder_readings(listing: Listing, images: list[File], expected: Collection[str]) -> list[Reading]:
    """One for each level at which the classes could be. Classes that are `expected` settle it."""
    root = _tree(images)
    if not root.children:
        return []
    chain = _wrappers(root)
    top = chain[-1]
    layouts = _layouts(top, expected)
    batches = all(BATCH.fullmatch(each.name) for each in top.folders)
    for depth, (outer, inner) in enumerate(pairwise(chain), 1):
        could_be_a_class = (inner.images or (inner is top and batches)) and not plain_split_of(inner.name)
        if inner.name in expected or could_be_a_class:
            layouts[f"level-{depth}"] = [(None, outer)]

    classes = {name: _classes(levels) for name, levels in layouts.items()}
    matches = {name: sum(each in expected for each in found) for name, found in classes.items()}
    readings = []
    for name, levels in layouts.items():
        if matches[name] == max(matches.values()):
            one_class_in_all = len(classes[name]) == 1 and not expected
            doubtful = not matches[name] and (one_class_in_all or all(map(names_no_class, classes[name])))
            about = f"class folders such as {'/'.join(levels[0][1].folders[0].parts)}/"
            readings.append(Reading(name, about, cache(partial(_read, listing, levels, expected)), doubtful))
    return readings


def _tree(images: list[File]) -> Folder:
    root = Folder(())
    for image in images:
        folder = root
        for name in image.parts[:-1]:
            if name not in folder.children:
                folder.children[name] = Folder((*folder.parts, name))
            folder = folder.children[name]
        folder.images.append(image)
    return root


def _wrappers(folder: Folder) -> list[Folder]:
    """The folder and, for as long as one holds just one folder of folders, that one."""
    chain = [folder]
    while len(chain[-1].folders) == 1 and chain[-1].folders[0].children:
        chain.append(chain[-1].folders[0])
    return chain


def _layouts(top: Folder, expected: Collection[str]) -> dict[str, list[ClassLevel]]:
    depth = len(top.parts) + 1
    as_classes: dict[str, list[ClassLevel]] = {f"level-{depth}": [(None, top)]}
    splits = [each for each in top.folders if split_of(each.name) and each.children]
    if splits:
        classes = {*expected, *(child.name for each in splits for child in each.folders)}
        levels = [(split_of(each.name), _class_level(each, classes)) for each in splits]
        levels.sort(key=lambda level: level[0] != "train")
        placed = (split_of(each.name) or UNLABELLED_FOLDER.fullmatch(each.name) for each in top.folders)
        if all(placed) and not any(each.name in expected for each in top.folders):
            return {"splits": levels}
        return {"splits": levels} | as_classes
    nests = [each for each in top.folders if each.children and len(each.images) <= STRAYS]
    branching = any(sum(not plain_split_of(name) for name in each.children) > 1 for each in nests)
    if branching and 2 * len(nests) > len(top.folders):
        return as_classes | {f"level-{depth + 1}": [(None, each) for each in nests]}
    return as_classes


def _class_level(split: Folder, classes: Collection[str]) -> Folder:
    """Archives often repeat a split's folder inside itself."""
    chain = _wrappers(split)
    for outer, inner in pairwise(chain):
        if inner.name in classes and not (split_of(inner.name) or is_plain(inner.name)):
            return outer
    return chain[-1]


def _classes(levels: list[ClassLevel]) -> set[str]:
    return {each.name for _, level in levels for each in level.folders}


def _read(listing: Listing, levels: list[ClassLevel], expected: Collection[str]) -> Content:
    _refuse_empty_classes(listing, levels)
    names = _classes(levels)
    if all(names_no_class(name) and name not in expected for name in names):
        raise InputError(
            f"{listing.path} has images in {' and '.join(sorted(names))}, but nothing gives their classes: sort them "
            "into a folder for each class, or add a table of file names and labels (CSV, TSV or JSON Lines)"
        )
    trained = _classes([level for level in levels if level[0] in ("train", None)])
    found: dict[tuple[str, str | None], list[tuple[File, str]]] = defaultdict(list)
    for split, level in levels:
        for folder in level.folders:
            nameless = UNLABELLED_FOLDER.fullmatch(folder.name) or split_of(folder.name) or is_plain(folder.name)
            label = UNLABELLED if nameless and len(level.folders) == 1 and folder.name not in trained else folder.name
            for image in folder.all_images():
                below = image.parts[len(folder.parts) : -1]  # a class may hold its own splits
                own = plain_split_of(below[0]) if below and not split else None
                found["/".join(level.parts), split or own or "train"].append((image, label))
    if any(split is None for split, _ in levels):
        _refuse_a_lone_split(found, len(names))
    parts = []
    for (name, split), rows in found.items():
        files = [file for file, _ in rows]
        pictures = Pictures(files, [label for _, label in rows], [file.path for file in files])
        parts.append(Part(f"{listing.path}/{name}", split, pictures))
    return Content(parts, {file for rows in found.values() for file, _ in rows})


def _refuse_a_lone_split(found: dict[tuple[str, str | None], list[tuple[File, str]]], classes: int) -> None:
    """Splits below the classes are meant as such only if most classes have them."""
    for (_, split), rows in found.items():
        if split != "train" and 2 * len({label for _, label in rows}) <= classes:
            raise InputError(f"{rows[0][0].path} is in a {split} folder, which most classes lack: rename that folder")


def _refuse_empty_classes(listing: Listing, levels: list[ClassLevel]) -> None:
    trained = {level.parts: level for split, level in levels if split in ("train", None)}
    for parts in sorted({*listing.empty, *(file.parts[:-1] for file in listing.files)}):
        for depth, name in enumerate(parts):
            if parts[:depth] in trained and name not in trained[parts[:depth]].children:
                raise InputError(f"class folder {'/'.join([listing.path, *parts[: depth + 1]])} has no images")
