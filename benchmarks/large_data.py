"""Memory on data that stays encoded: `python -m benchmarks.large_data [tasks] [imagenet]`.

Both parts run a shortened `paper/seed-imagenet-subset` on generated JPEGs of 224 pixels, through the command.
"""

import json
import multiprocessing
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
from PIL import Image

from benchmarks.common import RUNS, load, publish

HERE = RUNS / "large-data"
SHORTENED = ["method.experts=3", "method.widths=[4,8]", "method.latent=16", "method.mirror=false"]
for section in ("train", "finetune"):
    SHORTENED += [f"method.{section}.epochs=1", f"method.{section}.batch_size=32"]
    SHORTENED += [f"method.{section}.augment=[resized_crop,flip]"]


def write_class(folder, label, count):
    """A colour of its own under noise, which compresses about as a photo does."""
    rng = np.random.default_rng(label)
    colour = rng.integers(0, 176, 3)
    (folder / str(label)).mkdir(parents=True)
    for number in range(count):
        values = (colour + rng.integers(0, 80, (75, 75, 3))).astype(np.uint8)
        Image.fromarray(values).resize((224, 224), Image.BILINEAR).save(folder / f"{label}/{number}.jpg", quality=90)


def watched(*arguments):
    """The driver's peak is its resident size, with the object store's pages. In the sum, shared pages count once."""
    command = [sys.executable, "-m", "distcl", *map(str, arguments)]
    driver, begun = psutil.Popen(command, stdout=subprocess.DEVNULL), time.perf_counter()
    of_driver = of_all = 0
    while driver.poll() is None:
        with suppress(psutil.Error, OSError, IndexError), open(f"/proc/{driver.pid}/status") as status:  # noqa: PTH123
            of_driver = 1024 * int(status.read().split("VmHWM:")[1].split()[0])
            of_all = max(of_all, sum(each.memory_full_info().pss for each in [driver, *driver.children(True)]))
        time.sleep(1)
    assert driver.returncode == 0
    return {"seconds": time.perf_counter() - begun, "driver_megabytes": of_driver / 1e6, "all_megabytes": of_all / 1e6}


def measure(tasks, classes, images_a_class):
    shutil.rmtree(HERE, ignore_errors=True)
    with multiprocessing.Pool() as writers:
        writers.starmap(write_class, [(HERE / "data", label, images_a_class) for label in range(classes)])
    figures = {"tasks": tasks, "images": classes * images_a_class}
    figures["encoded_megabytes"] = sum(path.stat().st_size for path in HERE.glob("data/*/*")) / 1e6
    changes = [f"data.source={HERE / 'data'}", f"scenario.tasks={tasks}", *SHORTENED]
    figures |= watched("run", "paper/seed-imagenet-subset", *changes, "--out", HERE / "run")
    figures["final_accuracy"] = json.loads((HERE / "run/summary.json").read_text())["final_accuracy"]
    shutil.rmtree(HERE)
    return figures


PARTS = {
    "tasks": lambda: [measure(tasks, 2 * tasks, 500) for tasks in (2, 20)],
    "imagenet": lambda: [measure(10, 100, 1300)],
}

if __name__ == "__main__":
    for part in sys.argv[1:] or [part for part in PARTS if not load(f"large-data/{part}")]:
        publish(f"large-data/{part}", {"runs": PARTS[part]()})
