"""Every entry of a folder is used or named, and what could be read in two ways is refused."""

import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from sr_jax import UserError, data
from sr_jax.data.custom.folder_tree import list_images
from tests.data.support import NAMES, X, classes, flat, load, png, put, read, refused, save

HEIC = b"\0\0\0\x18ftypheic" + bytes(40)


def twelve_bits(x):
    return np.rint(x * (4095 / 255)).astype(np.uint16)


@pytest.mark.parametrize(
    "splits",
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "test_set"),
        ("archive/Train Data", "archive/TestData"),
        ("trainset/images", "holdout/images"),
        ("train", "test", "dev"),
        ("TRAIN", "Testing", "eval"),
        ("train2017", "held-out", "val2017"),
    ],
)
def test_splits_are_known_by_their_words(tmp_path, clean, splits):
    assert load(classes(tmp_path, *splits)).info == clean(*("train", "test", "val")[: len(splits)])


def test_splits_may_lie_inside_the_classes(tmp_path, clean):
    for label, name in enumerate(NAMES):
        put(tmp_path / name / "train", label)
        put(tmp_path / name / "test", label, 10)
    assert load(tmp_path).info == clean("train", "test")
    put(tmp_path / "one/more", 1, 20)
    refused(tmp_path, "one/more", "data.exclude")


@pytest.mark.parametrize(
    "names", [("bus", "car", "train"), ("invalid", "valid"), ("freight train", "test tube")]
)
@pytest.mark.parametrize("inner", ["", "images"])
def test_a_class_may_be_named_as_a_split_is(tmp_path, names, inner):
    assert load(classes(tmp_path / "a", names=names, inner=inner)).info.classes == names
    assert (
        load(classes(tmp_path / "b", "train", "test", names=names, inner=inner)).info.classes
        == names
    )


@pytest.mark.parametrize(
    ("splits", "named", "exclude"),
    [
        (("train", "test", "val", "validation"), "val and validation", "validation"),
        (("train", "test", "val", "test_2"), "test and test_2", "test_2"),
        (("train", "test", "val", "extra"), "extra", "extra/"),
    ],
)
def test_a_folder_too_many_is_refused_until_it_is_excluded(tmp_path, clean, splits, named, exclude):
    refused(classes(tmp_path, *splits), named, "data.exclude")
    assert load(tmp_path, exclude=exclude).info == clean("train", "test", "val")


@pytest.mark.parametrize("splits", [("lernen", "pruefen"), ("fold1", "fold2", "fold3", "fold4")])
def test_folders_that_could_be_splits_or_classes_are_refused(tmp_path, splits):
    refused(classes(tmp_path, *splits), *splits, "splits", "data.labels=folders")
    assert load(tmp_path, labels="folders").info.classes == splits


def test_several_data_sets_with_splits_of_their_own_are_not_classes(tmp_path, clean):
    for fold in ("first", "second"):
        classes(tmp_path / fold, "train", "test")
    refused(tmp_path, "first", "second", "one, two, zero", "data.path")
    assert load(tmp_path, exclude="second").info == clean("train", "test")


@pytest.mark.parametrize("folder", ["train", "test", ""])
def test_loose_images_are_refused_by_name(tmp_path, clean, folder, capsys):
    put(classes(tmp_path, "train", "test") / folder, 4, count=2)
    refused(tmp_path, "004.png", "007.png", "data.exclude")
    assert load(tmp_path, strict=False).info == clean("train", "test")
    assert "007.png" in capsys.readouterr().err


@pytest.mark.parametrize("nested", ["train/val/one", "train/one/val", "train/one/a/Test"])
def test_held_out_images_inside_the_training_set_are_refused(tmp_path, nested):
    put(classes(tmp_path, "train", "test") / nested, 1, 20)
    refused(tmp_path, "may be held out")


def test_a_stray_folder_does_not_make_the_data_set_a_class(tmp_path):
    put(classes(tmp_path, "digits") / "previews", 4, count=2)
    refused(tmp_path, "digits has nearly all the images", "data.path")


def test_a_class_may_come_in_batches(tmp_path):
    (
        classes(tmp_path, inner="day1", names="ab"),
        classes(tmp_path, inner="day2", names="ab", change=np.transpose),
    )
    assert load(tmp_path).info.classes == ("a", "b")


def test_images_with_no_labels_are_refused(tmp_path):
    flat(tmp_path / "a/train_images"), flat(tmp_path / "a/test_images", 10)
    refused(tmp_path / "a", "no labels", "data.labels")
    flat(classes(tmp_path / "b", "train") / "test", 10)
    refused(tmp_path / "b", "test has no class folders", "data.exclude")
    flat(classes(tmp_path / "c") / "test", 10)
    refused(tmp_path / "c", "could be a class, or held-out images")
    flat(tmp_path / "d/images"), (tmp_path / "d/truth.csv").touch()
    refused(tmp_path / "d", f"data.labels={tmp_path / 'd/truth.csv'}")


def test_held_out_images_beside_the_path_are_pointed_out(tmp_path, capsys):
    load(classes(tmp_path, "train", "test") / "train")
    assert f"{tmp_path / 'test'} is not used" in capsys.readouterr().err


def test_a_dead_link_is_refused(tmp_path):
    (classes(tmp_path) / "three").symlink_to("../unmounted")
    refused(tmp_path, "three is a link to ../unmounted")


@pytest.mark.parametrize(
    ("link", "target"), [("zero/up", ".."), ("zero/up", "../one"), ("zero/up", "/"), ("up", ".")]
)
def test_a_link_brings_no_image_in_twice(tmp_path, clean, link, target, capsys):
    (classes(tmp_path) / link).symlink_to(target)
    assert load(tmp_path).info == clean()
    assert f"Leaving out {link}: a link" in capsys.readouterr().err
    assert len(list_images(tmp_path)) == 30


def test_classes_may_be_links(tmp_path, clean):
    (tmp_path / "set").mkdir()
    for name in NAMES:
        (tmp_path / "set" / name).symlink_to(classes(tmp_path / "store") / name)
    assert load(tmp_path / "set").info == clean()


def test_masks_beside_images_are_refused_until_they_are_excluded(tmp_path, clean, capsys):
    (
        classes(tmp_path, inner="images"),
        classes(tmp_path, inner="masks", change=lambda x: (x > 99) * np.uint8(255)),
    )
    refused(tmp_path, "30 in masks/", "data.exclude=masks")
    assert (
        len(read(tmp_path, labels="folders")[1].labels)
        == len(read(tmp_path, earlier_release=True)[1].labels)
        == 60
    )
    assert "30 in images/" in capsys.readouterr().err
    assert (
        load(tmp_path, exclude="masks").info
        == load(tmp_path, exclude="*/masks/*.png").info
        == clean()
    )
    refused(tmp_path, "data.exclude=mask would have no effect", exclude="mask")


def test_masks_in_other_places(tmp_path, clean):
    refused(
        classes(classes(tmp_path / "a"), suffix="_mask.png"),
        "30 files are named as annotations are",
        "*_mask.*",
    )
    assert load(tmp_path / "a", exclude="*_mask.png").info == clean()
    refused(classes(tmp_path / "b", "images", "masks"), "annotations", "data.exclude")
    assert load(tmp_path / "b", exclude="masks").info == clean()


@pytest.mark.parametrize(
    ("suffix", "change", "white"),
    [
        (".tif", twelve_bits, 4095),
        (".png", twelve_bits, 4095),
        (".tif", lambda x: x.astype(np.float32), 255),
        (".tif", lambda x: x.astype(np.int32), 255),
    ],
)
def test_an_unclear_scale_needs_pixel_max(tmp_path, clean, suffix, change, white):
    refused(classes(tmp_path, "train", "test", suffix=suffix, change=change), "data.pixel_max")
    refused(tmp_path, "data.pixel_max", pixel_max=white - 1)
    dataset = load(tmp_path, pixel_max=white)
    assert dataset.info == clean("train", "test")
    first = data.read_pictures([tmp_path / f"test/one/031{suffix}"], dataset.info)
    np.testing.assert_array_equal(first[0], read(tmp_path, pixel_max=white)[1].images[30])


def test_few_levels_in_eight_bits(tmp_path, clean, capsys):
    load(classes(tmp_path, change=lambda x: np.rint(x * (16 / 255)).astype(np.uint8)))
    assert "brightest training pixel is 16 of 255" in capsys.readouterr().err
    assert load(tmp_path, pixel_max=16).info == clean()
    refused(tmp_path, "more than data.pixel_max=15", pixel_max=15)
    refused(tmp_path, "data.pixel_max=4095 would have no effect", pixel_max=4095)


def raw_png(width, height, bits, colour, rows):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def test_twelve_bit_colour_is_not_read_as_sixteen_levels(tmp_path):
    for index in range(6):
        rows = b"".join(
            b"\0" + row.repeat(3).astype(">u2").tobytes() for row in twelve_bits(X[index])
        )
        (tmp_path / NAMES[index % 2]).mkdir(exist_ok=True)
        (tmp_path / NAMES[index % 2] / f"{index}.png").write_bytes(raw_png(8, 8, 16, 2, rows))
    refused(tmp_path, "scale is unclear")
    refused(tmp_path, "16-bit colour", pixel_max=4095)


def test_white_on_a_transparent_ground_is_refused(tmp_path):
    classes(tmp_path, change=lambda x: np.dstack([np.full_like(x, 255)] * 3 + [x]))
    refused(tmp_path, "is blank", "transparency")


def test_suspect_images_are_warned_of(tmp_path, capsys):
    load(classes(tmp_path / "clean", "train", "test"))
    assert "warning" not in capsys.readouterr().err
    refused(
        classes(tmp_path / "alike", change=lambda x: np.full_like(x, 99)),
        "Too few different images",
        labels="folders",
    )
    shutil.copy(tmp_path / "clean/train/one/001.png", tmp_path / "clean/train/two")
    load(tmp_path / "clean")
    assert (
        "warning: 2 training images are the same as an image of another class"
        in capsys.readouterr().err
    )


def test_all_broken_files_are_named_at_once_with_their_causes(tmp_path):
    classes(tmp_path, "train", "test")
    broken = {
        "train/zero/empty.jpg": (b"", "it is empty"),
        "train/one/phone.jpg": (HEIC, "HEIC"),
        "train/one/page.png": (b"<!DOCTYPE html><p>404", "web page"),
        "train/two/lfs.png": (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        "train/two/huge.png": (
            raw_png(10**5, 10**5, 8, 0, bytes(99)),
            "more pixels than the limit",
        ),
        "test/two/cut.png": (png(X[0])[:60], "truncated"),
    }
    for name, (content, _) in broken.items():
        (tmp_path / name).write_bytes(content)
    lines = refused(tmp_path).splitlines()
    assert [
        sum(name in line and cause in line for line in lines) for name, (_, cause) in broken.items()
    ] == [1] * 6


def test_images_in_a_format_that_is_not_read(tmp_path, clean, capsys):
    (classes(tmp_path) / "one/IMG_1.HEIC").write_bytes(HEIC)
    os.mkfifo(tmp_path / "two/pipe.png")
    assert load(tmp_path).info == clean()
    said = capsys.readouterr().err
    assert "one/IMG_1.HEIC: a HEIC image" in said
    assert "two/pipe.png: not a regular file" in said
    (tmp_path / "three").mkdir()
    (tmp_path / "three/IMG_2.heic").write_bytes(HEIC)
    refused(tmp_path, "three has no images that can be read", "HEIC", "Convert")


def test_a_stack_of_pages_is_refused_in_training_and_in_predictions(tmp_path, clean):
    stack = classes(tmp_path) / "one/stack.tif"
    save(stack, X[500], append_images=[Image.fromarray(X[1])])
    refused(tmp_path, "one/stack.tif is a stack", "data.exclude")
    assert load(tmp_path, exclude="stack.tif").info == clean()
    with pytest.raises(UserError, match=r"stack\.tif is a stack"):
        data.read_pictures([stack], clean())


def test_a_smaller_second_page_is_only_a_preview(tmp_path, clean):
    save(tmp_path / "a.tif", X[0], append_images=[Image.fromarray(X[0, ::2, ::2])])
    np.testing.assert_array_equal(
        data.read_pictures([tmp_path / "a.tif"], clean())[0, ..., 0], X[0]
    )


def test_very_many_other_files_are_counted_by_kind(tmp_path, capsys):
    classes(tmp_path, count=3)
    for index in range(50):
        (tmp_path / f"one/{index}.xml").touch()
    (tmp_path / "LICENSE").touch()
    load(tmp_path)
    assert "Leaving out 51 entries (LICENSE, 50 of one/*.xml)" in capsys.readouterr().err


@pytest.mark.parametrize(
    "field", [{"layout": "channels_last"}, {"test_fraction": 0.3}, {"validation_fraction": 0.3}]
)
def test_an_idle_field_is_refused_for_new_runs_only(tmp_path, clean, field):
    refused(
        classes(tmp_path, "train", "test", "val"),
        f"data.{next(iter(field))}",
        "no effect",
        **field,
    )
    assert load(tmp_path, strict=False, **field).info == clean("train", "test", "val")


def test_the_summary_counts_each_class_and_split(tmp_path):
    put(classes(tmp_path, "train", "test") / "train/two", 2, 20, count=5)
    lines = [
        line.split()
        for line in data.summary(load(tmp_path, validation_fraction=0)).splitlines()[1:]
    ]
    expected = ["class train test", "one 10 10", "two 15 10", "zero 10 10", "all 35 30"]
    assert lines == [line.split() for line in expected]


def test_a_holdout_beside_a_test_set_is_refused_with_both_readings(tmp_path):
    refused(classes(tmp_path, "train", "test", "holdout"), "choosing the epoch", "final test")
    assert read(tmp_path, earlier_release=True)[1].splits.tolist().count("validation") == 30


def test_lists_of_files_are_followed_or_refused(tmp_path, clean):
    classes(tmp_path, "images"), (tmp_path / "meta").mkdir()
    for label, name in enumerate(NAMES):
        put(tmp_path / "images" / name, label, 10)
    for split, numbers in (("train", range(30)), ("test", range(30, 60))):
        (tmp_path / f"meta/{split}.txt").write_text(
            "".join(f"{NAMES[n % 3]}/{n:03}\n" for n in numbers)
        )
    (tmp_path / "test_notes.txt").write_text("We test on 030 and others.")
    assert "test_notes" not in refused(tmp_path, "meta/test.txt", "data.labels=", "data.exclude")
    assert load(tmp_path, labels="meta/train.txt,meta/test.txt").info == clean("train", "test")
    for fields in ({"exclude": "meta"}, {"earlier_release": True}):
        assert set(read(tmp_path, **fields)[1].splits) == {"train"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file,stage\none/001.png,train\ntwo/002.png,test"),
        ("train_test_split.txt", "1 0\n2 1"),
    ],
)
def test_other_files_that_give_the_splits_are_not_ignored(tmp_path, name, content):
    (classes(tmp_path) / name).write_text(content)
    refused(tmp_path, name, "which images are held out")


def test_the_validation_folder_of_tiny_imagenet(tmp_path, clean):
    classes(tmp_path, "train", inner="images")
    rows = flat(tmp_path / "val/images", 10)
    (tmp_path / "val/val_annotations.txt").write_text(
        "".join(f"{file}\t{name}\t0\t7\n" for file, name in rows)
    )
    refused(tmp_path, "no class folders", "val_annotations.txt", "data.exclude=val")
    found = data.load_test_set(
        tmp_path / "val", clean(), labels="val_annotations.txt", label_column="2"
    )
    assert [clean().classes[label] for label in found.labels[:3]] == ["one", "two", "zero"]


def test_a_folder_of_unlabelled_images_is_not_a_class(tmp_path):
    refused(classes(tmp_path, names=("cat", "dog", "Unlabeled")), "data.exclude=Unlabeled")


def test_groups_are_found_in_the_paths(tmp_path):
    groups = read(classes(tmp_path), groups=r"/0(\d)\d")[1].groups
    assert groups.tolist() == [
        str((3 * turn + label) // 10) for turn in range(10) for label in (1, 2, 0)
    ]
    refused(tmp_path, "no group to 10 image(s)", "two/020.png", groups=r"/0([01])")
    refused(tmp_path, "regular expression with a group", groups="patient")
    refused(tmp_path, "regular expression", groups="(")
    refused(tmp_path, "data.label_column=kind would have no effect", label_column="kind")
