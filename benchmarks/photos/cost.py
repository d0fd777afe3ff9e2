"""Time and memory against the number of images and of updates."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
from PIL import Image

import distcl
from benchmarks.common import seconds
from benchmarks.photos.features import HERE

SMALL = ["method.pretrained=mobilenetv3_small_100.lamb_in1k", "data.image_size=224"]


def write_jpegs(folder, count, first=0, classes=10):
    rng = np.random.default_rng(first)
    for number in range(count):
        path = folder / str(first + number % classes) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (14, 14, 3), np.uint8)).resize((224, 224)).save(path, quality=85)


def watched(*arguments):
    """A command's time, and the peak memory of it and of its workers."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "distcl", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        except psutil.Error:
            continue
        time.sleep(2)
    assert process.returncode == 0
    return {"seconds": time.perf_counter() - start, "peak_megabytes": peak / 2**20}


def measure():
    """With a small backbone, so that all else weighs more."""
    root, figures = HERE / "cost", {}
    shutil.rmtree(root, ignore_errors=True)
    for count in (5000, 50_000):
        write_jpegs(data := root / f"data-{count}", count)
        sizes = {
            "encoded_megabytes": sum(map(os.path.getsize, data.rglob("*.jpg"))) / 2**20,
            "decoded_megabytes": count * 3 * 224**2 / 2**20,
        }
        figures[count] = sizes | watched("run", "photos", f"data.source={data}", *SMALL, "--out", root / f"run-{count}")
        shutil.rmtree(data)
    write_jpegs(root / "0", 10, classes=2)
    distcl.run(
        "photos", [f"data.source={root / '0'}", *SMALL, "cluster.workers=0"], out=root / "step-0", progress=False
    )
    times = []
    for step in range(1, 103):
        write_jpegs(root / str(step), 10, step + 1, classes=1)
        arguments = root / f"step-{step - 1}", root / str(step)
        times.append(seconds(lambda: distcl.update(*arguments, out=root / f"step-{step}", progress=False)))  # noqa: B023
        shutil.rmtree(arguments[0])
    return figures | {"update_seconds": {"10th": np.median(times[7:12]), "100th": np.median(times[97:102])}}
