"""What is learned is what a viewer shows."""

import io
import struct
import zlib

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image, ImageCms
from scipy import ndimage

import distcl
from distcl.data.frames import Frame
from distcl.data.levels import Levels
from distcl.models.pretrained import frame_for
from distcl.settings import DataConfig
from tests import awkward
from tests.helpers import ROOT, cli, digits, encoded, learn, run, scenario, update, write_folders

DIGIT = digits()[0][0]
MASK = awkward.ink("line", 0)
LONGER = ["method.train.epochs=20"]


def shown(picture, shape):
    return Frame(shape).decode(picture, "it").pixels


def deep_colour_png(values):
    """Pillow writes 16 bits in one channel only."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, {2: 4, 3: 2}[values.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "save",
    [
        *(lambda image, mode=mode: encoded(image.convert(mode), "TIFF") for mode in ("RGB", "RGBA", "CMYK", "P", "LA")),
        *(lambda image, kind=kind: encoded(image, kind) for kind in ("BMP", "GIF", "PPM", "PCX", "SGI")),
        lambda image: encoded(np.asarray(image).astype(np.uint16) * 257),
        lambda image: encoded(np.asarray(image).astype(np.float32) / 255, "TIFF"),
        lambda image: deep_colour_png(np.dstack([np.asarray(image).astype("u2") * 257] * 3)),
        lambda image: encoded(image, "WEBP", lossless=True),
        lambda image: encoded(image, icc_profile=b"broken"),
        lambda image: encoded(image, "GIF", save_all=True, append_images=[image.rotate(90)]),
    ],
)
def test_every_way_to_save_an_image_gives_the_same_pixels(save):
    np.testing.assert_array_equal(shown(save(Image.fromarray(DIGIT)), (3, 8, 8)), [DIGIT] * 3)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_before_the_size_is_taken(kind, orientation, tmp_path):
    upright = DIGIT[:, :5]
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [upright.T, np.rot90(upright), upright[::-1, ::-1].T, np.rot90(upright, -1)]
    (exif := Image.Exif())[0x0112] = orientation
    (tmp_path / "a").mkdir()
    (tmp_path / f"a/0.{kind}").write_bytes(encoded(stored[orientation - 1], kind, exif=exif, lossless=True))
    np.testing.assert_array_equal(scenario(tmp_path, order=["a"]).tasks[0].train.images, [[upright]])


def test_heic_is_read_upright():
    top, bottom = shown((ROOT / "tests/samples/red-over-blue.heic").read_bytes(), (3, 8, 4))[:, [0, -1], 0].T
    np.testing.assert_allclose([top, bottom], [(200, 30, 30), (30, 30, 200)], atol=6)


def test_a_colour_profile_is_applied():
    """A profile with red and green exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))
    red = encoded(Image.new("RGB", (4, 4), (255, 0, 0)), icc_profile=profile)
    np.testing.assert_allclose(shown(red, (3, 4, 4))[:, 0, 0], (0, 255, 0), atol=2)


def test_lab_is_read_for_a_grey_model():
    lab = encoded(Image.fromarray(DIGIT).convert("RGB").convert("LAB"), "TIFF")
    np.testing.assert_allclose(shown(lab, (1, 8, 8))[0], DIGIT, atol=2)


def test_transparent_images_are_as_on_white(inputs):
    assert (
        scenario(inputs / "transparent").fingerprint.of_pixels() == scenario(inputs / "clean").fingerprint.of_pixels()
    )
    palette = Image.fromarray(MASK).convert("P")
    palette.putpalette([0, 0, 0, 0, 0, 0])
    for kind in ("PNG", "GIF"):
        np.testing.assert_array_equal(shown(encoded(palette, kind, transparency=0), (1, 32, 32))[0], 255 - 255 * MASK)


@pytest.mark.parametrize("hidden", [0, 255])
def test_white_ink_on_a_clear_ground_survives(hidden):
    ink = np.dstack([np.where(MASK, 255, hidden)] * 3 + [255 * MASK]).astype(np.uint8)
    np.testing.assert_array_equal(shown(encoded(ink), (1, 32, 32))[0], np.where(MASK, 255, 128))


def test_a_white_card_with_clear_corners_stays_on_white():
    card = np.dstack([255 - 255 * MASK, np.full_like(MASK, 255)])
    card[:2, :2, 1] = 0
    assert shown(encoded(card), (1, 32, 32))[0, 0, 0] == 255


@pytest.mark.parametrize(
    ("name", "changes"),
    [("float-tiff", []), ("dim-16-bit", []), ("wide", ["data.image_size=32"]), ("turned", []), ("odd-exif", [])],
)
def test_it_is_learned(name, changes, inputs, tmp_path):
    result = learn(inputs / name, tmp_path, *LONGER, *changes)
    assert result.summary["final_accuracy"] > 0.85 and distcl.evaluate(result, inputs / name)["accuracy"] > 0.95


@pytest.mark.parametrize(
    ("dtype", "dark", "bright"),
    [
        ("u2", 300, 1000),
        ("u2", 900, 4000),
        ("u2", 30000, 30100),
        ("i4", -900, 70000),
        ("f4", 1e-4, 3e-4),
        ("f4", 2, 90),
    ],
)
def test_brightness_compares_between_deep_images(dtype, dark, bright, tmp_path):
    """The classes differ in nothing else. One dead pixel does not hide the rest."""
    rng = np.random.default_rng(0)
    for name, level in (("dark", dark), ("bright", bright)):
        for number in range(10):
            values = (level + rng.uniform(-1, 1, (16, 16)) * (bright - dark) / 10).astype(dtype)
            values[0, 0] = (np.nan if dtype == "f4" else 65535) if number == 0 else values[0, 0]
            awkward.save(values, tmp_path / f"data/{name}/{number}.tif")
    train = scenario(tmp_path / "data").tasks[0].train
    assert train.of_class(0).images.mean() - train.of_class(1).images.mean() > 30
    model = distcl.load(learn(tmp_path / "data", tmp_path / "run", *LONGER))
    assert [model.predict(tmp_path / f"data/{name}/1.tif")[0].label for name in ("dark", "bright")] == [
        "dark",
        "bright",
    ]


def test_deep_images_outside_the_stored_range_are_refused(inputs, tmp_path):
    first = learn(inputs / "dim-16-bit", tmp_path / "first")
    awkward.folders(tmp_path / "bright", paint=lambda mask: 1000 + 3000 * mask.astype("u2"), suffix="tif")
    with pytest.raises(distcl.InputError, match=r"start a run with data.pixel_range=\[0,4000\]"):
        update(first, tmp_path / "bright", tmp_path / "second")
    with pytest.raises(distcl.InputError, match="do not suit the model's range"):
        distcl.predict(first, tmp_path / "bright")
    wider = learn(inputs / "dim-16-bit", tmp_path / "wider", "data.pixel_range=[0,4000]")
    assert len(update(wider, tmp_path / "bright", tmp_path / "second").summary["accuracy_matrix"]) == 2


@pytest.mark.parametrize(
    "save",
    [
        lambda values: deep_colour_png(np.dstack([values] * 3)),
        lambda values: deep_colour_png(np.dstack([values, np.full_like(values, 65535)])),
        lambda values: b"P6 8 8 65535\n" + np.dstack([values] * 3).astype(">u2").tobytes(),
        lambda values: b"P5 8 8 65535\n" + values.astype(">u2").tobytes(),
    ],
)
def test_the_low_byte_of_16_bits_is_read(save):
    frame = Frame((1, 8, 8), levels={"integer": Levels(0, 1020)})
    np.testing.assert_array_equal(frame.decode(save(DIGIT.astype("u2") * 4), "").pixels[0], DIGIT)


@pytest.mark.parametrize(
    ("learned", "given"), [(("f4", 1), ("f4", 255)), (("f4", 255), ("f4", 1)), (("u2", 1023), ("u2", 65535))]
)
def test_deep_images_on_another_scale_get_no_answer(learned, given, tmp_path):
    for name, (dtype, white) in (("train", learned), ("test", given)):
        awkward.folders(tmp_path / "data" / name, paint=lambda mask: (mask * float(white)).astype(dtype), suffix="tif")  # noqa: B023
    model = distcl.load(learn(tmp_path / "data/train", tmp_path / "run"))
    for verb in (model.predict, model.evaluate, lambda test: learn(test.parent, tmp_path / "both")):
        with pytest.raises(distcl.InputError, match="black"):
            verb(tmp_path / "data/test")


def test_a_model_of_8_bits_takes_deep_images_at_their_usual_range_or_not_at_all(inputs, tmp_path):
    model, dark = distcl.load(learn(inputs / "clean", tmp_path / "run")), awkward.plain(MASK) // 5
    assert {each[1:] for each in model.predict([dark, dark.astype("u2") * 257, dark / 255, dark * 1.0])} == {
        model.predict([dark] * 4)[0][1:]
    }
    assert model.predict((dark // 5).astype("u2") * 257) == model.predict(dark // 5)
    np.savez(tmp_path / "a.npz", x=awkward.plain(MASK)[None] / 255, y=["line"])
    assert model.evaluate(tmp_path / "a.npz")["accuracy"] == 1
    with pytest.raises(distcl.InputError, match="has learned no image with values like"):
        model.predict(inputs / "dim-16-bit")


def test_colour_is_never_lost_in_silence(inputs, tmp_path):
    colours = np.array([[200, 0, 0], [0, 100, 0]], np.uint8).repeat(10, 0)
    noise = np.random.default_rng(0).integers(0, 30, (20, 32, 32, 3), np.uint8)
    write_folders(tmp_path / "colours", colours[:, None, None] + noise, np.repeat(["red", "green"], 10))
    grey = learn(inputs / "clean", tmp_path / "grey")
    with pytest.raises(distcl.InputError, match=r"is in colour.*data.channels=3"):
        update(grey, tmp_path / "colours", tmp_path / "refused")
    assert update(grey, tmp_path / "colours", tmp_path / "as grey", "data.channels=1").summary["inherited_tasks"] == 1
    ready = learn(inputs / "clean", tmp_path / "ready", "data.channels=3")
    assert update(ready, tmp_path / "colours", tmp_path / "learned").summary["accuracy_matrix"][-1][-1] == 1


def smooth(height, width):
    values = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(height, width, 3)), (6, 6, 0))
    return (128 + 100 * values / np.abs(values).max()).astype(np.uint8)


@pytest.mark.parametrize("size", [(200, 310), (333, 150)])
@pytest.mark.parametrize(
    ("mode", "crop", "input_size", "data"),
    [
        ("squash", 1.0, (3, 96, 96), {}),
        ("squash", 0.9, (3, 128, 96), {}),
        ("border", 1.0, (3, 96, 96), {}),
        ("border", 0.875, (3, 64, 96), {}),
        ("center", 0.875, (3, 96, 96), {"fit": "crop"}),
        ("center", 1.15, (3, 96, 96), {"fit": "crop"}),
        ("center", 0.9, (3, 128, 96), {"source": "cifar100"}),
    ],
)
def test_a_trunk_s_preprocessing_is_timm_s_own(mode, crop, input_size, data, size):
    known = timm.models.PretrainedCfg(input_size=input_size, crop_mode=mode, crop_pct=crop)
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config(pretrained_cfg=known.to_dict()), normalize=False
    )
    picture = Image.fromarray(smooth(*size))
    ours = frame_for(known, DataConfig(**{"source": "/mine"} | data)).decode(picture, "").pixels
    assert (torch.tensor(ours).float() - transform(picture)).abs().mean() < 1


def test_a_trunk_sees_all_of_a_user_s_image(inputs, trunk, tmp_path):
    def accuracy(*changes):
        result = run("photos", tmp_path / str(len(changes)), f"data.source={inputs / 'wide'}", *trunk, *changes)
        return distcl.evaluate(result, inputs / "wide")["accuracy"]

    assert accuracy() > 0.9 and accuracy("data.fit=crop") < 0.4


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_an_exported_model_fits_images_as_predict_does(fit, tmp_path):
    images, labels = digits(3, 20)
    wide = np.stack([Image.fromarray(image).resize((48, 32), Image.Resampling.BICUBIC) for image in images])
    result = learn(
        write_folders(tmp_path / "data", wide, labels), tmp_path / "run", "data.image_size=12", f"data.fit={fit}"
    )
    distcl.export(result, tmp_path / "m.onnx")
    (probabilities,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"images": wide[..., None]})
    ours = distcl.predict(result, wide)
    assert [str(label) for label in probabilities.argmax(1)] == [each.label for each in ours]


def test_predict_gives_a_row_or_an_error_for_all_that_could_be_an_image(inputs, tmp_path):
    result, inbox = learn(inputs / "clean", tmp_path / "run"), tmp_path / "inbox"
    picture = Image.fromarray(awkward.plain(MASK))
    good = {"a.mpo": encoded(picture, "MPO"), "b": encoded(picture), "c.dat": encoded(picture, "JPEG")}
    good |= {"d.heic": (ROOT / "tests/samples/red-over-blue.heic").read_bytes(), "caf\udce9.png": encoded(picture)}
    inbox.mkdir()
    for name, content in (good | {"e.svg": b"<svg/>", "f.qoi": b"qoif" + bytes(20), "notes.txt": b"BM"}).items():
        (inbox / name).write_bytes(content)
    (inbox / "g.jpg").symlink_to("gone.jpg")
    done = cli("predict", result.path, inbox, errors="surrogateescape")
    assert [line.split(",")[0] for line in done.stdout.splitlines()[1:]] == [str(inbox / name) for name in sorted(good)]
    assert done.returncode == 2 and all(each in done.stderr for each in ("e.svg", "f.qoi", "g.jpg", ".txt files: 1"))
    assert cli("predict", result.path, inbox, "--output", tmp_path / "a.parquet").returncode == 2

    picture.save(buffer := io.BytesIO(), "PNG")
    assert [each.label for each in distcl.predict(result, [buffer, picture])] == ["line"] * 2
