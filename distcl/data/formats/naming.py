"""What the name of a file, a folder or an array tells about its split."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from distcl.data.listing import File

_SPLIT_WORDS = {
    "train": "train|training|trn",
    "validation": "val|valid|validate|validation|dev|devel|development|eval|evaluation",
    "test": "test|tests|testing|tst",
}
_FILLER = "set|sets|data|dataset|image|images|img|imgs|label|labels|split|x|y"
CONTAINERS = {"images", "image", "imgs", "img", "photos", "pictures", "data"}
_SPLITS = {split: re.compile(rf"[xy]?({words})({_FILLER})?") for split, words in _SPLIT_WORDS.items()}


@lru_cache(maxsize=4096)
def split_of(name: str) -> str | None:
    """The one split that some word of the name stands for, as in `x_train`, `seg_test` or `dev-00000-of-00001`."""
    found = {split for split, pattern in _SPLITS.items() for word in _words(name) if pattern.fullmatch(word)}
    return found.pop() if len(found) == 1 else None


def plain_split_of(name: str) -> str | None:
    """The same for a name that says nothing else: `test_set`, but not `test_tube`."""
    return None if _subject(name) else split_of(name)


def split_of_file(file: File) -> str | None:
    """By its own name, or else by the nearest folder's."""
    return next(filter(None, map(split_of, reversed(file.parts))), None)


def first_for_training(files: list[File]) -> File:
    return next((file for file in files if split_of_file(file) == "train"), files[0])


def data_sets(files: Iterable[File]) -> dict[str, list[File]]:
    """Sorts files into the data sets that they could be the splits and shards of, each under a name for `data.layout`.

    Folders tell data sets apart, as Hugging Face's configs do, and so do the other words in training files' names.
    """
    folders = defaultdict(list)
    for file in files:
        folders[tuple(part for part in file.parts[:-1] if not split_of(part) and "=" not in part)].append(file)
    found: dict[str, list[File]] = defaultdict(list)
    for folder, together in folders.items():
        subjects = {file: _subject(file.parts[-1].removesuffix(".gz").rpartition(".")[0]) for file in together}
        trained = {subjects[file] for file in together if split_of(file.parts[-1]) == "train"}
        for file in together:
            if len(trained) < 2:
                owners = [""]
            elif subjects[file] in trained:
                owners = [subjects[file]]
            else:  # a common test split, say, goes with each
                owners = sorted(trained)
            for owner in owners:
                found["/".join(filter(None, (*folder, owner)))].append(file)
    return {name or f"*{together[0].suffix}": together for name, together in found.items()}


def is_plain(name: str) -> bool:
    """Whether a name such as `x` or `images` says nothing of its own."""
    return bool(_words(name)) and not _subject(name) and not split_of(name)


def names_no_class(name: str) -> bool:
    return bool(plain_split_of(name)) or name.lower() in CONTAINERS


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"t10k|h[eo]ld[ _-]?out", " test ", spaced)
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<![a-z\d])[\da-f]{8,}(?![a-z\d])", "", spaced))  # less any hash


@lru_cache(maxsize=4096)
def _subject(name: str) -> str:
    """The words that stand neither for a split nor for a shard."""
    return "-".join(w for w in _words(name) if not split_of(w) and not re.fullmatch(f"{_FILLER}|of|part|shard", w))
