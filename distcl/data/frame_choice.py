"""Chooses a model's frame from its first task's images, since later tasks must not change what it learns."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from distcl.data.frames import Frame
from distcl.data.images import Selection
from distcl.data.levels import Kind, Levels, levels_for, suits, union
from distcl.data.pixels import Header, blaming, header_of
from distcl.errors import InputError
from distcl.settings import DataConfig

LARGEST_AUTO_SIDE = 224
MIXED_SIDE = 64


def choose_frame(config: DataConfig, tasks: list[list[Selection]], frame: Frame | None = None) -> Frame:
    """`frame`: a pretrained trunk's, or that of the model that is updated. It gains the levels that it lacks."""
    if frame and config.channels not in ("auto", frame.shape[0]):
        raise InputError(f"data.channels cannot be {config.channels}: the model's input has {frame.shape[0]}")
    for selections in tasks:
        headers = list(_headers(selections, config.named))
        frame = _with_levels(frame, config, headers) if frame else _first_frame(config, selections, headers)
    assert frame is not None
    return frame


def refuse_unsuited(frame: Frame, selections: list[Selection]) -> None:
    """Refuses deep images whose detail the model's levels would destroy."""
    if frame.levels and not frame.window:
        _refuse_unsuited(frame.levels, _extents(_headers(selections, alike=False)))


def _headers(selections: list[Selection], alike: bool) -> Iterator[Header]:
    for pictures, rows in selections:
        bytes_in_one_array = isinstance(pictures.items, np.ndarray) and pictures.items.dtype == np.uint8
        for row in rows[:1] if alike or bytes_in_one_array else rows:
            with suppress(InputError), blaming(""):  # decoding names all broken images at once
                yield header_of(pictures.items[row])


def _first_frame(config: DataConfig, selections: list[Selection], headers: list[Header]) -> Frame:
    fit = config.fit if config.fit != "auto" else "crop" if config.named else "stretch"
    height, width = _size(config, headers)
    grey = _with_levels(Frame((1, height, width), fit), config, headers)
    if config.channels == "auto":  # many formats store grey images in three channels, so the pixels decide
        colour = any(header.colour for header in headers) and _loses_colour(grey, selections)
    else:
        colour = config.channels == 3
    return dataclasses.replace(grey, shape=(3, height, width)) if colour else grey


def _size(config: DataConfig, headers: list[Header]) -> tuple[int, int]:
    if config.image_size != "auto":
        return config.image_size, config.image_size
    sizes = list({header.size for header in headers})
    return sizes[0] if len(sizes) == 1 and max(sizes[0]) <= LARGEST_AUTO_SIDE else (MIXED_SIDE, MIXED_SIDE)


def _loses_colour(frame: Frame, selections: list[Selection]) -> bool:
    for pictures, rows in selections:
        for row in rows:
            with suppress(InputError):
                if frame.decode(pictures.items[row], "").lost_colour:
                    return True
    return False


def _extents(headers: Iterable[Header]) -> dict[Kind, Levels]:
    extents: dict[Kind, list[Levels]] = defaultdict(list)
    for header in headers:
        if header.depth:
            extents[header.depth[0]].append(header.depth[1])
    return {kind: union(found) for kind, found in extents.items()}


def _with_levels(frame: Frame, config: DataConfig, headers: list[Header]) -> Frame:
    if config.pixel_range:
        window = Levels(*config.pixel_range)
        for stored in filter(None, (frame.window, *frame.levels.values())):
            if not np.allclose(window, stored, rtol=1e-5, atol=0):
                raise InputError(f"data.pixel_range cannot change in an update: the stored model has {stored}")
        return dataclasses.replace(frame, window=frame.window or window)
    if frame.window or not frame.viewed:
        return frame
    extents = _extents(headers)
    _refuse_unsuited(frame.levels, extents)
    return dataclasses.replace(frame, levels={kind: levels_for(each) for kind, each in extents.items()} | frame.levels)


def _refuse_unsuited(levels: dict[Kind, Levels], extents: dict[Kind, Levels]) -> None:
    for kind, stored in levels.items():
        if kind in extents and not suits(stored, extents[kind]):
            raise InputError(
                f"some images have values of {extents[kind]}, but the first task's set black and white to {stored}, "
                f"which would lose their detail. Scale them alike, or start a run with "
                f"data.pixel_range={union([stored, extents[kind]])}; to learn them with the loss, set it to {stored}"
            )
