"""Lists the ways in which a path could be read as labelled images, and takes the only one."""

import dataclasses
import os
from contextlib import suppress
from pathlib import Path

from distcl.data.formats.domains import domain_readings
from distcl.data.formats.folders import folder_readings
from distcl.data.formats.idx import IDX_NAME, idx_readings
from distcl.data.formats.npz import npz_readings
from distcl.data.formats.parquet import is_shard, shard_readings
from distcl.data.formats.published import published_reading
from distcl.data.formats.readings import Content, Reading, Request, Source, source_of
from distcl.data.formats.tables import TABLE_SUFFIXES, Finder, table_readings
from distcl.data.listing import File, Listing, Member, describe, kinds_of, list_archive, shared_depth
from distcl.data.pixels import SUFFIXES, is_image
from distcl.errors import InputError, suggest

__all__ = ["Request", "Source", "read_listing", "read_published"]

FORMATS = "class folders, a table of files and labels (CSV, TSV, JSON Lines), Parquet, .npz, IDX, or a .zip of these"


def read_listing(listing: Listing, request: Request) -> Source:
    if listing.beside and listing.files[0].suffix == ".zip":
        listing = list_archive(listing.files[0])
    elif listing.beside:
        _refuse_unknown_format(listing.files[0])
    readings = _readings(listing, request)
    archives = [file for file in listing.files if file.suffix == ".zip" and not isinstance(file.elsewhere, Member)]
    if not readings and len(archives) == 1:
        source = read_listing(list_archive(archives[0]), request)
        source.left_out.update(listing.left_out + kinds_of([file for file in listing.files if file not in archives]))
        return source

    return _source(_choose(readings, listing, request.config.layout), listing, request)


def read_published(listing: Listing, name: str, request: Request) -> Source:
    return _source(published_reading(listing, name), listing, request)


def _source(reading: Reading, listing: Listing, request: Request) -> Source:
    content = reading.read()
    used = {os.path.normpath(file.path) for file in content.files}
    unused = [file for file in listing.files if os.path.normpath(file.path) not in used]
    content.left_out += listing.left_out + kinds_of(unused)
    return source_of(content, reading.about, request.for_training)


def _refuse_unknown_format(file: File) -> None:
    if file.suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{file.path} is a workbook: save its sheet as CSV, and give that file")
    is_regular = file.elsewhere is not None or Path(file.path).is_file()
    if file.suffix not in (*TABLE_SUFFIXES, ".txt", ".npz") or not is_regular:
        raise InputError(f"{file.path} is none of: {FORMATS}")


def _readings(listing: Listing, request: Request) -> list[Reading]:
    images = [file for file in listing.files if is_image(file)]
    folders = domain_readings(listing, images, request.expected) if request.by_domain else []
    folders = folders or folder_readings(listing, images, request.expected)

    beside = listing.beside
    others = listing.files if beside else _holding_data(listing.files, images)
    unwrapped = _unwrapped([*images, *others])
    images, others = unwrapped[: len(images)], unwrapped[len(images) :]
    shards = [file for file in others if file.suffix == ".parquet" and is_shard(file)]
    in_shards = set(shards)
    tables = [file for file in others if file.suffix in (*TABLE_SUFFIXES, ".txt") and file not in in_shards]
    if beside:
        finder = Finder(lambda: [file for file in beside().files if file.suffix in SUFFIXES])
    else:
        finder = Finder(lambda: images)
    listed = table_readings(tables, finder, request)
    return [
        *listed,
        *shard_readings(shards, request),
        *npz_readings([file for file in others if file.suffix == ".npz"], request),
        *idx_readings(others, request),
        *(dataclasses.replace(each, last_resort=True) if _adds_nothing(each, listed) else each for each in folders),
    ]


def _holding_data(files: list[File], images: list[File]) -> list[File]:
    """Tables, shards and arrays; but no image's own annotations, nor Kaggle's sample, whose labels are dummies."""
    stems = {image.name.rpartition(".")[0] for image in images}
    return [
        file
        for file in files
        if (file.suffix in (*TABLE_SUFFIXES, ".npz") or IDX_NAME.search(file.name))
        and file.name.rpartition(".")[0] not in stems
        and "submission" not in file.parts[-1].lower()
    ]


def _unwrapped(files: list[File]) -> list[File]:
    """Without the folders that hold them all, whose names say nothing of any split."""
    depth = shared_depth(files)
    return [dataclasses.replace(file, parts=file.parts[depth:]) for file in files] if depth else files


def _adds_nothing(folders: Reading, tables: list[Reading]) -> bool:
    """Whether a table gives these images the same classes, or sorts images that are all in one folder."""
    tables = [each for each in tables if not each.last_resort]
    if len(tables) == 1:
        with suppress(InputError):
            if _has_domains(folders.read()) and not _has_domains(tables[0].read()):
                return False
            ours = _labels(folders.read())
            return len(set(ours.values())) == 1 or ours == _labels(tables[0].read())
    return False


def _has_domains(content: Content) -> bool:
    return any(part.pictures.domains for part in content.parts)


def _labels(content: Content) -> dict[str, str]:
    pictures = [part.pictures for part in content.parts]
    return {os.path.normpath(path): name for each in pictures for path, name in zip(each.origins, each.names)}


def _choose(readings: list[Reading], listing: Listing, layout: str) -> Reading:
    if not readings:
        found = describe(kinds_of(listing.files))
        raise InputError(f"{listing.path} holds no labelled images (it has {found}). Give {FORMATS}")
    if layout:
        named = {each.name: each for each in readings}
        if layout not in named:
            raise InputError(f"data.layout: {listing.path} cannot be read as '{layout}'; {suggest(layout, named)}")
        return named[layout]
    likely = [each for each in readings if not each.last_resort] or readings[:1]
    if len(likely) > 1:
        lines = [f"  {each.about}: data.layout={each.name}" for each in likely[:20]]
        raise InputError("\n".join([f"{listing.path} can be read in {len(likely)} ways; choose one:", *lines]))
    return likely[0]
