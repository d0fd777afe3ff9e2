"""Every way to lay out the same images gives the same scenario, or a refusal that names the cause."""

import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import distcl
from tests import awkward
from tests.helpers import digits, encoded, learn, log_of, scenario, sizes, update, write_folders

IMAGES, LABELS = digits(3, 10)
LATER = range(20, 30)


def pixels_by_class(found):
    splits = {"train": found.tasks[0].train, "validation": found.validation[0], "test": found.test[0]}
    return {
        (side, name): split.of_class(label).images.tobytes()
        for side, split in splits.items()
        for label, name in enumerate(found.classes)
    }


@pytest.fixture(scope="module")
def plain(inputs, tmp_path_factory):
    """`clean`, and the same with a test split."""
    root = tmp_path_factory.mktemp("plain")
    awkward.folders(root / "train")
    awkward.folders(root / "test", LATER)
    return {False: pixels_by_class(scenario(inputs / "clean")), True: pixels_by_class(scenario(root))}


@pytest.mark.parametrize("name", ["wrapped", "labels-csv", "labels-csv/labels.csv", "linked"])
def test_it_reads_as_clean(name, inputs, plain):
    assert pixels_by_class(scenario(inputs / name)) == plain[False]


@pytest.mark.parametrize("name", ["other-split-names", "metadata-csv", "dev-shard", "hub-layout", "unlabelled-test"])
def test_its_own_held_out_split_is_held_out(name, inputs, plain):
    assert pixels_by_class(scenario(inputs / name)) == plain[True]


def test_a_class_may_be_called_train(inputs, tmp_path):
    assert scenario(inputs / "class-called-train").classes == ["bus", "car", "train"]
    names = np.array(["bus", "train", "test"])[LABELS]
    assert scenario(write_folders(tmp_path, IMAGES, names)).classes == ["bus", "test", "train"]


def test_every_format_is_read(inputs):
    assert sum(sizes(scenario(inputs / "other-formats"))) == 60


@pytest.mark.parametrize(
    ("name", "readings"),
    [("stray-npz", {"old.npz": 10, "level-1": 60}), ("two-configs", {"full": 60, "cropped": 60})],
)
def test_several_readings_are_refused_by_name_and_one_can_be_chosen(name, readings, inputs):
    with pytest.raises(distcl.InputError, match="can be read in 2 ways") as refusal:
        scenario(inputs / name)
    for layout, count in readings.items():
        assert f"data.layout={layout}" in str(refusal.value)
        assert sum(sizes(scenario(inputs / name, layout=layout))) == count


def test_one_class_in_all_is_refused_unless_it_is_listed(inputs):
    with pytest.raises(distcl.InputError, match="one class in all, 'ring'"):
        scenario(inputs / "one-image")
    assert scenario(inputs / "one-image", order=["ring"]).classes == ["ring"]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "eval"),
        ("trainset", "testset"),
        ("Training Data", "Hold-out"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/v2/TrainImages", "archive/v2/val2017"),
    ],
)
def test_names_for_splits(train, test, plain, tmp_path):
    awkward.folders(tmp_path / "folders" / train)
    awkward.folders(tmp_path / "folders" / test, LATER)
    awkward.shard(tmp_path / f"shards/{train}-0.parquet", range(20))
    awkward.shard(tmp_path / f"shards/{test}-0.parquet", LATER)
    assert pixels_by_class(scenario(tmp_path / "folders")) == plain[True]
    assert pixels_by_class(scenario(tmp_path / "shards")) == plain[True]


def test_splits_may_lie_below_the_classes(plain, tmp_path):
    awkward.folders(tmp_path, names=[f"{shape}/train" for shape in awkward.SHAPES])
    awkward.folders(tmp_path, LATER, names=[f"{shape}/test" for shape in awkward.SHAPES])
    assert pixels_by_class(scenario(tmp_path)) == plain[True]


def test_given_splits_and_labels_with_gaps(tmp_path):
    for split, step in (("Train", 1), ("val", 5), ("test", 2)):
        write_folders(tmp_path / split, IMAGES[::step], np.array([1000, 3, 7])[LABELS[::step]])
    found = scenario(tmp_path)
    assert (found.classes, sizes(found)) == (["3", "7", "1000"], [30, 6, 15])


def test_the_log_counts_all_that_is_left_out(tmp_path):
    data = tmp_path / "data"
    awkward.folders(data / "train")
    awkward.folders(data / "test", LATER, names=["", "", ""])
    for stray in (".DS_Store", "train/box/Thumbs.db", "train/box/a.xml", "train/box/b.xml", "train/ring/raw.nef"):
        (data / stray).write_bytes(b"junk")
    (data / "train/box/loop").symlink_to("../..")
    (data / "train/box/up").symlink_to("../../..")
    os.mkfifo(data / "train/box/pipe.png")
    (data / "train/box/0.png").rename(data / "train/box/no suffix")
    learn(data, tmp_path / "run", "scenario.class_order=[box,ring]")
    log = log_of(tmp_path / "run")
    counts = dict(each.rsplit(": ", 1) for each in log.split("left out: ")[1].splitlines()[0].split(", "))
    assert counts == {
        "images of classes or domains that the scenario omits": "20",
        ".png files": "10",
        ".xml files": "2",
        ".nef files": "1",
        "hidden files and folders": "2",
        "links to a folder that is read already": "2",
        "special files": "1",
    }
    assert "layout: class folders such as train/box/" in log and "new classes: 2 (box, ring)" in log
    expected = sizes(scenario(data, order=["box", "ring"]))
    assert "images: {} to learn, {} for validation, {} for the test".format(*expected) in log and sum(expected) == 40


def test_an_update_refuses_near_names_unless_they_are_listed(inputs, tmp_path):
    first = learn(inputs / "clean", tmp_path / "first")
    with pytest.raises(distcl.InputError, match="'Ring' and 'ring'; 'box ' and 'box'"):
        update(first, inputs / "near-names", tmp_path / "second")
    second = update(first, inputs / "near-names", tmp_path / "second", "scenario.class_order=[Ring,'box ',line]")
    assert second.summary["classes"] == ["box", "line", "ring", "Ring", "box "]
    assert "known classes: 1 (line)" in log_of(tmp_path / "second")


@pytest.mark.parametrize(
    "names",
    [
        ("hot dog", "Hot_dog"),
        ("café", "cafe"),
        ("7", "007"),
        ("t-shirt", "tshirt."),
    ],
)
def test_near_names_within_one_data_set_are_refused(names, tmp_path):
    with pytest.raises(distcl.InputError, match="nearly the same name"):
        scenario(write_folders(tmp_path, IMAGES, np.array([*names, "x"])[LABELS]))


@pytest.mark.parametrize("names", [("a", "A"), ("1-11", "11-1"), ("0.5", "0.05"), ("10", "100"), ("-2", "2")])
def test_names_that_do_differ(names, tmp_path):
    assert len(scenario(npz(tmp_path, x=IMAGES, y=np.array([*names, "x"])[LABELS])).classes) == 3


def test_the_model_s_classes_say_at_which_level_an_update_s_are(inputs, tmp_path):
    awkward.folders(tmp_path / "more", LATER, names=["ring/indoors", "ring/outdoors", "ring/outdoors/2"])
    second = update(learn(inputs / "clean", tmp_path / "first"), tmp_path / "more", tmp_path / "second")
    assert second.summary["classes"] == ["box", "line", "ring"]


def parquet(path, labels=LABELS, **columns):
    pq.write_table(pa.table({"pixels": [{"bytes": encoded(image)} for image in IMAGES], "y": labels} | columns), path)
    return path


def idx(folder, images=IMAGES, labels=LABELS, split="train"):
    for name, array in ((f"{split}-images-idx3", images), (f"{split}-labels-idx1", labels.astype(np.uint8))):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (folder / f"{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return folder


def npz(folder, name="a.npz", **arrays):
    np.savez(folder / name, **arrays)
    return folder / name


def table(folder, text, name="labels.csv", encoding="utf-8"):
    """`text` lists images/0.png to images/29.png."""
    for number, image in enumerate(IMAGES):
        awkward.save(image, folder / f"images/{number}.png")
    (folder / name).write_bytes(text.encode(encoding))
    return folder


def rows(form, header=""):
    return header + "".join(form.format(n=n, label=label) + "\n" for n, label in enumerate(LABELS))


def beside(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.csv").write_text(text)
    return folder


FORMS = {
    "text labels": lambda f: parquet(f / "a.parquet", LABELS.astype(str)),
    "float labels": lambda f: parquet(f / "a.parquet", LABELS.astype(float)),
    "categories": lambda f: parquet(f / "a.parquet", pa.array(LABELS.astype(str)).dictionary_encode()),
    "ids beside the labels": lambda f: parquet(f / "a.parquet", id=range(30)),
    "idx": idx,
    "npz of fractions": lambda f: npz(f, x=IMAGES[:, None] / 255, y=LABELS[:, None]),
    "npz with -1": lambda f: npz(f, x=np.concatenate([IMAGES, IMAGES[:2] + 1]), y=[*LABELS, -1, -1]),
    "kaggle": lambda f: beside(
        table(f, rows("{n},{label}", "id,target\n"), "train.csv"), sample_submission=rows("{n},0", "id,target\n")
    ),
    "pandas": lambda f: table(f, rows("{n},{n}.png,{label}.0", ",file,kind\n")),
    "ids as floats, and remarks": lambda f: table(f, rows("{n}.0,{label},fine", "id,kind,Remarks\n")),
    "one-hot": lambda f: table(
        f,
        "filename, 0, 1, 2\n"
        + "".join(f"{n}.png, {y == 0:d}, {y == 1:d}, {y == 2:d}\n" for n, y in enumerate(LABELS.tolist())),
    ),
    "a list of one label": lambda f: table(
        f, rows('{{"file": "{n}.png", "labels": [{label}], "camera": 1}}'), "a.jsonl"
    ),
    "a flag that is no split": lambda f: parquet(f / "a.parquet", label=LABELS, pcr_test=LABELS % 2),
    "a sample submission": lambda f: beside(write_folders(f, IMAGES, LABELS), sample_submission=rows("{n:04}.png,0")),
    "no header": lambda f: table(f, rows("images/{n}.png,{label}")),
    "a title and a total": lambda f: table(f, rows("{n}.png;{label}", "My photos;\n;\nphoto;kind\n") + "Total;30\n"),
    "another machine's paths": lambda f: table(f, rows("C:\\Users\\me\\Images\\{n}.PNG,{label}", "path,kind\n")),
    "repeated rows": lambda f: table(f, rows("{n}.png,{label}", "path,kind\n") * 2),
    "Excel's Unicode text": lambda f: table(f, rows("{n}.png\t{label}\r", "a\tb\r\n"), "a.txt", "utf-16") / "a.txt",
    "an unrelated table": lambda f: beside(write_folders(f, IMAGES, LABELS), notes="a,b\n1,2\n", empty=""),
    "a table that agrees": lambda f: beside(write_folders(f, IMAGES, LABELS), a=rows("{n:04}.png,{label}", "a,b\n")),
    "captions": lambda f: beside(write_folders(f, IMAGES, LABELS), a=rows("{n:04}.png,no. {n}", "file_name,text\n")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_scenario(form, tmp_path):
    (tmp_path / "form").mkdir()
    clean = scenario(write_folders(tmp_path / "clean", IMAGES, LABELS))
    assert scenario(FORMS[form](tmp_path / "form")).fingerprint.of_pixels() == clean.fingerprint.of_pixels()


def spoil(folder, name, content):
    write_folders(folder, IMAGES, LABELS)
    (folder / name).parent.mkdir(exist_ok=True, parents=True)
    (folder / name).write_bytes(content)
    return folder


def cut(path):
    path.write_bytes(path.read_bytes()[:-30])
    return path.parent


def several(folder, *names):
    for name in names:
        write_folders(folder / name, IMAGES, LABELS) if "." not in name else parquet(folder / name)
    return folder


def spoil_with_preview(folder):
    awkward.save(IMAGES[0], folder / "day/Folder.jpg")
    return folder


def zipped(folder):
    return Path(shutil.make_archive(str(folder), "zip", folder.parent, folder.name))


BROKEN = {
    "cannot read .*1/0012.png": lambda f: spoil(f, "1/0012.png", encoded(IMAGES[0])[:60]),
    "2/x.jpg is empty": lambda f: spoil(f, "2/x.jpg", b""),
    "cats has no images": lambda f: spoil(f, "cats/notes.txt", b""),
    "big.png: it has more than 80,000,000": lambda f: spoil(f, "0/big.png", encoded(Image.new("1", (9000, 9000)))),
    "is not in UTF-8: rename": lambda f: spoil(f, os.fsdecode(b"caf\xe9/a.png"), encoded(IMAGES[0])),
    "row 29: the label is missing": lambda f: parquet(f / "a.parquet", [*LABELS[1:].tolist(), None]),
    "in y or z: set data.label_column": lambda f: parquet(f / "a.parquet", z=LABELS),
    "a.parquet is cut off": lambda f: cut(parquet(f / "a.parquet")),
    "only 1 of the files": lambda f: parquet(f / "train-00000-of-00002.parquet").parent,
    "which is .*extra.parquet": lambda f: several(f, "train.parquet", "extra.parquet"),
    "no training split": lambda f: several(f, "test.parquet", "val.parquet"),
    "layout=small": lambda f: several(f, "train_full.parquet", "train_small.parquet", "test.parquet"),
    "(?s)layout=splits.*level-1": lambda f: several(f, "train", "extra"),
    "(?s)january/.*level-1.*level-2": lambda f: several(f, "january", "march"),
    "nothing gives their classes": lambda f: write_folders(f, IMAGES, np.array(["train", "test"])[LABELS % 2]),
    "idx3-ubyte.gz is missing, cut off": lambda f: cut(idx(f) / "train-images-idx3-ubyte.gz"),
    "a.npz is cut off": lambda f: cut(npz(f, x=IMAGES, y=LABELS)),
    "which is x_rest": lambda f: npz(f, x_train=IMAGES, y_train=LABELS, x_rest=IMAGES, y_rest=LABELS),
    "class '5' has test images but no": lambda f: npz(f, x=IMAGES, y=LABELS, x_test=IMAGES[:1], y_test=[5]),
    "line 32: there is no image '30.png'": lambda f: table(f, rows("{n}.png,{label}", "a,b\n") + "30.png,1"),
    "no image 'other/0.png'": lambda f: table(f, rows("{n}.png,{label}", "a,b\nother/0.png,1\n")),
    "line 2: the label is missing": lambda f: table(f, rows("{n}.png,{label}", "a,b\n0.png,#N/A\n")),
    "both '1' and '0'": lambda f: table(f, rows("{n}.png,{label}", "a,b\n0.png,1\n")),
    "more cells than the others": lambda f: table(f, rows("{n}.png,{label}", "a,b\n") + "0.png,1,2"),
    "has images in images, but nothing": lambda f: table(f, ""),
    "images in id or image_id": lambda f: table(
        f, "id,image_id,label\n" + "".join(f"{n},{29 - n},{n % 3}\n" for n in range(30))
    ),
    "labels in species or by": lambda f: table(f, rows("{n}.png,bird {n},{label}", "file,species,by\n")),
    "it has 2 labels": lambda f: table(
        f, rows('{{"file": "{n}.png", "labels": [{label}, 5], "camera": 1}}'), "a.jsonl"
    ),
    "(?s)labels.csv.*rejected.csv": lambda f: beside(
        table(f, "a,b\n0.png,x\n1.png,y\n"), rejected="a,why\n2.png,blur\n"
    ),
    "which most classes lack": lambda f: spoil(f, "0/test/a.png", encoded(IMAGES[0])),
    "(?s)day/.*level-1.*level-2": lambda f: spoil_with_preview(several(f, "day", "night")),
    "has no labels among its columns": lambda f: table(f, rows("{n}.png,no. {n}", "file_name,text\n")),
    "which is .*split 'spare'": lambda f: table(f, rows("{n}.png,{label},train", "a,b,split\n0.png,0,spare\n")),
    "(?s)the table a.csv.*class folders": lambda f: beside(
        write_folders(f, IMAGES, LABELS), a=rows("{n:04}.png,kind {label}", "a,b\n")
    ),
    "not a .zip": lambda f: cut(zipped(write_folders(f / "a", IMAGES, LABELS))) / "a.zip",
    "save its sheet as CSV": lambda f: spoil(f, "a.xlsx", b"") / "a.xlsx",
    "nothing does not exist": lambda f: f / "nothing",
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_data_is_named(message, tmp_path):
    with pytest.raises(distcl.InputError, match=message):
        scenario(BROKEN[message](tmp_path))


@pytest.mark.parametrize(
    ("column", "train", "test"), [("is_test", "no", "yes"), ("is_valid", "0.0", "1.0"), ("which", "Training", "dev")]
)
def test_a_column_gives_the_splits_unless_it_is_told_not_to(column, train, test, tmp_path):
    lines = "".join(f"{n}.png,{label},{test if n % 5 == 0 else train}\n" for n, label in enumerate(LABELS))
    table(tmp_path, f"file,label,{column}\n{lines}")
    assert sizes(scenario(tmp_path, validation=0)) == [24, 0, 6]
    assert sizes(scenario(tmp_path, validation=0, test=0, split_column="none")) == [30, 0, 0]


def test_a_table_leaves_the_folders_splits_alone_and_a_wrapper_s_name_counts_for_nothing(plain, tmp_path):
    root = tmp_path / "training-data"
    for split, numbers in (("seg_train", range(20)), ("seg_test", LATER)):
        awkward.folders(root / split, numbers)
    awkward.folders(root / "seg_pred", names=["", "", ""])
    assert pixels_by_class(scenario(tmp_path)) == plain[True]
    lines = [f"{path.relative_to(root)},{path.parent.name}\n" for path in root.glob("seg_t*/*/*.png")]
    assert pixels_by_class(scenario(beside(root, labels="file,label\n" + "".join(lines)).parent)) == plain[True]


def test_a_missing_image_is_never_taken_from_another_split(inputs, tmp_path):
    (shutil.copytree(inputs / "metadata-csv", tmp_path / "data") / "train/0.png").unlink()
    with pytest.raises(distcl.InputError, match=r"line 2: there is no image '0\.png'"):
        scenario(tmp_path / "data")


def test_a_new_class_in_batches_is_not_taken_for_several(inputs, tmp_path):
    awkward.folders(tmp_path / "more", LATER, names=["zebra/2020", "zebra/2021", "zebra/batch 3"])
    with pytest.raises(distcl.InputError, match="2 ways"):
        update(learn(inputs / "clean", tmp_path / "first"), tmp_path / "more", tmp_path / "second")


def test_evaluate_needs_no_training_split(inputs, tmp_path):
    awkward.folders(tmp_path / "data/val")
    awkward.folders(tmp_path / "data/test", LATER)
    assert distcl.evaluate(learn(inputs / "clean", tmp_path / "run"), tmp_path / "data")["images"] == 30


def test_na_is_a_class_where_the_format_has_a_null(tmp_path):
    assert scenario(parquet(tmp_path / "a.parquet", np.array(["EU", "NA", "SA"])[LABELS])).classes == ["EU", "NA", "SA"]


def test_a_column_can_be_named(tmp_path):
    assert scenario(parquet(tmp_path / "a.parquet", z=LABELS + 5), label_column="z").classes == ["5", "6", "7"]
