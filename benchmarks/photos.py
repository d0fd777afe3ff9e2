"""The `photos` preset on CIFAR-100 as class folders: `python -m benchmarks.photos [choice] [updates] [cost]`."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import distcl
from benchmarks.common import RUNS, load, publish, seconds
from distcl.data.sources import open_source
from distcl.data.split import Split
from distcl.methods.baselines.dsal import Dsal
from distcl.methods.baselines.fecam import Fecam
from distcl.models.embedder import Embedder
from distcl.models.pretrained import fetch
from distcl.settings import DataConfig
from distcl.settings.config import load_config
from distcl.training.supervised import has_bfloat16

HERE = RUNS / "photos"
BACKBONES = {
    "mobilenetv3_large_100.ra_in1k": 224,
    "resnet18.a1_in1k": 224,
    "vit_small_patch14_dinov2.lvd142m@112": 112,
    "vit_small_patch14_dinov2.lvd142m@224": 224,
}
READOUTS = {
    "fecam": (Fecam, {"name": "fecam", "power": 1}),
    "fecam, common": (Fecam, {"name": "fecam", "covariance": "common", "power": 1, "shrink_rest": 0}),
    "dsal": (Dsal, {"name": "dsal"}),
}
SMALL = ["method.pretrained=mobilenetv3_small_100.lamb_in1k", "data.image_size=224"]


def cifar():
    return open_source(DataConfig(source="cifar100"))


def embedder(*changes):
    """The trunk, and the frame that it takes images in."""
    config = load_config("photos", ["data.source=./photos", *changes])
    trunk, frame = fetch(config.method, config.data)
    return Embedder(torch.device("cuda" if torch.cuda.is_available() else "cpu"), trunk), frame


def features(unit, frame, pictures):
    batches = (pictures[start : start + 32] for start in range(0, len(pictures), 32))
    decoded = (np.stack([frame.decode(picture, "").pixels for picture in batch]) for batch in batches)
    return np.concatenate([unit.embed(Split.of(images))[:, :, 0, 0] for images in decoded])


def probe(train, labels, test, truth):
    """Logistic regression on all classes at once. Its penalty is chosen on a fifth of the training images."""
    held = np.arange(len(labels)) % 5 == 0
    train, test = normalize(train), normalize(test)

    def fit(rows, strength):
        return LogisticRegression(C=strength, max_iter=200).fit(train[rows], labels[rows])

    best = max((3, 30, 300), key=lambda strength: fit(~held, strength).score(train[held], labels[held]))
    return fit(slice(None), best).score(test, truth)


def choice(classes=30, each=20):
    """Backbones and methods, on training images alone: 20 a class to learn from, and 10 to validate on."""
    source, rows = cifar(), {}
    chosen = np.array([source.splits["train"].rows_of(name)[-each - 10 :] for name in source.classes[:classes]])
    labels, learn = np.arange(classes).repeat(each + 10), np.tile(np.arange(each + 10) < each, classes)
    for name, size in BACKBONES.items():
        unit, frame = embedder(f"method.pretrained={name.split('@')[0]}", f"data.image_size={size}")
        start = time.process_time()
        found = features(unit, frame, [source.splits["train"].items[row] for row in chosen.ravel()])
        rows[name] = {"images_a_core_second": len(found) / (time.process_time() - start)}
        rows[name]["linear probe"] = probe(found[learn], labels[learn], found[~learn], labels[~learn])
        for title, (kind, keys) in READOUTS.items():
            config, cpu = load_config({"method": keys}).method, torch.device("cpu")
            statistics = kind.fitter(cpu, config, None).fit_split(Split(found[learn], labels[learn]), classes, (0,))
            guessed = kind.readout(cpu, config, statistics)(torch.tensor(found[~learn])).argmax(1).numpy()
            rows[name][title] = float((guessed == labels[~learn]).mean())
    return rows


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "distcl", *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return done.stdout


def updates(each=100, tests=10):
    """10 classes at a time, in separate processes. Each step's images are deleted before the next."""
    source, root = cifar(), HERE / "updates"
    shutil.rmtree(root, ignore_errors=True)
    kept = {"train": [], "test": []}
    for label, name in enumerate(source.classes):
        for split, count in (("train", each), ("test", tests)):
            pictures = source.splits[split]
            for number, row in enumerate(pictures.rows_of(name)[:count]):
                kept[split].append((pictures.items[row], label))
                places = [root / f"data-{label // 10}" / split] if split == "train" or not number else []
                for place in places + [root / "checked"] * (split == "test"):
                    (place / name).mkdir(parents=True, exist_ok=True)
                    (place / name / f"{number}.webp").write_bytes(pictures.items[row].read())
    inline = ["cluster.workers=0", f"cluster.cpus_per_worker={torch.get_num_threads()}", "data.validation=0"]
    command("run", "photos", f"data.source={root / 'data-0'}", *inline, "--out", root / "run-0")
    for step in range(1, 10):
        shutil.rmtree(root / f"data-{step - 1}")
        command("update", root / f"run-{step - 1}", root / f"data-{step}", "--out", root / f"run-{step}")
    accuracy = json.loads(command("evaluate", root / "run-9", root / "checked", "--json"))["accuracy"]
    unit, frame = embedder()
    unit.network.forward = torch.autocast(unit.device.type, torch.bfloat16, has_bfloat16(unit.device))(
        unit.network.forward
    )
    arrays = [
        part
        for rows in kept.values()
        for part in (features(unit, frame, [r[0] for r in rows]), np.array([r[1] for r in rows]))
    ]
    summaries = [json.loads((root / f"run-{step}" / "summary.json").read_text()) for step in range(10)]
    sizes = {key: summaries[-1][key] for key in ("parameters", "stored_bytes")}
    sizes["seconds"] = sum(summary["seconds"] for summary in summaries)
    return {
        "training_images": 100 * each,
        "test_images": 100 * tests,
        "accuracy": accuracy,
        "linear_probe": probe(*arrays),
        **sizes,
    }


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


def cost():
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


if __name__ == "__main__":
    for part in sys.argv[1:] or [part for part in ("choice", "updates", "cost") if not load(f"photos/{part}")]:
        publish(f"photos/{part}", {"choice": choice, "updates": updates, "cost": cost}[part]())
