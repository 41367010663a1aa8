"""Seeded random folders: each file is used or named, and equivalent layouts give the same data."""

import random
import re
import shutil
import unicodedata

import pytest

from tests import formats
from tests.data.support import png, read, refused, save

SEEDS = range(25)
STRAY, NEW = formats.pixels(4, 4, seed=1000), "stray_folder"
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


def random_tree(root, chance):
    """Lays out a random set. Returns its contents, its fields, and each folder's role.

    A role is the (split, class) of the folder's images. The class is `NEW` where a folder within it
    would be one more class. The role is None where no image may lie.
    """
    images, kind = random_set(chance), chance.choice(["splits", "splits", "classes", "table"])
    paths, fields = lay_out(root, images, chance, kind)
    expected, roles = {}, {}
    for (split, name, _, pixels), path in zip(images, paths, strict=True):
        expected[pixels.tobytes()] = place = (split or "train", name)
        folders = [folder for folder in path.parents if folder.is_relative_to(root)]
        depth = 0 if kind == "table" else 2 if folders[0].name == "images" else 1
        roles |= dict.fromkeys(folders) | dict.fromkeys(folders[:depth], place)
        if kind != "table" and (split is None or (kind, split) == ("splits", "train")):
            roles[folders[depth]] = ("train", NEW)
    return expected, fields, roles


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_no_image_is_named_and_changes_nothing(tmp_path, seed, capsys):
    chance = random.Random(seed)
    expected, fields, roles = random_tree(tmp_path, chance)
    files = ["stray.txt", ".stray.png", "stray", "stray.heic"]
    links = {"stray_up": "..", "stray_up.png": ".", "stray.md": "nowhere"}
    for name in files:
        (chance.choice(sorted(roles)) / name).write_bytes(png(STRAY))
    for name, target in links.items():
        (chance.choice(sorted(roles)) / name).symlink_to(target)
    assert contents(tmp_path, **fields) == expected
    named = re.findall(r"\.?stray[\w.]*", capsys.readouterr().err)
    assert sorted(named) == sorted([*files, *links])


@pytest.mark.parametrize("seed", SEEDS)
def test_an_empty_image_or_a_dead_link_is_refused_wherever_it_lies(tmp_path, seed):
    chance = random.Random(seed)
    expected, fields, roles = random_tree(tmp_path, chance)
    stray = chance.choice(sorted(roles)) / "stray.jpg"
    for make in (stray.touch, lambda: stray.symlink_to("nowhere")):
        make()
        refused(tmp_path, "stray.jpg", **fields)
        assert contents(tmp_path, exclude="stray.jpg", **fields) == expected
        stray.unlink()


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_an_image_is_used_where_it_has_a_class_and_refused_elsewhere(tmp_path, seed):
    chance = random.Random(seed)
    expected, fields, roles = random_tree(tmp_path, chance)
    for folder, role in roles.items():
        name = chance.choice(["stray.png", f"{NEW}/x.png", f"{NEW}/a/x.png"])
        save(folder / name, STRAY)
        if role and (role[1] != NEW or "/" in name):
            assert contents(tmp_path, **fields) == {**expected, STRAY.tobytes(): role}
        else:
            refused(tmp_path, "stray", **fields)
            assert contents(tmp_path, exclude="stray*", **fields) == expected
        (folder / name).unlink()
        shutil.rmtree(folder / NEW, ignore_errors=True)
