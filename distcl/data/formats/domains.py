"""Class folders below a folder for each domain, with or without folders for the splits above, between or below."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection
from functools import cache, partial

from distcl.data.formats.naming import names_no_class, split_of
from distcl.data.formats.readings import Content, Part, Reading
from distcl.data.images import Pictures
from distcl.data.listing import File, Listing, shared_depth


def domain_readings(listing: Listing, images: list[File], expected: Collection[str]) -> list[Reading]:
    """None or one. If classes are `expected`, it must have some of them."""
    depths = sorted(len(image.parts) for image in images)
    usual = depths[len(depths) // 2] if depths else 0
    placed = [image for image in images if len(image.parts) >= usual]  # the others are previews
    levels = {level: {_name(image, level) for image in placed} for level in range(shared_depth(placed), usual - 1)}
    # A level holds the splits only if all of its folders do: DomainNet has a class `train`.
    split = next((level for level, names in levels.items() if all(map(split_of, names))), None)
    telling = [level for level, names in levels.items() if level != split and not all(map(names_no_class, names))]
    if len(telling) < 2 or (expected and levels[telling[1]].isdisjoint(expected)):
        return []
    about = f"domain and class folders such as {'/'.join(placed[0].parts[: telling[1] + 1])}/"
    return [Reading("domains", about, cache(partial(_read, listing, placed, split, *telling[:2])))]


def _read(
    listing: Listing, images: list[File], split_level: int | None, domain_level: int, class_level: int
) -> Content:
    splits = defaultdict(list)
    for image in images:
        splits["train" if split_level is None else split_of(image.parts[split_level])].append(image)
    parts = []
    for split, files in splits.items():
        names, domains = ([_name(file, level) for file in files] for level in (class_level, domain_level))
        parts.append(Part(listing.path, split, Pictures(files, names, [file.path for file in files], domains)))
    return Content(parts, images)


def _name(image: File, level: int) -> str:
    return unicodedata.normalize("NFC", image.parts[level])
