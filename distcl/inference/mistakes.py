"""The images that a model got wrong, as a CSV file or as a page with thumbnails."""

import io
from collections import Counter, defaultdict

from PIL import Image

from distcl.data.frames import Frame
from distcl.inference.assessment import Assessment
from distcl.reporting.assessment import tables, verdict
from distcl.reporting.outputs import csv_lines
from distcl.reporting.page import render

THUMBNAIL_SIDE = 112
PAIR_THUMBNAILS, ALL_THUMBNAILS = 24, 1000
"""At most. The page lists further files by name alone."""


def as_csv(assessment: Assessment) -> bytes:
    """A row for each wrong file; `pair_images` counts those with the same class and label."""
    rows = []
    for row in assessment.wrong_rows():
        prediction = assessment.predictions[row]
        rows.append((prediction.input, assessment.pictures.names[row], *prediction.top[0]))
    pairs = Counter(row[1:3] for row in rows)
    header = ("input", "class", "label", "confidence", "pair_images")
    return b"".join(csv_lines([header, *((*row, pairs[row[1:3]]) for row in rows)]))


def as_page(assessment: Assessment, figures: dict[str, object], frame: Frame, run: str) -> bytes:
    """The thumbnails show the images as the model's `frame` takes them."""
    pairs: dict[tuple[str, str], list[dict[str, object]]] = defaultdict(list)
    shown = 0
    for row in assessment.wrong_rows():
        prediction = assessment.predictions[row]
        files = pairs[assessment.pictures.names[row], prediction.top[0][0]]
        thumbnail = None
        if len(files) < PAIR_THUMBNAILS and shown < ALL_THUMBNAILS:
            thumbnail, shown = _thumbnail(assessment, row, frame), shown + 1
        files.append({"name": prediction.input, "confidence": prediction.confidence, "thumbnail": thumbnail})
    page = render("evaluation", run=run, verdict=verdict(figures), tables=tables(figures), pairs=pairs)
    return page.encode(errors="backslashreplace")


def _thumbnail(assessment: Assessment, row: int, frame: Frame) -> bytes:
    pixels = frame.decode(assessment.pictures.items[row], assessment.pictures.origins[row]).pixels
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
