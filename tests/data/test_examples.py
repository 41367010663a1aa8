"""Masks, copies of the set and tables of labels are neither swallowed nor ignored."""

import dataclasses
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sr_jax import UserError, data
from tests.data.support import (
    NAMES,
    X,
    Y,
    classes,
    flat,
    load,
    png,
    put,
    read,
    refused,
    rows_of,
    save,
)


def mask(pixels):
    return (pixels > 99) * np.uint8(255)


@pytest.mark.parametrize(
    ("where", "pattern"),
    [
        ({"inner": "lung masks"}, "lung masks"),
        ({"inner": "Umrisse"}, "Umrisse"),
        ({"suffix": "_outline.png"}, "*_outline.*"),
        ({"suffix": ".bmp"}, "*.bmp"),
    ],
    ids=str,
)
def test_masks_under_any_name_are_refused_until_they_are_excluded(tmp_path, clean, where, pattern):
    classes(classes(tmp_path), change=mask, **where)
    refused(tmp_path, "30 images look like masks", "data.exclude=", pattern)
    assert load(tmp_path, exclude=pattern).info == clean()
    assert len(read(tmp_path, labels="folders")[1].labels) == 60


def test_a_folder_of_masks_is_not_a_class(tmp_path, clean):
    classes(tmp_path)
    for label in range(3):
        put(tmp_path / "outlines", label, change=mask)
    refused(tmp_path, "look like masks", "data.exclude=outlines")
    assert load(tmp_path, exclude="outlines").info == clean()


def test_a_class_or_a_set_of_drawings_is_read(tmp_path):
    put(classes(tmp_path / "one") / "drawings", 3, change=mask)
    assert load(tmp_path / "one").info.classes == ("drawings", "one", "two", "zero")
    assert load(classes(tmp_path / "all", change=mask)).info.classes == ("one", "two", "zero")


@pytest.mark.parametrize(
    "change", [np.asarray, lambda x: np.uint8(0.9 * x)], ids=["same", "darker"]
)
def test_a_folder_of_copies_is_not_a_class(tmp_path, clean, change):
    classes(tmp_path)
    for label in range(3):
        put(tmp_path / "everything", label, change=change)
    refused(tmp_path, "copies of images in other classes", "data.exclude=everything")
    assert load(tmp_path, exclude="everything").info == clean()


def test_a_common_class_may_have_a_folder_for_each_patient(tmp_path):
    for patient in range(10):
        label = int(patient >= 8)
        put(tmp_path / f"{('common', 'rare')[label]}/p{patient}", label, 3 * patient, count=3)
    names, table = read(tmp_path)
    assert (names, np.bincount(table.labels).tolist()) == (("common", "rare"), [24, 6])


def write_table(file, records):
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), file)
    elif file.suffix == ".jsonl":
        file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    else:
        lines = [records[0], *(record.values() for record in records)]
        file.write_text("".join(f"{','.join(map(str, line))}\n" for line in lines))


def in_parts(root):
    """Thirty digits in two folders that are not their classes. Returns a table's records."""
    rows = np.flatnonzero(Y < 3)[:30].tolist()
    for row in rows:
        save(root / f"part{row % 2}/{row}.png", X[row])
    return [{"file_name": f"part{row % 2}/{row}.png", "label": NAMES[Y[row]]} for row in rows]


DIGITS = {(row, NAMES[Y[row]], "train") for row in np.flatnonzero(Y < 3)[:30].tolist()}


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_the_table_of_a_hub_outranks_folders_that_are_only_parts(tmp_path, name):
    write_table(tmp_path / "train" / name, in_parts(tmp_path / "train"))
    assert rows_of(tmp_path) == DIGITS
    assert read(tmp_path, earlier_release=True)[0] == ("part0", "part1")


@pytest.mark.parametrize("name", ["truth.csv", "notes/truth.jsonl"])
def test_any_other_table_of_labels_is_named(tmp_path, name):
    (tmp_path / "notes").mkdir()
    write_table(tmp_path / name, in_parts(tmp_path))
    refused(tmp_path, f"data.labels={name}", f"data.exclude={name}")
    assert rows_of(tmp_path, labels=name) == DIGITS
    assert read(tmp_path, exclude=name)[0] == ("part0", "part1")


@pytest.mark.parametrize("header", ["note", "?", "#"])
def test_a_hubs_column_that_nobody_asked_for_does_not_replace_the_folders(tmp_path, header):
    files = sorted(classes(tmp_path).rglob("*.png"))
    records = [
        {"file_name": file.relative_to(tmp_path), header: "ab"[number % 2]}
        for number, file in enumerate(files)
    ]
    write_table(tmp_path / "metadata.csv", records)
    refused(tmp_path, "data.labels=metadata.csv", "data.exclude=metadata.csv")


@pytest.mark.parametrize("name", ["metadata.csv", "truth.csv"])
def test_a_table_that_agrees_with_the_folders_changes_nothing(tmp_path, clean, name):
    files = sorted(classes(tmp_path).rglob("*.png"))
    records = [
        {"file_name": file.relative_to(tmp_path), "label": NAMES.index(file.parent.name)}
        for file in files
    ]
    write_table(tmp_path / name, records)
    assert load(tmp_path).info == clean()


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_each_split_has_a_table_whose_names_are_relative_to_it(tmp_path, name):
    """Both splits have a 0.png, a 1.png and so on."""
    rows = np.flatnonzero(Y < 3).tolist()
    splits = {"train": rows[:20], "test": rows[20:30]}
    for split, some in splits.items():
        records = []
        for number, row in enumerate(some):
            save(tmp_path / f"{split}/{number}.png", X[row])
            records.append({"file_name": f"{number}.png", "label": NAMES[Y[row]]})
        write_table(tmp_path / split / name, records)
    expected = {(row, NAMES[Y[row]], split) for split, some in splits.items() for row in some}
    assert rows_of(tmp_path) == expected
    assert rows_of(tmp_path, labels=f"train/{name},test/{name}") == expected


def test_a_download_from_roboflow(tmp_path, clean):
    for number, split in enumerate(("train", "test", "valid")):
        records = [
            {"filename": file, **{f" {name}": f" {int(name == label)}" for name in NAMES}}
            for file, label in flat(tmp_path / split, 10 * number)
        ]
        write_table(tmp_path / split / "_classes.csv", records)
    (tmp_path / "README.roboflow.txt").write_text("The set has train, valid and test images.")
    assert load(tmp_path).info == clean("train", "test", "val")


def test_class_folders_for_one_split_and_a_table_for_another(tmp_path, clean):
    classes(tmp_path, "train", inner="images")
    rows = flat(tmp_path / "val/images", 10)
    lines = (f"{file}\t{name}\t{row % 4}\t{row % 7}\n" for row, (file, name) in enumerate(rows))
    (tmp_path / "val/val_annotations.txt").write_text("".join(lines))
    fields = {"labels": "val/val_annotations.txt", "label_column": "2"}
    assert load(tmp_path, **fields).info == clean("train", "val")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"file_name": "000.png", "label": ', "Line 1 of"),
        ('["000.png", "zero"]', "not an object"),
        ('{"file_name": "000.png"}', "no label on line 1"),
        ('{"file_name": "000.png", "label": null}', "no label on line 1"),
        ('{"file_name": "000.png", "label": ["zero", "one"]}', "several labels"),
        ('{"file_name": "000.png", "label": {"name": "zero"}}', "line 1"),
    ],
)
def test_what_is_wrong_with_json_lines_is_named(tmp_path, line, cause):
    lines = [json.dumps({"file_name": file, "label": name}) for file, name in flat(tmp_path)]
    (tmp_path / "labels.jsonl").write_text("\n".join([line, *lines[1:]]))
    refused(tmp_path, cause, labels="labels.jsonl")


def test_an_image_of_a_table_with_a_column_of_splits_is_named_by_its_row(tmp_path):
    columns = {"image": list(map(png, X[:60])), "label": Y[:60] % 3}
    table = pa.table({**columns, "split": ["train", "train", "test"] * 20})
    pq.write_table(table, tmp_path / "a.parquet")
    _, found = read(tmp_path / "a.parquet")
    np.testing.assert_array_equal(found.images[..., 0], X[found.names()])
    assert found.names()[found.splits == "test"].tolist() == list(range(2, 60, 3))


def test_twelve_bits_are_refused_for_predictions_until_white_is_given(tmp_path, clean):
    save(file := tmp_path / "a.png", np.rint(X[0] * (4095 / 255)).astype(np.uint16))
    with pytest.raises(UserError, match=r"data\.pixel_max"):
        data.read_pictures([file], clean())
    info = dataclasses.replace(clean(), pixel_max=4095)
    np.testing.assert_array_equal(data.read_pictures([file], info)[0, ..., 0], X[0])
