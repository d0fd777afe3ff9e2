"""The field's data sets whose archives give their splits in text files of their own."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from distcl.data.formats.readings import Content, Part, Reading
from distcl.data.images import Pictures
from distcl.data.listing import File, Listing
from distcl.errors import InputError


class Row(NamedTuple):
    split: str
    image: File
    name: str
    domain: str | None = None


class Unpacked:
    """The files of a listing, by their paths from the folder that holds `marker`."""

    def __init__(self, listing: Listing, marker: File) -> None:
        top = marker.parts[:-1]
        self.path = "/".join([listing.path, *top])
        self.files = {"/".join(file.parts[len(top) :]): file for file in listing.files if file.parts[: len(top)] == top}
        self.used: set[File] = set()

    def take(self, name: str) -> File:
        if name not in self.files:
            raise InputError(f"{self.path} lacks {name}: unpack the whole archive there")
        self.used.add(self.files[name])
        return self.files[name]

    def pairs(self, name: str) -> Iterator[tuple[str, str]]:
        """Each line's first word, and the rest of it."""
        file = self.take(name)
        for number, line in enumerate(file.read().decode("utf-8-sig", "replace").splitlines(), 1):
            if len(words := line.split(maxsplit=1)) == 2:
                yield words[0], words[1].strip()
            elif words:
                raise InputError(f"{file.path}, line {number} is cut off: unpack the archive again")


def _cub(root: Unpacked) -> Iterator[Row]:
    paths = dict(root.pairs("images.txt"))
    for number, is_training in root.pairs("train_test_split.txt"):
        path = paths.get(number, number)
        yield Row("train" if is_training == "1" else "test", root.take(f"images/{path}"), path.partition("/")[0])


def _tiny_imagenet(root: Unpacked) -> Iterator[Row]:
    """Its test images have no labels, so the field tests on its validation images."""
    for path in root.files:
        if path.startswith("train/") and path.endswith(".JPEG"):
            yield Row("train", root.take(path), path.split("/")[1])
    for name, annotation in root.pairs("val/val_annotations.txt"):
        yield Row("test", root.take(f"val/images/{name}"), annotation.split()[0])


def _aircraft(root: Unpacked) -> Iterator[Row]:
    for split, listed in (("train", "trainval"), ("test", "test")):
        for number, variant in root.pairs(f"images_variant_{listed}.txt"):
            yield Row(split, root.take(f"images/{number}.jpg"), variant)


DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")


def _domainnet(root: Unpacked) -> Iterator[Row]:
    """Each domain comes in an archive of its own, and any may be absent."""
    present = {path.partition("/")[0] for path in root.files}
    for domain in (each for each in DOMAINS if each in present):
        for split in ("train", "test"):
            for path, _ in root.pairs(f"{domain}_{split}.txt"):
                yield Row(split, root.take(path), path.split("/")[1], domain)


class Layout(NamedTuple):
    title: str
    markers: tuple[str, ...]
    """The names of files, one of which lies at its top."""
    rows: Callable[[Unpacked], Iterator[Row]]


LAYOUTS = {
    "cub200": Layout("CUB-200-2011", ("train_test_split.txt",), _cub),
    "tiny-imagenet": Layout("Tiny ImageNet", ("wnids.txt",), _tiny_imagenet),
    "fgvc-aircraft": Layout("FGVC-Aircraft", ("images_variant_trainval.txt",), _aircraft),
    "domainnet": Layout("DomainNet", tuple(f"{domain}_train.txt" for domain in DOMAINS), _domainnet),
}


def published_reading(listing: Listing, name: str) -> Reading:
    layout = LAYOUTS[name]
    markers = [file for file in listing.files if file.parts[-1] in layout.markers]
    if not markers:
        raise InputError(f"{listing.path} lacks {layout.markers[0]}, so it is not {layout.title} as it is published")
    return Reading(name, f"{layout.title} as it is published", partial(_read, Unpacked(listing, markers[0]), layout))


def _read(root: Unpacked, layout: Layout) -> Content:
    splits = defaultdict(list)
    for row in layout.rows(root):
        splits[row.split].append(row)
    parts = []
    for split, rows in splits.items():
        images, domains = [row.image for row in rows], [row.domain for row in rows if row.domain]
        pictures = Pictures(images, [row.name for row in rows], [image.path for image in images], domains)
        parts.append(Part(root.path, split, pictures))
    return Content(parts, root.used)
