"""A property: any layout, in any lossless format, gives the classes, splits and pixels of its plain form."""

import csv
import io
import json
import shutil
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.helpers import encoded, scenario

NAMES = ["cat", "7", "12", "crème brûlée", "a, b; c", 'the "big" one', "=1+1", "test tube", "none"]
SPLIT_NAMES = {
    "train": ["train", "Training", "trainset", "train_data"],
    "validation": ["val", "dev", "eval", "validation"],
    "test": ["test", "TestSet", "holdout"],
}


class Row(NamedTuple):
    split: str
    """Its name, or empty in data without splits."""
    label: str
    name: str
    pixels: np.ndarray
    content: bytes


def turned(pixels):
    (exif := Image.Exif())[0x0112] = 6
    return encoded(np.rot90(pixels), exif=exif)


FILE_FORMATS = {
    "png": encoded,
    "PNG": turned,
    "bmp": lambda pixels: encoded(pixels, "BMP"),
    "webp": lambda pixels: encoded(pixels, "WEBP", lossless=True),
    "tif": lambda pixels: encoded(Image.fromarray(pixels).convert("RGBA"), "TIFF", compression="tiff_lzw"),
    "tiff": lambda pixels: encoded(pixels.astype("u2") * 257 if pixels.ndim == 2 else pixels, "TIFF"),
    "ppm": lambda pixels: encoded(pixels, "PPM"),
    "tga": lambda pixels: encoded(pixels, "TGA"),
    "jp2": lambda pixels: encoded(pixels, "JPEG2000"),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def by_split(rows):
    return {split: [row for row in rows if row.split == split] for split in {row.split for row in rows}}


def class_folders(root, rows, draw):
    form = draw(st.sampled_from(["NFC", "NFD"]))  # macOS writes the second
    for row in rows:
        write(root / row.split / unicodedata.normalize(form, row.label) / row.name, row.content)


def write_table(path, records, draw):
    """Its suffix is drawn here."""
    kind = draw(st.sampled_from(["csv", "tsv", "jsonl", "parquet"]))
    path = path.with_name(f"{path.name}.{kind}")
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif kind == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        delimiter = "\t" if kind == "tsv" else draw(st.sampled_from(",;"))
        writer = csv.DictWriter(text := io.StringIO(), list(records[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(records)
        path.write_bytes(text.getvalue().encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))))


def table_in_each_split(root, rows, draw):
    for split, own in by_split(rows).items():
        for row in own:
            write(root / split / row.name, row.content)
        write_table(root / split / "metadata", [{"file_name": row.name, "label": row.label} for row in own], draw)


def tables_beside_the_images(root, rows, draw):
    for split, own in by_split(rows).items():
        for row in own:
            write(root / "images" / row.name, row.content)
        write_table(root / (split or "labels"), [{"kind": row.label, "id": Path(row.name).stem} for row in own], draw)


def one_table(root, rows, draw):
    for row in rows:
        write(root / "all" / row.name, row.content)
    records = [{"photo": f"all\\{r.name}", "class": r.label} | ({"split": r.split} if r.split else {}) for r in rows]
    write_table(root / "index", records, draw)


def shards(root, rows, draw):
    for split, own in by_split(rows).items():
        for shard in range(2):
            records = [{"image": {"bytes": row.content}, "label": row.label} for row in own[shard::2]]
            (root / "data").mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.Table.from_pylist(records), root / f"data/{split}-0000{shard}-of-00002.parquet")


def arrays(root, rows, draw):
    root.mkdir(parents=True)
    named = {}
    for split, own in by_split(rows).items():
        named |= {f"x_{split}": np.stack([row.pixels for row in own]), f"y_{split}": [row.label for row in own]}
    np.savez(root / "all.npz", **named)


def contents(found):
    splits = (found.tasks[0].train, found.validation[0], found.test[0])
    return found.classes, [(split.labels.tolist(), split.images.shape, split.images.tobytes()) for split in splits]


@pytest.mark.parametrize(
    "layout", [class_folders, table_in_each_split, tables_beside_the_images, one_table, shards, arrays]
)
@settings(max_examples=30)
@given(st.data())
def test_it_reads_as_its_plain_form(tmp_path_factory, layout, data):
    draw, root = data.draw, tmp_path_factory.mktemp("layout")
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    classes = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=3, unique=True))
    splits = draw(st.sampled_from([[""], ["train", "test"], ["train", "validation"], list(SPLIT_NAMES)]))
    suffixes = draw(st.lists(st.sampled_from(sorted(FILE_FORMATS)), min_size=1, max_size=3))
    shape, rows = draw(st.sampled_from([(6, 9), (6, 9, 3)])), []
    for split in splits:
        split_name = split and draw(st.sampled_from(SPLIT_NAMES[split]))
        for label in classes * 4:
            pixels, suffix = rng.integers(0, 256, shape, np.uint8), rng.choice(suffixes)
            write(root / "plain" / split / label / f"{len(rows)}.png", encoded(pixels))
            name = f"photo {rng.integers(10**9)}.{suffix}"
            rows.append(Row(split_name, label, name, pixels, FILE_FORMATS[suffix](pixels)))

    source = root / "form"
    layout(
        source / draw(st.sampled_from(["", "archive", "downloads/v2"])),
        [rows[i] for i in rng.permutation(len(rows))],
        draw,
    )
    for stray in draw(st.sets(st.sampled_from([".DS_Store", "README.md", "__MACOSX/._a.png", "LICENSE"]))):
        write(source / stray, b"junk")
    if draw(st.booleans()):
        source = shutil.make_archive(str(source), "zip", source)
    assert contents(scenario(source)) == contents(scenario(root / "plain"))
