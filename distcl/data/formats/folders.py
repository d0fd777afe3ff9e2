"""One folder of images for each class, perhaps inside other folders, or below folders for the splits."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from distcl.data.formats.naming import is_plain, plain_split_of, split_of
from distcl.data.formats.readings import UNLABELLED, Content, Part, Reading
from distcl.data.images import Pictures
from distcl.data.listing import File, Listing, Parts
from distcl.errors import InputError

NO_CLASS = {"unknown", "unlabeled", "unlabelled"}
"""What people call the one folder that they put unlabelled test images in, to please a loader."""
CONTAINERS = {"images", "image", "imgs", "img", "photos", "pictures", "data"}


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


Level = tuple[str | None, Folder]
"""A split, and a folder of that split whose own folders are classes."""


def folder_readings(listing: Listing, images: list[File], expected: Collection[str]) -> list[Reading]:
    """One for each level at which the classes could be. Classes that are `expected` settle it."""
    root = _tree(images)
    if not root.children:
        return []
    chain = _wrappers(root)
    top = chain[-1]
    layouts = _layouts(top, expected)
    for depth, (outer, inner) in enumerate(pairwise(chain), 1):
        if inner.name in expected or (inner.images and not plain_split_of(inner.name)):
            layouts[f"level-{depth}"] = [(None, outer)]

    classes = {name: _classes(levels) for name, levels in layouts.items()}
    matches = {name: sum(each in expected for each in found) for name, found in classes.items()}
    readings = []
    for name, levels in layouts.items():
        if matches[name] == max(matches.values()):
            found = classes[name]
            doubtful = not matches[name] and ((len(found) == 1 and not expected) or all(map(_names_no_class, found)))
            about = f"class folders such as {'/'.join(levels[0][1].folders[0].parts)}/"
            readings.append(Reading(name, about, partial(_read, listing, levels, expected), doubtful))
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


def _layouts(top: Folder, expected: Collection[str]) -> dict[str, list[Level]]:
    depth = len(top.parts) + 1
    as_classes: dict[str, list[Level]] = {f"level-{depth}": [(None, top)]}
    splits = [each for each in top.folders if split_of(each.name) and each.children]
    if splits:
        classes = {*expected, *(child.name for each in splits for child in each.folders)}
        levels = [(split_of(each.name), _class_level(each, classes)) for each in splits]
        levels.sort(key=lambda level: level[0] != "train")
        if all(split_of(each.name) and each.name not in expected for each in top.folders):
            return {"splits": levels}
        return as_classes | {"splits": levels}
    nests = [each for each in top.folders if not each.images]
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


def _classes(levels: list[Level]) -> set[str]:
    return {each.name for _, level in levels for each in level.folders}


def _names_no_class(name: str) -> bool:
    return bool(plain_split_of(name)) or name.lower() in CONTAINERS


def _read(listing: Listing, levels: list[Level], expected: Collection[str]) -> Content:
    _refuse_empty_classes(listing, levels)
    names = _classes(levels)
    if all(_names_no_class(name) and name not in expected for name in names):
        raise InputError(
            f"{listing.path} has images in {' and '.join(sorted(names))}, but nothing gives their classes: sort them "
            "into a folder for each class, or add a table of file names and labels (CSV, TSV or JSON Lines)"
        )
    trained = _classes([level for level in levels if level[0] in ("train", None)])
    found: dict[tuple[str, str | None], list[tuple[File, str]]] = defaultdict(list)
    for split, level in levels:
        for folder in level.folders:
            nameless = folder.name.lower() in NO_CLASS or split_of(folder.name) or is_plain(folder.name)
            label = UNLABELLED if nameless and len(level.folders) == 1 and folder.name not in trained else folder.name
            for image in folder.all_images():
                below = image.parts[len(folder.parts) : -1]  # a class may hold its own splits
                own = plain_split_of(below[0]) if below and not split else None
                found["/".join(level.parts), split or own or "train"].append((image, label))
    parts = []
    for (name, split), rows in found.items():
        files = [file for file, _ in rows]
        pictures = Pictures(files, [label for _, label in rows], [file.path for file in files])
        parts.append(Part(f"{listing.path}/{name}", split, pictures))
    return Content(parts, {file for rows in found.values() for file, _ in rows})


def _refuse_empty_classes(listing: Listing, levels: list[Level]) -> None:
    folders = {*listing.empty, *(file.parts[:-1] for file in listing.files)}
    for split, level in levels:
        depth = len(level.parts)
        for parts in sorted(folders) if split in ("train", None) else ():
            if len(parts) > depth and parts[:depth] == level.parts and parts[depth] not in level.children:
                raise InputError(f"class folder {listing.path.joinpath(*parts[: depth + 1])} has no images")
