"""Whoever follows the advice in the refusal of a layout gets the data.

Each fault spoils a seeded random set, and returns the ways to follow its refusal. A way takes the
message, does what it says, and returns the fields that it says to set.
"""

import dataclasses
import random
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.support import photographs, refused, save
from tests.data.test_random_trees import SPLITS, contents

CLASSES = ["cat", "Dog", "café", "a b", "[x]", "猫", "it's"]
PICTURES = photographs(60, side=8)
SPARE = PICTURES[-6:]


@dataclasses.dataclass
class Tree:
    """`homes` has each split's folder, and `files` has each image's split, class and pixels."""

    chance: random.Random
    root: Path
    homes: dict
    files: dict

    def name(self, path):
        return path.relative_to(self.root).as_posix()

    def class_folder(self):
        """One of the training set's."""
        return self.chance.choice([x.parent for x in self.files if self.files[x][0] == "train"])

    def flatten(self, split):
        """Takes a split's images out of their class folders. Returns the lines of their table."""
        lines = ["file,label"]
        for file, (its_split, name, _) in self.files.items():
            if its_split == split:
                file.rename(self.homes[split] / file.name)
                lines.append(f"{file.name},{name}")
        return lines


def random_tree(root, chance, splits):
    root /= chance.choice(["data", "my data", "data [v2]"])
    homes = {split: root / chance.choice(SPLITS[split]) for split in splits} or {"train": root}
    names = chance.sample(CLASSES, chance.randint(2, 4))
    places = [(split, name) for split in homes for name in names for _ in range(4)]
    files = {}
    for index, (split, name) in enumerate(places):
        save(file := homes[split] / name / f"img{index:02}.png", PICTURES[index])
        files[file] = (split, name, PICTURES[index])
    return Tree(chance, root, homes, files)


def pasting(field):
    """Copies the value that the message gives a field, as a shell would take it."""

    def follow(message):
        texts = re.findall(rf"data\.{field}=(.+?)[.?](?:\s|$)", message)
        (value,) = shlex.split(texts[0])
        return {field: value}

    return follow


def excluding(*names):
    def follow(message):
        assert all(part in message for part in ("data.exclude", *names))
        return {"exclude": ",".join(names)}

    return follow


def doing(words, action=None, **fields):
    def follow(message):
        assert words in message
        if action:
            action()
        return fields

    return follow


def mask(pixels):
    return (pixels[..., 0] > 128) * np.uint8(255)


FAULTS = []


def fault(*splits):
    """Registers a fault of a set with these splits, or of an unsplit one."""
    return lambda function: FAULTS.append(pytest.param(function, splits, id=function.__name__))


@fault("train", "test")
def masks_in_folders(tree):
    folder = tree.chance.choice(["masks", "lung masks", "outlines [v1]", "Umrisse"])
    for file, (*_, pixels) in tree.files.items():
        save(file.parent / folder / file.name, mask(pixels))
    return [pasting("exclude")]


@fault()
def masks_beside_their_images(tree):
    ending = tree.chance.choice(["_mask.png", " (outline).png", "-m.png", ".gif"])
    for file, (*_, pixels) in tree.files.items():
        save(file.with_name(file.stem + ending), mask(pixels))
    return [pasting("exclude")]


@fault()
def a_folder_of_copies(tree):
    folder = tree.root / tree.chance.choice(["all", "backup [old]", "all of them"])
    for file, (*_, pixels) in tree.files.items():
        save(folder / file.name, pixels)
    return [pasting("exclude")]


@fault("train", "test")
def an_unlabelled_class(tree):
    save(tree.homes["train"] / "unlabelled/x.png", SPARE[0])
    return [pasting("exclude")]


@fault()
def a_table_of_other_labels(tree):
    lines = [f"{tree.name(file)},kind{row % 2}" for row, file in enumerate(tree.files)]
    table = tree.root / tree.chance.choice(["kinds.csv", "my kinds.csv", "kinds [2].csv"])
    table.write_text("\n".join(["file,label", *lines]), "utf-8")
    return [pasting("exclude")]


@fault()
def a_table_and_no_folders(tree):
    table = tree.root / tree.chance.choice(["truth.csv", "my labels.csv"])
    table.write_text("\n".join(tree.flatten("train")), "utf-8")
    return [pasting("labels")]


@fault("train", "test")
def a_table_for_each_split(tree):
    for split in tree.homes:
        (tree.root / f"{split}.csv").write_text("\n".join(tree.flatten(split)), "utf-8")
    return [pasting("labels")]


@fault("train", "validation")
def a_table_for_one_split(tree):
    lines = tree.flatten("validation")[1:]
    (tree.homes["validation"] / "annotations.txt").write_text("\n".join(lines), "utf-8")
    return [pasting("labels")]


@fault("train", "validation")
def a_test_set_without_labels(tree):
    folder = tree.root / tree.chance.choice(SPLITS["test"])
    for index, pixels in enumerate(SPARE):
        save(folder / f"x{index}.png", pixels)
    return [pasting("exclude")]


@fault("train", "test")
def a_folder_beside_the_splits(tree):
    save(tree.root / "extra" / tree.class_folder().name / "x.png", SPARE[0])
    return [excluding("extra")]


@fault("train", "test")
def an_empty_split(tree):
    (tree.root / "val").mkdir()
    return [excluding("val")]


@fault("train", "test")
def two_training_sets(tree):
    save(tree.root / "trn" / tree.class_folder().name / "x.png", SPARE[0])
    return [excluding("trn")]


@fault("train", "test", "validation")
def a_holdout_beside_a_test_set(tree):
    top = tree.root / tree.homes["validation"].relative_to(tree.root).parts[0]
    holdout = top.rename(tree.root / "holdout")
    return [doing("rename it to val", lambda: holdout.rename(tree.root / "val"))]


@fault("train", "test")
def a_loose_image(tree):
    save(loose := tree.chance.choice([tree.root, *tree.homes.values()]) / "x.png", SPARE[0])
    return [excluding(tree.name(loose))]


@fault("train", "test")
def an_image_that_slipped_out_of_its_class(tree):
    file = tree.chance.choice(list(tree.files))
    loose = file.rename(file.parent.parent / file.name)
    return [doing("Move them into a class's folder", lambda: loose.rename(file))]


@fault("train", "test")
def held_out_images_in_the_training_set(tree):
    save((folder := tree.class_folder() / "val") / "x.png", SPARE[0])
    return [excluding(tree.name(folder))]


@fault("train", "test")
def a_class_that_only_the_test_set_has(tree):
    save((folder := tree.homes["test"] / "bird") / "x.png", SPARE[0])
    return [doing("leave them out", exclude="bird"), doing("bird", lambda: shutil.rmtree(folder))]


@fault()
def a_dead_link(tree):
    (link := tree.class_folder() / "more").symlink_to("unmounted")
    return [excluding(tree.name(link)), doing("restore it", (link.parent / "unmounted").mkdir)]


@fault()
def previews_beside_the_set(tree):
    inner, tree.root = tree.root, tree.root.parent
    save(tree.root / tree.chance.choice(["previews", "docs/pictures"]) / "x.png", SPARE[0])
    return [doing(f"{inner} has nearly all the images", path=inner)]


@fault("train", "test")
def splits_in_another_language(tree):
    moved = {}
    for (split, home), name in zip(tree.homes.items(), ("lernen", "pruefen"), strict=True):
        moved[split] = home.rename(tree.root / name)
        if home.parent != tree.root:
            home.parent.rmdir()

    def rename():
        for split, folder in moved.items():
            folder.rename(tree.root / split)

    return [doing("rename them to train, val and test", rename)]


@fault("train", "test")
def lists_that_give_the_splits(tree):
    lists = {split: [] for split in tree.homes}
    for file, (split, name, pixels) in tree.files.items():
        save(tree.root / "images" / name / file.name, pixels)
        lists[split].append(f"{name}/{file.name}")
        file.unlink()
    for split, lines in lists.items():
        shutil.rmtree(tree.root / tree.homes[split].relative_to(tree.root).parts[0])
        (tree.root / f"{split}.txt").write_text("\n".join(lines), "utf-8")
    return [pasting("labels")]


@fault()
def arrays_beside_the_images(tree):
    np.savez(tree.root / "all.npz", images=SPARE, labels=[0, 1] * 3)
    return [excluding("all.npz")]


@fault()
def a_class_that_is_named_as_a_split(tree):
    old = tree.class_folder()
    old.rename(tree.root / "test")
    for file, (split, _, pixels) in tree.files.items():
        if file.parent == old:
            tree.files[file] = (split, "test", pixels)
    return [pasting("labels")]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("spoil", "splits"), FAULTS)
def test_following_the_advice_gives_the_data(tmp_path, spoil, splits, seed):
    tree = random_tree(tmp_path, random.Random(seed), splits)
    ways = spoil(tree)
    fields = ways[seed % len(ways)](refused(tree.root))
    expected = {pixels.tobytes(): (split, name) for split, name, pixels in tree.files.values()}
    assert contents(**{"path": tree.root, **fields}) == expected
