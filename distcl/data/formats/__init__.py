"""Finds the format and the splits of a data set from its files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from distcl.data.formats.folders import read_folders
from distcl.data.formats.idx import read_idx
from distcl.data.formats.naming import SPLITS, split_of
from distcl.data.formats.npz import read_npz
from distcl.data.formats.parquet import read_shards
from distcl.data.images import Pictures
from distcl.errors import InputError
from distcl.settings import DataConfig


@dataclass(frozen=True)
class Source:
    classes: list[str]
    """Names in their natural order."""
    train: Pictures
    test: Pictures | None
    validation: Pictures | None = None


def read_path(path: Path, config: DataConfig, names: Sequence[str] = ()) -> Source:
    """Finds the format from the files. `names` stand for integer labels in files that name no classes."""
    found = sorted(file for pattern in ("[!.]*", "[!.]*/[!.]*.parquet") for file in path.glob(pattern))
    if path.is_file():
        found, path = [path], path.parent
        if found[0].suffix.lower() not in (".npz", ".parquet"):
            raise InputError(f"{found[0]} is not a folder, a .parquet file or an .npz file")
    if archives := [file for file in found if file.suffix.lower() == ".npz"]:
        splits = (
            read_npz(archives[0], config)
            if len(archives) == 1
            else {
                split: read_npz(files[0], config)["train"]
                for split, files in _by_split(archives, path, one_each=True).items()
            }
        )
        return _source(splits)
    if shards := [file for file in found if file.suffix.lower() == ".parquet"]:
        splits = {}
        for split, files in _by_split(shards, path).items():
            splits[split], names = read_shards(files, config, names)
        return _source(splits, names)
    if idx := [file for file in found if re.search(r"images[-.]idx3", file.name)]:
        return _source({split: read_idx(files[0], names) for split, files in _by_split(idx, path).items()}, names)
    folders = {split: f for f in found for split, words in SPLITS.items() if re.fullmatch(words, f.name.lower())}
    # A class may be called "train" too, but then it holds images and not folders.
    if "train" in folders and any(each.is_dir() for each in folders["train"].glob("[!.]*")):
        return _source({split: read_folders(folder) for split, folder in folders.items()})
    return _source({"train": read_folders(path)})


def _by_split(files: list[Path], folder: Path, one_each: bool = False) -> dict[str, list[Path]]:
    """Sorts files by the word in their path. If they are all of one split, that is all the data there is."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        splits.setdefault(split_of(file.relative_to(folder).as_posix()), []).append(file)
    if one_each and (crowded := [each for each in splits.values() if len(each) > 1]):
        raise InputError(f"{folder} has both {crowded[0][0].name} and {crowded[0][1].name}: name one file")
    if "train" not in splits and len(splits) > 1:
        raise InputError(f"{folder} has test files but no training files")
    return splits if "train" in splits else {"train": files}


def _source(splits: dict[str, Pictures], order: Sequence[str] = ()) -> Source:
    """Classes come in `order`, else by name with numbers in numeric order. Validation stands in for an absent test."""
    present = set(splits["train"].names.tolist())
    for split, pictures in splits.items():
        if unseen := set(pictures.names.tolist()) - present:
            raise InputError(f"class '{min(unseen)}' has {split} images but no training images")

    def natural(name: str) -> list[int | str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

    listed = [name for name in dict.fromkeys(order) if name in present]
    classes = listed + sorted(sorted(present - set(listed)), key=natural)
    held_out = [splits.get(split) for split in ("test", "validation") if split in splits] + [None, None]
    return Source(classes, splits["train"], held_out[0], held_out[1])
