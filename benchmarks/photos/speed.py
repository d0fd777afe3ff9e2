"""Whole commands, beside the plain script."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.common import seconds
from benchmarks.photos.features import HERE, images_of, write_folders
from distcl.common.torch_settings import has_bfloat16


def enlarged(content):
    """To 12 megapixels, with a sensor's noise, so that the file is as large as a phone's."""
    pixels = np.asarray(Image.open(io.BytesIO(content)).resize((4000, 3000)))
    noise = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=92)
    return buffer.getvalue()


def timed(*arguments):
    return seconds(lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True))


def measure():
    root, groceries, rows = HERE / "speed", images_of("grocery"), {}
    sets = {
        "grocery": {name: files[:8] for name, files in groceries.items()},
        "12 megapixels": {name: list(map(enlarged, files[:16])) for name, files in list(groceries.items())[:16]},
    }
    for name, classes in sets.items():
        shutil.rmtree(root, ignore_errors=True)
        data, plain = write_folders(root / "data", classes), Path(__file__).with_name("plain.py")
        row = rows[name] = {"images": sum(map(len, classes.values()))}
        row["plain"] = [timed("-P", plain, verb, data, root / "plain.pickle") for verb in ("learn", "label")]
        for precision in ("float32", "bfloat16")[: 1 + has_bfloat16(torch.device("cpu"))]:
            changes = f"data.source={data}", f"method.bfloat16={precision == 'bfloat16'}"
            learning = timed("-m", "distcl", "run", "photos", *changes, "--out", root / precision)
            row[precision] = [learning, timed("-m", "distcl", "predict", root / precision, data)]
    return rows
