import gzip
import io
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torchvision.transforms.v2 import functional as V

import distcl
from distcl.data import augment, policy
from distcl.data.distortions import Distortion, distort
from distcl.data.images import Frame, decode
from distcl.data.scenarios import Plan
from distcl.settings import DataConfig, ScenarioConfig
from tests.helpers import digits, needs_data, needs_namespaces, write_folders

IMAGES, LABELS = digits(3, 10)


def scenario(source, tasks=1, kind="class", seed=0, **data):
    plan = Plan(DataConfig(source=str(source), **data), ScenarioConfig(tasks=tasks, kind=kind), seed)
    return plan.read(plan.decode)


def encoded(image, kind="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def parquet(path, labels=LABELS, **columns):
    pq.write_table(pa.table({"pixels": [{"bytes": encoded(image)} for image in IMAGES], "y": labels} | columns), path)
    return path


def idx(folder):
    for name, array in (
        ("train-images-idx3-ubyte.gz", IMAGES),
        ("train-labels-idx1-ubyte.gz", LABELS.astype(np.uint8)),
    ):
        (folder / name).write_bytes(
            gzip.compress(bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())
        )
    return folder


def npz(folder, **arrays):
    np.savez(folder / "a.npz", **arrays)
    return folder / "a.npz"


def littered(folder):
    write_folders(folder, IMAGES, LABELS)
    for stray in (
        ".DS_Store",
        "Thumbs.db",
        "0/._0001.png",
        "0/Thumbs.db",
        "1/.ipynb_checkpoints/x.png",
        ".ipynb_checkpoints/x.png",
    ):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_bytes(b"junk")
    (folder / "0/0001.png").rename(folder / "0/0001 é 猫.PNG")
    return folder


FORMS = {
    "folders": littered,
    "parquet": lambda folder: parquet(folder / "a.parquet"),
    "text labels": lambda folder: parquet(folder / "a.parquet", LABELS.astype(str)),
    "float labels": lambda folder: parquet(folder / "a.parquet", LABELS.astype(float)),
    "small labels": lambda folder: parquet(folder / "a.parquet", LABELS.astype(np.uint8)),
    "categories": lambda folder: parquet(folder / "a.parquet", pa.array(LABELS.astype(str)).dictionary_encode()),
    "idx": idx,
    "npz": lambda folder: npz(folder, x=IMAGES, y=LABELS),
    "npz of fractions": lambda folder: npz(folder, x=IMAGES[:, None] / 255, y=LABELS[:, None]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_scenario(form, tmp_path):
    (tmp_path / "form").mkdir()
    clean = scenario(write_folders(tmp_path / "clean", IMAGES, LABELS))
    assert scenario(FORMS[form](tmp_path / "form")).fingerprint == clean.fingerprint
    assert [len(split) for split in (clean.tasks[0].train, *clean.validation, *clean.test)] == [21, 3, 6]


def test_given_splits_and_labels_with_gaps(tmp_path):
    for split, step in (("Train", 1), ("val", 5), ("test", 2)):
        write_folders(tmp_path / split, IMAGES[::step], np.array([1000, 3, 7])[LABELS[::step]])
    found = scenario(tmp_path)
    assert found.classes == ["3", "7", "1000"]
    assert [len(split) for split in (found.tasks[0].train, *found.validation, *found.test)] == [30, 6, 15]


def test_a_class_may_be_called_train(tmp_path):
    assert scenario(write_folders(tmp_path, IMAGES, np.array(["bus", "train", "test"])[LABELS])).classes == [
        "bus",
        "test",
        "train",
    ]


def turned(image):
    (exif := Image.Exif())[0x0112] = 6
    return encoded(image.rotate(90), exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        *(lambda image, mode=mode: encoded(image.convert(mode), "TIFF") for mode in ("RGB", "RGBA", "CMYK", "P", "LA")),
        lambda image: encoded(np.asarray(image).astype(np.uint16) * 257),
        lambda image: encoded(image, "BMP"),
        lambda image: encoded(image, "WEBP", lossless=True),
        turned,
    ],
)
def test_every_way_to_save_an_image_gives_the_same_pixels(save):
    np.testing.assert_array_equal(decode(save(Image.fromarray(IMAGES[0])), Frame((3, 8, 8)), ""), [IMAGES[0]] * 3)


def spoil(folder, name, content):
    write_folders(folder, IMAGES, LABELS)
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content)
    return folder


def cut(path):
    path.write_bytes(path.read_bytes()[:-30])
    return path.parent


BROKEN = {
    "cannot read .*1/0012.png": lambda f: spoil(f, "1/0012.png", encoded(IMAGES[0])[:60]),
    "2/x.jpg is empty": lambda f: spoil(f, "2/x.jpg", b""),
    "cats has no images": lambda f: spoil(f, "cats/notes.txt", b""),
    "big.png: it has more than 80,000,000 pixels": lambda f: spoil(
        f, "0/big.png", encoded(Image.new("1", (9000, 9000)))
    ),
    "row 29: the label is missing": lambda f: parquet(f / "a.parquet", [*LABELS[1:].tolist(), None]),
    "in y or z: set data.label_column": lambda f: parquet(f / "a.parquet", z=LABELS),
    "a.parquet is cut off": lambda f: cut(parquet(f / "a.parquet")),
    "only 1 of the files": lambda f: parquet(f / "train-00000-of-00002.parquet").parent,
    "idx3-ubyte.gz is missing, cut off": lambda f: cut(idx(f) / "train-images-idx3-ubyte.gz"),
    "a.npz is cut off": lambda f: cut(npz(f, x=IMAGES, y=LABELS)),
    "class '5' has test images but no training": lambda f: npz(
        f, x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:1], y_test=[5]
    ),
    "nothing does not exist": lambda f: f / "nothing",
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_data_is_named(message, tmp_path):
    with pytest.raises(distcl.InputError, match=message):
        scenario(BROKEN[message](tmp_path))


def test_a_column_can_be_named(tmp_path):
    assert scenario(parquet(tmp_path / "a.parquet", z=LABELS + 5), label_column="z").classes == ["5", "6", "7"]


@needs_namespaces
def test_a_failed_download_is_bad_input(tmp_path, monkeypatch):
    import subprocess

    monkeypatch.delenv("DISTCL_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = ["unshare", "--net", sys.executable, "-m", "distcl", "run", "evocl-mnist", "--out", tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "could not download mnist" in done.stderr and "Traceback" not in done.stderr


def test_ten_classes_in_three_tasks_and_no_image_in_two_splits():
    found = scenario("digits", tasks=3)
    assert [len(task.classes) for task in found.tasks] == [4, 3, 3]
    splits = [task.train for task in found.tasks] + found.validation + found.test
    assert len({image.tobytes() for split in splits for image in split.images}) == sum(map(len, splits)) == 1797


def test_the_instance_scenario_has_a_base_half():
    found = scenario("digits", tasks=5, kind="instance", validation=0)
    assert [len(task.train) for task in found.tasks] == [719, 180, 180, 179, 179]


@needs_data("fashion-mnist")
@needs_data("cifar100")
def test_the_named_sets():
    fashion = scenario("fashion-mnist")
    assert (fashion.classes[-1], len(fashion.tasks[0].train), len(fashion.test[0])) == ("Ankle boot", 54_000, 10_000)
    icarl = Plan(DataConfig(source="cifar100"), ScenarioConfig(class_order="icarl"), 0).classes
    assert icarl[:20] == distcl.config.load_config("seed-cifar20").scenario.class_order


def test_distortions():
    images = ndimage.gaussian_filter(
        np.pad(np.random.default_rng(0).random((2, 1, 9, 9)) * 255, [(0,), (0,), (6,), (6,)]), (0, 0, 1, 1)
    ).astype(np.uint8)
    permuted = distort(images, "permuted", 0, 1)
    assert (permuted != images).any() and sorted(permuted[0].flat) == sorted(images[0].flat)
    grid = Distortion("rotated", 0, 2, 21, 21).grid[0, 10]
    angle = np.degrees(np.arctan2(*(grid[-1] - grid[0]).flip(0).tolist()))
    expected = ndimage.rotate(images.astype(float), angle, (2, 3), reshape=False, order=1)
    np.testing.assert_allclose(distort(images, "rotated", 0, 2), expected, atol=1)


def test_each_image_gets_its_own_crop_flip_and_cutout():
    image = torch.rand(3, 16, 16) + 1
    batch, padded = image.expand(400, -1, -1, -1), torch.nn.functional.pad(image, (2,) * 4)
    windows = {padded[:, top : top + 16, left : left + 16].numpy().tobytes() for top in range(5) for left in range(5)}
    assert {each.numpy().tobytes() for each in augment.crop(batch)} == windows
    assert {each.numpy().tobytes() for each in augment.flip(batch)} == {
        image.numpy().tobytes(),
        image.flip(2).numpy().tobytes(),
    }
    holes = (augment.cutout(batch) == 0).sum((1, 2, 3)) // 3
    assert (holes.min(), holes.max()) == (16, 64)
    assert len(policy.autoaugment(batch - 1).unique(dim=0)) > 30


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Brightness", lambda x: V.adjust_brightness(x, 1.45)),
        ("Color", lambda x: V.adjust_saturation(x, 1.45)),
        ("Contrast", lambda x: V.adjust_contrast(x, 1.45)),
        ("Sharpness", lambda x: V.adjust_sharpness(x, 1.45)),
        ("Posterize", lambda x: V.posterize(x, 6)),
        ("Solarize", lambda x: V.solarize(x, 127.5)),
        ("AutoContrast", V.autocontrast),
        ("Equalize", V.equalize),
    ],
)
def test_the_policy_s_operations_agree_with_torchvision(name, expected):
    images = torch.randint(30, 200, (2, 3, 32, 32), dtype=torch.uint8)
    ours = policy.OPERATIONS[name](images / 255, torch.full((2, 1, 1, 1), 0.5))
    np.testing.assert_allclose(ours * 255, expected(images), atol=1.5)
