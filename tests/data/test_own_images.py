import gzip
import struct
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageCms

import sr_jax
from sr_jax import config, data
from sr_jax.building.defaults import resolve
from sr_jax.data import picture_files
from sr_jax.data.identity import image_key
from sr_jax.runs import Run
from sr_jax.runtime import memory
from tests import formats
from tests.data.support import classes, load, read
from tests.support import cli_json, flags, refusal

CLASSES = ("café", "<b>", "=1+1", "猫")


def save_clean(pixels, stem):
    Image.fromarray(pixels).convert("RGB").save(stem.with_suffix(".png"))


def save_messy(pixels, stem):
    """The same grey picture, in one of many lossless guises."""
    image, guise = Image.fromarray(pixels), int(stem.name) % 7
    if guise == 0:
        exif = Image.Exif()
        exif[0x0112] = 6
        image.transpose(Image.Transpose.ROTATE_90).save(stem.with_suffix(".png"), exif=exif)
    elif guise == 1:
        Image.fromarray(pixels.astype(np.uint16) * 257).save(stem.with_suffix(".PNG"))
    else:
        mode, suffix = [
            ("P", ".gif"),
            ("RGBA", ".png"),
            ("LA", ".Png"),
            ("RGB", ".BMP"),
            ("L", ".tiff"),
        ][guise - 2]
        image.convert(mode).save(stem.with_suffix(suffix))


def write_folders(root, save=save_clean, count=10, seed=0):
    for label, name in enumerate(CLASSES):
        folder = root / (unicodedata.normalize("NFD", name) if save is save_messy else name)
        folder.mkdir(parents=True)
        for index, pixels in enumerate(formats.pixels(count, 12, 8, seed=seed + label)):
            save(pixels // 4 + 60 * label, folder / f"{index:02}")
        if save is save_messy:
            for litter in (".DS_Store", "Thumbs.db", "._00.png", "notes.txt", "../.DS_Store"):
                (folder / litter).write_text("not an image")
            (root / "__MACOSX/x").mkdir(parents=True, exist_ok=True)
    return root


@pytest.mark.slow
def test_a_messy_folder_gives_the_run_of_its_clean_twin(tmp_path):
    clean, messy, run = (
        write_folders(tmp_path / "clean"),
        write_folders(tmp_path / "messy", save_messy),
        tmp_path / "run",
    )
    words = [
        "--config=configs/custom_sr.py",
        f"--config.data.path={messy}",
        f"--workdir={run}",
        *flags(),
    ]
    cli_json(*words)
    info = Run(run).data_info()
    assert info.fingerprints == load(clean).info.fingerprints
    assert (info.shape, info.classes, info.examples["test"]) == (
        (12, 8, 1),
        tuple(sorted(CLASSES)),
        8,
    )
    first, second = (cli_json("predict", run, folder)["predictions"] for folder in (clean, messy))
    assert [(p["label"], p["probability"]) for p in first] == [
        (p["label"], p["probability"]) for p in second
    ]
    assert len(second) == 40
    save_clean(formats.pixels(12, 8), messy / "猫/00")
    assert "data is not what" in refusal(*words)


def test_split_folders_and_statistics(tmp_path):
    for seed, (split, count) in enumerate((("train", 5), ("val", 2), ("test", 3))):
        write_folders(tmp_path / split, count=count, seed=10 * seed)
    dataset = load(tmp_path)
    assert dataset.info.examples == {"train": 20, "validation": 8, "test": 12}
    train = dataset.splits["train"].images / 255
    assert (*dataset.info.mean, *dataset.info.std) == pytest.approx((train.mean(), train.std()))
    resolved = resolve(config.load("custom_sr"))
    assert (resolved.train.recipe, resolved.data.flip) == ("quick", False)


def test_the_seed_decides_the_split(tmp_path):
    write_folders(tmp_path)
    assert load(tmp_path).info == load(tmp_path).info != load(tmp_path, seed=1).info
    images = np.concatenate([split.images for split in load(tmp_path).splits.values()])
    assert len(np.unique(images, axis=0)) == 40


def test_mixed_sizes_colour_and_transparency(tmp_path):
    write_folders(tmp_path)
    Image.new("RGB", (300, 200), (200, 30, 30)).save(tmp_path / "猫/large.JPEG")
    assert load(tmp_path, test_fraction=0.01).info.shape == (12, 8, 3)
    assert load(tmp_path, image_size="6,20").splits["test"].images.shape[1:3] == (6, 20)
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (picture_files.read_published(tmp_path / "clear.png", (2, 2, 3)) == 255).all()


@pytest.mark.parametrize("keep", [0, 60])
def test_a_broken_image_is_named(tmp_path, keep):
    file = write_folders(tmp_path) / "猫/03.png"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(sr_jax.UserError, match=r"03\.png cannot be read"):
        load(tmp_path)


X, Y = formats.pixels(30, 9, 7, 3), np.arange(30) % 3


def npz(tmp_path, x=X, y=Y, **more):
    np.savez(
        tmp_path / "a.npz",
        **{"x_train": x[:20], "y_train": y[:20], "x_test": x[20:], "y_test": y[20:], **more},
    )
    return tmp_path / "a.npz"


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X, Y + 1),
        (X.transpose(0, 3, 1, 2), Y[:, None]),
        (X / 255, np.eye(3)[Y]),
        (X.astype(np.float32), Y.astype(float)),
        (X.astype(np.uint16) * 257, np.array(["a", "b", "c"])[Y]),
    ],
)
def test_arrays_are_read_rightly(tmp_path, x, y):
    table = read(npz(tmp_path, x, y))[1]
    np.testing.assert_array_equal(table.images, X)
    np.testing.assert_array_equal(table.labels, Y)


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"x": X[:, :3, :4]}, "data.layout"),
        ({"x": X / 128 - 1}, "not standardised"),
        ({"x": X / 16}, "data.pixel_max"),
        ({"x_test": X[20:] / 255}, "one scale"),
        ({"x": X.reshape(30, -1)}, r"Images are \[N, H, W\]"),
        ({"y": Y + 0.5}, "neither whole numbers"),
        ({"y": np.ones((30, 3))}, "not one-hot"),
        ({"y_test": Y[20:] + 1}, "classes that x_train lacks"),
        ({"y_train": Y[:19]}, "one label for each image"),
        ({"y": np.array([{}] * 30)}, "y_train"),
    ],
)
def test_ambiguous_arrays_are_refused(tmp_path, arrays, reason):
    with pytest.raises(sr_jax.UserError, match=reason):
        load(npz(tmp_path, **arrays))


def test_idx_files(tmp_path):
    grey, labels = np.ascontiguousarray(X[..., 0]), Y.astype(np.uint8)
    for stem, rows in (("train", slice(20)), ("t10k", slice(20, None))):
        (tmp_path / f"{stem}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(formats.idx(grey[rows]))
        )
        (tmp_path / f"{stem}-labels-idx1-ubyte").write_bytes(formats.idx(labels[rows]))
    assert load(tmp_path).info == load(npz(tmp_path, grey)).info


@pytest.mark.slow
def test_large_images_with_many_classes_are_refused_before_they_are_read(tmp_path, monkeypatch):
    for label in range(196):
        (tmp_path / f"{label}").mkdir()
        for index in range(2):
            Image.new("RGB", (227, 227), (label, index, 0)).save(tmp_path / f"{label}/{index}.png")
    # The weights alone take 1.4 GB.
    monkeypatch.setattr(memory, "on_device", lambda device: 4 << 30)
    monkeypatch.setattr(
        picture_files, "decode", lambda *arguments: pytest.fail("an image was decoded")
    )
    words = ["--config=custom_sr", f"--config.data.path={tmp_path}", "--config.data.image_size=227"]
    message = refusal(*words, f"--workdir={tmp_path / '.run'}")
    assert all(
        part in message
        for part in ("227×227 images with 196 classes", " GB of memory", "data.image_size")
    )


def test_a_key_does_not_depend_on_the_size_or_the_form(tmp_path):
    own = read(classes(tmp_path / "grey"))[1]
    np.savez(tmp_path / "a.npz", images=own.images.repeat(3, axis=3) / 255, labels=own.labels)
    classes(tmp_path / "colour", suffix=".bmp", change=lambda x: np.dstack([x] * 3))
    for name in ("grey", "colour", "a.npz"):
        assert read(tmp_path / name, image_size=5)[1].keys.tolist() == [
            image_key(image) for image in own.images
        ]


GREY = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4


def decoded(file, channels=1, **options):
    pixels, _ = picture_files.decode(file, picture_files.Reading((8, 8, channels), **options))
    return pixels.squeeze()


def test_a_tiff_whose_zero_is_white(tmp_path):
    Image.fromarray(257 * (255 - GREY).astype(np.uint16)).save(
        tmp_path / "a.tif", tiffinfo={262: 0}
    )
    np.testing.assert_array_equal(decoded(tmp_path / "a.tif"), GREY)


def test_a_transparent_level_in_sixteen_bits(tmp_path):
    Image.fromarray(257 * GREY.astype(np.uint16)).save(tmp_path / "a.png", transparency=257 * 8)
    np.testing.assert_array_equal(decoded(tmp_path / "a.png"), np.where(GREY == 8, 255, GREY))


def test_a_fourth_band_is_not_dropped(tmp_path):
    Image.frombytes("RGBX", (8, 8), np.dstack([GREY] * 4).tobytes()).save(tmp_path / "a.tif")
    with pytest.raises(sr_jax.UserError, match="band that is not transparency"):
        decoded(tmp_path / "a.tif")


def test_an_icc_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    header = struct.pack(">I4xI4s4s4s12x4s88x", 160, 2 << 24, b"mntr", b"GRAY", b"XYZ ", b"acsp")
    linear_grey = header + struct.pack(">I4sII4s4xIH2x", 1, b"kTRC", 144, 14, b"curv", 1, 256)
    colour = np.dstack([GREY, GREY.T, 255 - GREY])
    linear = GREY // 2 + 64
    lighter = 255 * (1.055 * (linear / 255) ** (1 / 2.4) - 0.055)
    for pixels, profile, shown, error in (
        (colour, srgb, colour, 0),
        (colour, b"damaged", colour, 0),
        (colour, linear_grey, colour, 0),
        (colour, swapped, colour[..., ::-1], 1),
        (linear, linear_grey, lighter, 1),
    ):
        Image.fromarray(pixels).save(file := tmp_path / "a.png", icc_profile=profile)
        channels = np.atleast_3d(pixels).shape[2]
        assert np.abs(decoded(file, channels).astype(int) - shown).max() <= error
        np.testing.assert_array_equal(decoded(file, channels, follows_tags=False), pixels)
        _, (key, *_) = picture_files.decode(file, picture_files.Reading((8, 8, 3)))
        assert key == image_key(np.atleast_3d(pixels))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_ten_bit_files_are_read_on_their_runs_scale(tmp_path, name):
    levels = np.rint(GREY * (1023 / 255)).astype(np.uint16)
    Image.fromarray(levels).save(tmp_path / name)
    (tmp_path / "a.pgm").write_bytes(b"P5 8 8 1023\n" + levels.astype(">u2").tobytes())
    info = data.DataInfo((8, 8, 1), ("a", "b"), pixel_max=1023)
    np.testing.assert_array_equal(data.read_pictures([tmp_path / name], info).squeeze(), GREY)
