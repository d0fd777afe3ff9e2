"""Labelled images before and after decoding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distcl.common.threads import map_on_threads, usable_cores
from distcl.data.frames import Decoded, Frame, digest_of
from distcl.data.pixels import Picture
from distcl.errors import InputError, at_most

NAMED_ERRORS = 100
MOST_THREADS = 8
"""Each holds a whole photo while it decodes."""


@dataclass(frozen=True, eq=False)
class Pictures:
    """Labelled images that are not decoded yet."""

    items: Sequence[Picture] | np.ndarray
    """An array is [N, H, W, C]."""
    names: list[str]
    """Each image's class."""
    origins: list[str]
    """Where each image is, for messages."""
    domains: Sequence[str] = ()
    """Each image's, if the data has them."""

    def __len__(self) -> int:
        return len(self.names)

    def rows_of(self, name: str, domain: str | None = None) -> list[int]:
        rows = self._rows.get(name, [])
        return rows if domain is None else [row for row in rows if self.domains[row] == domain]

    def select(self, rows: list[int]) -> "Pictures":
        if len(rows) == len(self):
            return self
        items = self.items[rows] if isinstance(self.items, np.ndarray) else [self.items[row] for row in rows]
        domains = [self.domains[row] for row in rows] if self.domains else ()
        return Pictures(items, [self.names[row] for row in rows], [self.origins[row] for row in rows], domains)

    @staticmethod
    def join(parts: Sequence["Pictures"]) -> "Pictures":
        if len(parts) == 1:
            return parts[0]
        return Pictures(
            [item for part in parts for item in part.items],
            [name for part in parts for name in part.names],
            [origin for part in parts for origin in part.origins],
            [domain for part in parts for domain in part.domains] if all(part.domains for part in parts) else (),
        )

    @cached_property
    def _rows(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, name in enumerate(self.names):
            rows[name].append(row)
        return rows


class Selection(NamedTuple):
    """The images of one class in one of a source's splits."""

    pictures: Pictures
    rows: list[int]


class Images(NamedTuple):
    """A selection that has been read."""

    values: np.ndarray
    """As a `Split` has them."""
    digests: np.ndarray
    """[N] of uint64: each image's content."""

    def take(self, rows: np.ndarray) -> "Images":
        return Images(self.values[rows], self.digests[rows])


def decode_all(selections: list[Selection], frame: Frame, keep_colour: bool) -> list[Images]:
    """Names every broken image at once. With `keep_colour`, it refuses to turn a colour image grey."""
    decoded, errors, threads = [], [], min(MOST_THREADS, usable_cores())
    for pictures, rows in selections:
        if isinstance(pictures.items, np.ndarray) and frame.takes_as_it_is(pictures.items):
            values = pictures.items[rows]
            digests = np.array([digest_of(image) for image in values], np.uint64)
            decoded.append(Images(np.ascontiguousarray(np.moveaxis(values, 3, 1)), digests))
            continue
        images = Images(np.empty((len(rows), *frame.shape), np.uint8), np.empty(len(rows), np.uint64))
        for position, (row, image) in enumerate(zip(rows, _attempts(pictures, rows, frame, threads))):
            if isinstance(image, InputError):
                errors.append(str(image))
                continue
            images.values[position], images.digests[position], lost_colour = image
            if lost_colour and keep_colour:
                raise InputError(
                    f"{pictures.origins[row]} is in colour, but the first task's images made the model grey. To learn "
                    "colour, start a run with data.channels=3; to learn this image as grey, set data.channels=1"
                )
        decoded.append(images)
    refuse_broken(errors)
    return decoded


def _attempts(pictures: Pictures, rows: list[int], frame: Frame, threads: int) -> list[Decoded | InputError]:
    return map_on_threads(lambda row: frame.try_to_decode(pictures.items[row], pictures.origins[row]), rows, threads)


def refuse_broken(errors: list[str]) -> None:
    if errors:
        remedy = (
            f"Mend or remove {'this image' if len(errors) == 1 else f'these {len(errors):,} images'}, and try again."
        )
        raise InputError("\n".join([*at_most(errors, NAMED_ERRORS), remedy]))
