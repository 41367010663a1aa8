"""Seeded random folders: each file is used or named, and equivalent layouts give the same data."""

import random
import unicodedata

import pytest

import sr_jax
from tests import formats
from tests.data.support import png, read

SEEDS = range(25)
CLASSES = ["cat", "Dog", "train", "café", "a b", "[x]", "猫", "10", "2", "test tube"]
SPLITS = {
    "train": ["train", "Training", "train_set", "seg_train/seg_train", "TrainData"],
    "test": ["test", "TEST", "test_set", "seg_test/seg_test", "testing images"],
    "validation": ["val", "dev", "Validation", "valid_set"],
}


def random_set(chance):
    """(split, class, file name, pixels) of distinct images.

    The split is None if there is only one.
    """
    names = chance.sample(CLASSES, chance.randint(2, 4))
    splits = chance.choice(
        [[None], ["train", "test"], ["train", "test", "validation"], ["train", "validation"]]
    )
    places = [
        (split, name) for split in splits for name in names for _ in range(chance.randint(2, 4))
    ]
    return [
        (*place, f"img{i:03}.png", formats.pixels(4, 4, seed=i)) for i, place in enumerate(places)
    ]


def lay_out(root, images, chance, kind):
    """Writes the set in one of its equivalent forms.

    Returns each image's path, and the fields that it needs.
    """
    spelt = {None: "", **{split: chance.choice(names) for split, names in SPLITS.items()}}
    top = root / chance.choice(["", "archive", "archive/my data"])
    form, inner = chance.choice(["NFC", "NFD"]), chance.choice(["", "images"])
    paths, lines = [], ["file,label" + ",split" * (images[0][0] is not None)]
    for split, name, file, pixels in images:
        folder = unicodedata.normalize(form, name)
        parts = {
            "splits": (spelt[split], folder, inner),
            "classes": (folder, split or ""),
            "table": (inner,),
        }[kind]
        paths.append(top.joinpath(*parts, file))
        lines.append(",".join(filter(None, (file, folder, split))))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        paths[-1].write_bytes(png(pixels))
    if kind == "table":
        (root / "labels.csv").write_text(
            "\n".join([lines[0], *chance.sample(lines[1:], len(images))]), "utf-8"
        )
    return paths, {"labels": "labels.csv"} if kind == "table" else {}


def contents(path, **fields):
    """Each image's split and class, in the order of the table."""
    classes, table = read(path, **fields)
    return {
        image.tobytes(): (split, classes[label])
        for image, label, split in zip(*table[:3], strict=True)
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_equivalent_layouts_give_the_same_data(tmp_path, seed):
    chance = random.Random(seed)
    images, datasets = random_set(chance), []
    for index, kind in enumerate(("splits", "splits", "classes", "table")):
        _, fields = lay_out(tmp_path / str(index), images, chance, kind)
        datasets.append(contents(tmp_path / str(index), **fields))
    assert all(list(other.items()) == list(datasets[0].items()) for other in datasets)
    found = datasets[0]
    for split, name, _, pixels in images:
        assert found[pixels.tobytes()] == (split or "train", name)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_file_is_used_or_named(tmp_path, seed, capsys):
    chance = random.Random(seed)
    images = random_set(chance)
    paths, fields = lay_out(
        tmp_path, images, chance, chance.choice(["splits", "splits", "classes", "table"])
    )
    folders = sorted(
        {folder for path in paths for folder in path.parents if folder.is_relative_to(tmp_path)}
    )
    strays = {}
    for index in range(chance.randint(1, 4)):
        pixels = formats.pixels(4, 4, seed=1000 + index)
        name = chance.choice(
            ["{}.png", "{}.txt", ".{}.png", "{}", "{}.heic", "{}/x.png", "{}/a/x.png", "{}.jpg"]
        )
        path = chance.choice(folders) / name.format(f"stray{index}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if chance.random() < 0.2:
            path.symlink_to(chance.choice(["nowhere", ".."]))
        else:
            path.write_bytes(b"" if path.suffix == ".jpg" else png(pixels))
        strays[f"stray{index}"] = pixels.tobytes()
    try:
        found = contents(tmp_path, **fields)
    except sr_jax.UserError as error:
        assert "stray" in str(error)
        found, strays = contents(tmp_path, exclude="*stray*", **fields), dict.fromkeys(strays)
    said = capsys.readouterr().err
    assert all(pixels in found or name in said for name, pixels in strays.items())
    for split, name, _, pixels in images:
        assert found[pixels.tobytes()] == (split or "train", name)
    assert len(found) - len(images) == sum(pixels in found for pixels in strays.values())
