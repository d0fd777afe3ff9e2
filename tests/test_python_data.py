"""Data and classes that a program hands over as objects."""

import colorsys  # noqa: F401 (it stands for a module of the user's)

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import distcl
from distcl.common.plugins import GIVEN
from distcl.data.formats import Request
from distcl.data.formats.objects import read_object
from distcl.methods.baselines.lwf import Lwf
from distcl.runtime import connect
from distcl.settings import DataConfig
from tests.helpers import digits, run, tiny, update, write_folders

IMAGES, LABELS = digits()
TENSORS = torch.tensor(IMAGES)[:, None] / 255


class Endless(Dataset):
    """It raises no IndexError, and fills one array again and again."""

    image = np.empty((8, 8), np.uint8)

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, row):
        self.image[:] = IMAGES[row % len(LABELS)]
        return {"image": self.image, "label": str(LABELS[row % len(LABELS)])}


def hugging_face(images=IMAGES, labels=LABELS, names="012345"):
    features = datasets.Features({"picture": datasets.Image(), "digit": datasets.ClassLabel(names=list(names))})
    return datasets.Dataset.from_dict({"picture": list(map(Image.fromarray, images)), "digit": labels}, features)


FORMS = {
    "arrays": lambda _: (IMAGES, LABELS),
    "tensors": lambda _: (TENSORS, torch.tensor(LABELS)),
    "PIL images and names": lambda _: ([Image.fromarray(each) for each in IMAGES], [*map(str, LABELS)]),
    "paths": lambda folder: (paths := sorted(folder.rglob("*.png")), [each.parent.name for each in paths]),
    "TensorDataset": lambda _: TensorDataset(TENSORS, torch.tensor(LABELS)),
    "ImageFolder": ImageFolder,
    "ToTensor": lambda folder: Subset(ImageFolder(folder, transforms.ToTensor()), range(len(LABELS))),
    "dicts": lambda _: Endless(),
    "Hugging Face": lambda _: hugging_face(),
    "Hugging Face, streamed": lambda _: hugging_face().to_iterable_dataset(),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("folders"), IMAGES, LABELS)


def learn(data, out, method="finetune", **options):
    return distcl.run(tiny(method, "digits"), {"data.source": data}, out=out, progress=False, **options)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_what_a_file_does(form, data, folder, reference, tmp_path):
    given, expected = FORMS[form](folder), reference("finetune")
    result = learn(given, tmp_path)
    assert result.summary["model_hash"] == expected.summary["model_hash"]
    assert distcl.evaluate(result, given) == distcl.evaluate(expected, data)
    answers = [each.label for each in distcl.predict(result, given)]
    assert answers == [each.label for each in distcl.predict(expected, IMAGES)]


def test_splits_and_class_names_are_kept(tmp_path):
    whole = hugging_face(names="fedcba").shuffle(seed=0)
    result = learn(datasets.DatasetDict(train=whole.select(range(150)), test=whole.select(range(150, 180))), tmp_path)
    assert result.summary["classes"] == list("fedcba") and result.summary["test_images"] == 30
    assert distcl.evaluate(result, whole.filter(lambda row: row["digit"] == 5))["per_class"].keys() == {"a"}


def test_names_pass_through_torch_s_own_wrappers_alone(tmp_path):
    class Renumbered(Dataset):
        def __init__(self, dataset):
            self.dataset = dataset

        def __iter__(self):
            return ((image, 1 - label) for image, label in self.dataset)

    names = np.array([*"abcdef"])[LABELS]
    first, second = (
        ImageFolder(write_folders(tmp_path / str(pair), IMAGES[pair == LABELS // 2], names[pair == LABELS // 2]))
        for pair in (0, 1)
    )

    def classes(data):
        return read_object(data, Request(DataConfig())).classes

    assert classes(first + second) == [*"abcd"] and classes(Subset(first + first, range(90))) == [*"ab"]
    assert classes(Renumbered(first)) == ["0", "1"]
    with pytest.raises(distcl.InputError, match="take a Subset of each"):
        classes(Subset(first + second, range(90)))


def test_large_pil_images_give_what_their_files_do(tmp_path):
    large = [np.asarray(Image.fromarray(each).resize((150, 140))) for each in IMAGES[::6]]
    folder = write_folders(tmp_path / "data", large, LABELS[::6])
    config = tiny("finetune", folder) | {"data": {"source": ImageFolder(folder), "image_size": 8}}
    from_files = run(tiny("finetune", folder), tmp_path / "a", "data.image_size=8")
    assert run(config, tmp_path / "b").summary["model_hash"] == from_files.summary["model_hash"]


def test_a_run_resumes_only_with_the_same_data(reference, tmp_path):
    def stop(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        learn((IMAGES, LABELS), tmp_path, on_task_end=stop)
    with pytest.raises(distcl.InputError, match="give it again"):
        distcl.resume(tmp_path, progress=False)
    with pytest.raises(distcl.InputError, match="not the data"):
        distcl.resume(tmp_path, {"data.source": (255 - IMAGES, LABELS)}, progress=False)
    reports = []
    summary = distcl.resume(tmp_path, {"data.source": Endless()}, progress=False, on_task_end=reports.append).summary
    assert summary["model_hash"] == reference("finetune").summary["model_hash"]
    assert [each["accuracy"] for each in reports] == summary["incremental_accuracy"][1:]
    assert reports[-1]["task_accuracies"] == summary["accuracy_matrix"][-1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((IMAGES, LABELS[1:]), "180 images, but 179 labels"),
        ((IMAGES.reshape(180, 64), LABELS), r"images \[180, 64\]"),
        ((IMAGES, np.eye(6)[LABELS]), "an image has one class"),
        (IMAGES, "with no labels"),
        (TensorDataset(TENSORS), "not an image and a label"),
        ({"images": IMAGES, "labels": LABELS}, "has the keys"),
        ([], "has no images"),
        (3, "of type int"),
        ((IMAGES, None), "not of images and their labels"),
        (((IMAGES, LABELS), (IMAGES, LABELS)), "several splits"),
        (hugging_face().with_transform(dict), "has a transform"),
    ],
)
def test_data_of_another_kind_is_refused(given, message, tmp_path):
    with pytest.raises(distcl.InputError, match=message):
        learn(given, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_predict_tells_batches_pairs_and_labels_apart(folder, reference):
    model, files = distcl.load(reference("lda")), [str(each) for each in sorted(folder.rglob("*.png"))[:3]]
    cases = [
        TENSORS[0],
        (IMAGES[0], IMAGES[1]),
        TENSORS[:3],
        TENSORS[:4].numpy(),
        (files[:2], files),
        (files, [*"abc"]),
        (IMAGES[:6], LABELS[:6], [*"aaabbb"]),
        {"test": (IMAGES[:7], LABELS[:7])},
        list(zip(IMAGES[:8], LABELS)),
    ]
    assert [len(model.predict(each)) for each in cases] == [1, 2, 3, 4, 5, 3, 6, 7, 8]
    with pytest.raises(distcl.InputError, match="give the images of one"):
        model.predict({"train": IMAGES, "test": IMAGES})


def local_backbone():
    class Narrow(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 12)

        def forward(self, images):
            return self.layer(images.flatten(1))

    return Narrow


def test_classes_that_no_worker_could_import_run_on_the_workers(data, local_ray, tmp_path):
    class Mine(Lwf):
        pass

    config = tiny("lwf", data, name=Mine, backbone=local_backbone())
    alone, on_ray = (run(config, tmp_path / str(count), f"cluster.workers={count}") for count in (0, 1))
    assert alone.summary["model_hash"] == on_ray.summary["model_hash"]
    assert len(update(alone, (255 - IMAGES[:60], LABELS[:60] + 6), tmp_path / "new").summary["classes"]) == 8
    GIVEN.clear()
    with pytest.raises(distcl.InputError, match="trust_code"):
        distcl.load(alone)


def test_backbones_of_one_name_stay_apart(data, tmp_path):
    def with_activation(kind):
        def backbone(architecture):
            return [nn.Flatten(), nn.Linear(64, architecture.latent), kind()]

        return backbone

    first = run(tiny("finetune", data, backbone=with_activation(nn.ReLU)), tmp_path / "a")
    answers = distcl.predict(first, IMAGES)
    second = run(tiny("finetune", data, backbone=with_activation(nn.Sigmoid)), tmp_path / "b")
    assert distcl.predict(first, IMAGES) == answers and len(distcl.report([first, second]).rows) == 2
    with pytest.raises(distcl.InputError, match="has no name"):
        run(tiny("finetune", data, backbone=lambda architecture: []), tmp_path / "c")


def test_a_backbone_of_another_size_is_named(data, tmp_path):
    with pytest.raises(distcl.InputError, match=r"set method\.latent=12"):
        run(tiny("finetune", data, backbone=local_backbone(), latent=5), tmp_path)


def test_the_user_s_modules_are_sent_to_a_cluster():
    paths = connect.paths_of(["distcl", "tests.helpers:tiny", "colorsys:rgb_to_hsv", "__main__:Mine"])
    assert sorted(each.rpartition("/")[2] for each in paths) == ["colorsys.py", "distcl", "tests"]


@pytest.mark.plots
def test_a_run_and_a_comparison_show_themselves(tmp_path):
    result = learn((IMAGES, np.array(["<i>", *"abcde"])[LABELS]), tmp_path / "<b>")
    for html in (result._repr_html_(), distcl.report(result, names={"finetune": "<b>"})._repr_html_()):
        assert f"{100 * result.summary['final_accuracy']:.1f}" in html and "image/svg+xml" in html
        assert "<b>" not in html and "<style" not in html
