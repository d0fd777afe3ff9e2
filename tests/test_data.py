"""Named data sets, scenarios and augmentation."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import ndimage
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional as V

import distcl
from distcl.data import augment, policy
from distcl.data.distortions import Distortion
from distcl.data.frames import Frame
from distcl.data.scenarios import Plan
from distcl.settings import DataConfig, ScenarioConfig
from tests.helpers import digits, encoded, needs_data, needs_namespaces, run, scenario, tiny, weights


@needs_namespaces
def test_a_failed_download_is_bad_input(tmp_path, monkeypatch):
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
    assert icarl[:20] == distcl.settings.config.load_config("seed-cifar20").scenario.class_order


def test_distortions():
    images = ndimage.gaussian_filter(
        np.pad(np.random.default_rng(0).random((2, 1, 9, 9)) * 255, [(0,), (0,), (6,), (6,)]), (0, 0, 1, 1)
    ).astype(np.uint8)
    permuted = Distortion("permuted", 0, 1, 21, 21).of_bytes(images)
    assert (permuted != images).any() and sorted(permuted[0].flat) == sorted(images[0].flat)
    grid = Distortion("rotated", 0, 2, 21, 21).grid[0, 10]
    angle = np.degrees(np.arctan2(*(grid[-1] - grid[0]).flip(0).tolist()))
    expected = ndimage.rotate(images.astype(float), angle, (2, 3), reshape=False, order=1)
    np.testing.assert_allclose(Distortion("rotated", 0, 2, 21, 21).of_bytes(images), expected, atol=1)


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


@pytest.mark.parametrize("size", [(64, 64), (48, 96)])
def test_resized_crops_are_distributed_as_torchvision_s(size):
    """The image holds each pixel's own place, so a crop shows which window it is of."""
    height, width = size
    places = torch.stack(torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij"))
    crops = augment.resized_crop(places.expand(3000, -1, -1, -1))
    quarter, three_quarters = crops[:, :, height // 4, width // 4], crops[:, :, 3 * height // 4, 3 * width // 4]
    ours = torch.cat([crops.mean((2, 3)), 2 * (three_quarters - quarter)], 1)
    windows = torch.tensor([RandomResizedCrop.get_params(places, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    theirs = torch.cat([windows[:, :2] + windows[:, 2:] / 2, windows[:, 2:]], 1)
    shares = torch.tensor([0.1, 0.5, 0.9])
    np.testing.assert_allclose(ours.quantile(shares, 0), theirs.quantile(shares, 0), atol=2)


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


def test_a_named_set_is_decoded_once_and_never_from_a_stale_or_damaged_cache(tmp_path, monkeypatch):
    def learned(images, name):
        table = pa.table({"image": [{"bytes": encoded(image)} for image in images], "label": labels})
        pq.write_table(table, tmp_path / "mnist/train-0.parquet")
        decodings.clear()
        return weights(run(tiny("finetune", "mnist"), tmp_path / name)), len(decodings)

    (images, labels), decode, decodings = digits(), Frame.decode, []
    (tmp_path / "mnist").mkdir()
    monkeypatch.setenv("DISTCL_DATA", str(tmp_path))
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(Frame, "decode", lambda *arguments: decodings.append(1) or decode(*arguments))
    model, count = learned(images, "first")
    assert learned(images, "again") == (model, count - len(images))
    for path in (tmp_path / "cache/decoded").iterdir():
        content = path.read_bytes()
        path.write_bytes(content[:300] + bytes([content[300] ^ 1]) + content[301:])
    assert learned(images, "damaged") == (model, count)
    assert learned(255 - images, "changed")[0] != model
