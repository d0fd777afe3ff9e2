"""Tasks of chosen sizes, domains, and the field's data sets as their archives unpack."""

import csv

import numpy as np
import pytest
from PIL import Image

import distcl
from distcl.common.transfer import backward_transfer
from distcl.data.formats import Request
from distcl.data.formats.published import DOMAINS
from distcl.data.sources import open_source
from distcl.settings import DataConfig, registered_methods
from distcl.settings.config import load_config
from tests.helpers import digits, run, scenario, tiny, update, weights, write_folders

STYLES = {"ink": lambda x: x, "negative": lambda x: 255 - x, "turned": lambda x: x.transpose(0, 2, 1).copy()}


def reported(config, out, *overrides):
    reports = []
    result = distcl.run(config, overrides, out=out, progress=False, on_task_end=reports.append)
    return result, ["".join(each["classes"]) for each in reports]


def test_tasks_of_chosen_sizes(data, tmp_path):
    result, classes = reported(tiny("lda", data), tmp_path / "a", "scenario.tasks=[3,1,2]")
    assert classes == ["012", "3", "45"]
    images, labels = digits(7)
    later = update(result, (images[labels == 6], labels[labels == 6]), tmp_path / "b")
    assert len(later.summary["accuracy_matrix"]) == 4
    assert reported(tiny("lda", data), tmp_path / "c", "scenario.tasks=[3,1]", "scenario.classes=4")[1] == ["012", "3"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["scenario.tasks=[3,2]"], "add up to 5, but there are 6 classes; scenario.classes=5"),
        (["scenario.tasks=[5,2]"], "add up to 7, but there are 6 classes$"),
        (["scenario.tasks=[6,0]"], "scenario.tasks"),
        (["scenario.tasks=[]"], "scenario.tasks"),
        (["scenario.classes=7"], "7 are asked for, but there are 6"),
        (["scenario.tasks=[3,3]", "scenario.kind=permuted"], "give no list"),
        (["scenario.kind=domain"], "shows no domains"),
        (["scenario.kind=domain", "data.domain_column=site"], "has no column 'site'"),
    ],
)
def test_a_protocol_that_does_not_suit_the_data_is_refused(changes, message, data, tmp_path):
    with pytest.raises(distcl.InputError, match=message):
        run(tiny("finetune", data), tmp_path / "run", *changes)


def test_backward_transfer(reference):
    assert backward_transfer([[0.9], [0.95, 0.8], [0.6, 0.9, 1.0]]) == pytest.approx((-0.3 + 0.1) / 2)
    assert backward_transfer([[0.9]]) is None and backward_transfer([[0.9], [None, 0.8]]) is None
    summary = reference("finetune").summary
    (a,), (_, b), (c, d, _) = summary["accuracy_matrix"]
    assert summary["backward_transfer"] == pytest.approx((c - a + d - b) / 2) and summary["backward_transfer"] < 0


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    root, (images, labels) = tmp_path_factory.mktemp("domains"), digits(4)
    for name, style in STYLES.items():
        write_folders(root / name, style(images), labels)
    return root


@pytest.mark.parametrize("method", [name for name, each in registered_methods().items() if "domain" in each.scenarios])
def test_a_domain_scenario_has_a_task_for_each_domain_and_equals_its_updates(method, domains, tmp_path):
    config = tiny(method, domains) | {"scenario": {"kind": "domain"}}
    whole, classes = reported(config, tmp_path / "whole")
    assert classes == ["0123"] * 3 and whole.summary["domains"] == list(STYLES) and not whole.summary["task_ids"]
    assert whole.summary["accuracy_matrix"][0][0] > 0.5
    assert distcl.evaluate(whole, domains)["images"] == 360
    if method != "joint":
        first = run(config, tmp_path / "first", "scenario.domains=[ink,negative]")
        assert weights(update(first, domains / "turned", tmp_path / "updated")) == weights(whole)


def test_every_way_to_give_domains_gives_the_same_model(domains, tmp_path):
    images, labels = digits(4)
    x, y = np.concatenate([style(images) for style in STYLES.values()]), np.tile(labels, 3)
    names = np.repeat(list(STYLES), len(labels))
    np.savez(tmp_path / "a.npz", x=x, y=y, domain=names)
    with (tmp_path / "a.csv").open("w") as file:
        rows = ([path, path.parent.name, path.parent.parent.name] for path in domains.rglob("*.png"))
        csv.writer(file).writerows([["file", "digit", "site"], *rows])
    sources = [domains, tmp_path / "a.npz", tmp_path / "a.csv", (x, y, names)]
    changes = [{"data.source": each, "data.domain_column": "site" * (n == 2)} for n, each in enumerate(sources)]
    config = tiny("finetune", "digits") | {"scenario": {"kind": "domain"}}
    runs = [distcl.run(config, each, out=tmp_path / str(n), progress=False) for n, each in enumerate(changes)]
    assert len({each.summary["model_hash"] for each in runs}) == 1


@pytest.mark.parametrize(
    ("columns", "odd", "message"),
    [
        (["file", "label", "domain"], "Ink", "nearly the same name"),
        (["file", "label", "domain"], "NA", "may stand for a missing one"),
        (["file", "domain"], "ink", "has no labels"),
    ],
)
def test_a_slip_in_a_table_of_domains_is_refused(columns, odd, message, domains, tmp_path):
    rows = [{"file": path, "label": path.parts[-2], "domain": path.parts[-3]} for path in domains.rglob("*.png")]
    rows[0]["domain"] = odd
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([columns, *([row[name] for name in columns] for row in rows)])
    with pytest.raises(distcl.InputError, match=message):
        run(tiny("finetune", tmp_path / "a.csv"), tmp_path / "run", "scenario.kind=domain")


def saved(path, shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(str(path.parts[-3:]).encode())).integers(0, 60, (12, 16, 3), np.uint8)
    Image.fromarray(noise + shade).save(path, "JPEG")


@pytest.mark.parametrize("pattern", ["{s}/{d}/{c}", "all/{d}/{s}/{c}", "{d}/{c}/{s}", "{d}/images/{s}/{c}"])
def test_splits_may_lie_at_any_level_and_a_class_may_be_called_train(pattern, tmp_path):
    for split, count in (("train", 2), ("test", 1)):
        for domain, name, number in np.ndindex(2, 2, count):
            saved(tmp_path / pattern.format(s=split, d="ab"[domain], c=["bus", "train"][name]) / f"{number}.jpg")
    source = open_source(Request(DataConfig(source=str(tmp_path)), by_domain=True))
    assert source.classes == ["bus", "train"]
    assert [len(source.splits[split].rows_of("train", "b")) for split in ("train", "test")] == [2, 1]


def test_a_class_that_the_first_domain_lacks_comes_later(tmp_path):
    images, labels = digits(3)
    write_folders(tmp_path / "data/a", images[labels > 0], labels[labels > 0])
    write_folders(tmp_path / "data/b", 255 - images[labels < 2], labels[labels < 2])
    result, classes = reported(tiny("lwf", tmp_path / "data"), tmp_path / "run", "scenario.kind=domain")
    assert classes == ["12", "10"] and result.summary["classes"] == ["1", "2", "0"]


def lines(path, rows):
    path.write_text("".join(f"{row}\n" for row in rows))


def cub200(root):
    top, names = root / "CUB_200_2011", ["001.Black_footed_Albatross", "010.Red_winged_Blackbird"]
    paths = [f"{name}/{name[4:]}_{number:04}_18.jpg" for name in names for number in range(5)]
    for path in paths:
        saved(top / "images" / path)
    lines(top / "images.txt", (f"{number} {path}" for number, path in enumerate(paths, 1)))
    lines(top / "train_test_split.txt", (f"{number + 1} {int(number % 5 > 1)}" for number in range(10)))
    lines(root / "attributes.txt", ["1 has_bill_shape::curved_(up_or_down)"])
    return names, 6, 4


def tiny_imagenet(root):
    top, names = root / "tiny-imagenet-200", ["n01443537", "n01629819"]
    for name, number in ((name, number) for name in names for number in range(3)):
        saved(top / f"train/{name}/images/{name}_{number}.JPEG")
        lines(top / f"train/{name}/{name}_boxes.txt", [f"{name}_0.JPEG\t0\t10\t63\t58"])
    for number in range(4):
        saved(top / f"val/images/val_{number}.JPEG")
        saved(top / f"test/images/test_{number}.JPEG")
    lines(top / "val/val_annotations.txt", (f"val_{n}.JPEG\t{names[n % 2]}\t0\t32\t44\t62" for n in range(4)))
    lines(top / "wnids.txt", names[::-1])
    return names, 6, 4


def imagenet_r(root):
    names = ["n01443537", "n01484850"]
    for name, number in ((name, number) for name in names for number in range(5)):
        saved(root / f"imagenet-r/{name}/art_{number}.jpg")
    lines(root / "imagenet-r/README.txt", ["n01443537 goldfish"])
    return names, 8, 2


def fgvc_aircraft(root):
    top, names = root / "fgvc-aircraft-2013b/data", ["Cessna 172", "F/A-18"]
    rows = [f"{number:07} {names[number % 2]}" for number in range(10)]
    for row in rows:
        saved(top / f"images/{row[:7]}.jpg")
    for split, part in {"train": rows[:4], "val": rows[4:6], "trainval": rows[:6], "test": rows[6:]}.items():
        lines(top / f"images_variant_{split}.txt", part)
    return names, 6, 4


def domainnet(root, names=("bus", "train")):
    for shade, domain in enumerate(DOMAINS):
        for split, numbers in (("train", range(2)), ("test", [2])):
            rows = [
                (f"{domain}/{name}/{domain}_{n:06}.jpg", label) for label, name in enumerate(names) for n in numbers
            ]
            for path, _ in rows:
                saved(root / path, 30 * shade)
            lines(root / f"{domain}_{split}.txt", (f"{path} {label}" for path, label in rows))
    return list(names), 24, 12


@pytest.mark.parametrize("unpack", [cub200, tiny_imagenet, imagenet_r, fgvc_aircraft, domainnet])
def test_a_published_data_set_is_read_as_it_unpacks(unpack, tmp_path, monkeypatch):
    name = unpack.__name__.replace("_", "-")
    monkeypatch.setenv("DISTCL_DATA", str(tmp_path))
    with pytest.raises(distcl.InputError, match=rf"DISTCL_DATA/{name} does not exist.*https://"):
        run(tiny("lda", name), tmp_path / "run")
    classes, learned, tested = unpack(tmp_path / name)
    result = run(tiny("lda", name), tmp_path / "run", "scenario.tasks=1", "data.validation=0")
    assert (result.summary["classes"], result.summary["test_images"]) == (classes, tested)
    assert sum(distcl.info(result)["classes"].values()) == learned


def test_a_data_set_with_no_test_split_gets_one_for_all_seeds(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTCL_DATA", str(tmp_path))
    write_folders(tmp_path / "imagenet-r", *digits(2))
    first, second = (scenario("imagenet-r", seed=seed) for seed in (0, 1))
    assert np.array_equal(first.test[0].images, second.test[0].images)
    assert not np.array_equal(first.validation[0].images, second.validation[0].images)


def test_a_data_set_that_is_not_whole_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTCL_DATA", str(tmp_path))
    cub200(tmp_path / "cub200")
    next(tmp_path.rglob("*.jpg")).unlink()
    with pytest.raises(distcl.InputError, match=r"lacks images/0.*jpg"):
        run(tiny("lda", "cub200"), tmp_path / "run")


def test_evocl_s_domainnet_takes_each_task_s_classes_from_the_next_domain(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTCL_DATA", str(tmp_path))
    domainnet(tmp_path / "domainnet", "abcdefghijklmn")
    config = load_config("paper/evocl-domainnet", ["scenario.classes=12"])
    plan = distcl.data.scenarios.Plan(config.data, config.scenario, config.seed)
    assert len(plan.classes) == 12
    for domain, selections in zip(DOMAINS, plan.training_selections, strict=True):
        paths = [pictures.origins[row] for pictures, rows in selections for row in rows]
        assert len(paths) == 4 and all(f"/{domain}/" in path for path in paths)


def test_a_folder_with_an_archive_s_name_is_still_that_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "domainnet").mkdir()
    assert load_config("lda-digits", ["data.source=domainnet"]).data.source == str(tmp_path / "domainnet")
