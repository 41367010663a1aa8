"""An .npz, IDX files and Parquet: their layouts and limits, and the formats that are not read."""

import gzip
import io
import json
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sr_jax.data import limits
from tests import formats
from tests.data.support import X, Y, classes, load, png, read, refused, rows_of

ROWS = {"train": slice(200), "test": slice(200, 260), "val": slice(260, 300)}


def save(file, keys="x_{} y_{}", splits=tuple(ROWS), labels=Y, **more):
    """`keys` names the images and the labels of each of `splits`."""
    arrays = {
        key.format(split): values[rows]
        for split, rows in zip(splits, ROWS.values(), strict=False)
        for key, values in zip(keys.split(), (X, labels), strict=True)
    }
    np.savez(file, **arrays, **more)
    return file


@pytest.mark.parametrize(
    ("keys", "splits"),
    [
        ("{}_images {}_labels", ("train", "test", "val")),
        ("x_{} y_{}", ("train", "test", "valid")),
        ("X{} Y{}", ("train", "test", "dev")),
        ("{}X {}Y", ("training", "testing", "validation")),
        ("{}_set_x {}_set_y", ("train", "holdout", "val")),
        ("x{} y{}", ("", "_test", "_val")),
    ],
)
def test_the_usual_keys_give_the_same_data(tmp_path, keys, splits):
    expected = load(save(tmp_path / "clean.npz")).info
    assert expected.examples == {"train": 200, "test": 60, "validation": 40}
    assert load(save(tmp_path / "other.npz", keys, splits, Y[:, None])).info == expected


@pytest.mark.parametrize("keys", ["images labels", "X y", "arr_0 arr_1", "faces target"])
def test_an_unsplit_file_is_split(tmp_path, keys):
    info = load(save(tmp_path / "a.npz", keys, ["train"])).info
    assert info == load(save(tmp_path / "b.npz", splits=["train"])).info
    assert (sum(info.examples.values()), info.examples["test"]) == (200, 40)


def test_one_file_for_each_split(tmp_path):
    (tmp_path / "set").mkdir()
    for split, rows in ROWS.items():
        np.savez(tmp_path / f"set/digits_{split}.npz", images=X[rows], labels=Y[rows])
    assert load(tmp_path / "set").info == load(save(tmp_path / "clean.npz")).info
    save(tmp_path / "set/other.npz")
    refused(tmp_path / "set", "several .npz files", "other.npz")


def test_every_array_is_used_or_named(tmp_path, capsys):
    load(
        save(
            tmp_path / "a.npz",
            "images labels",
            ["train"],
            data=X[:200].reshape(200, 64),
            notes=np.array({}),
        )
    )
    said = capsys.readouterr().err
    assert "Leaving out data:" in said
    assert "Leaving out notes:" in said
    refused(save(tmp_path / "b.npz", x_shifted=X[300:310]), "x_shifted", "data.exclude")
    assert load(tmp_path / "b.npz", exclude="x_shifted").info.examples["test"] == 60
    refused(save(tmp_path / "c.npz", x_valid=X[:9], y_valid=Y[:9]), "x_val and x_valid")
    refused(save(tmp_path / "d.npz", splits=["train"], x_test=X[:9]), "x_test but no labels")
    refused(save(tmp_path / "e.npz", "x y", ["train"], is_test=Y[:200] > 7), "is_test", "held out")


def test_arrays_beside_class_folders_are_two_readings(tmp_path, clean):
    np.savez(classes(tmp_path) / "statistics.npz", mean=X.mean(0), std=X.std(0))
    assert load(tmp_path).info == clean()
    save(tmp_path / "all.npz")
    refused(tmp_path, "all.npz", "image files", "data.exclude")


def test_a_sample_of_sorted_data_has_every_class(tmp_path, capsys):
    by_class = np.argsort(Y, kind="stable")
    np.savez(tmp_path / "sorted.npz", x_train=X[by_class], y_train=Y[by_class])
    splits = load(tmp_path / "sorted.npz", sample=30, validation_fraction=0).splits
    assert [np.bincount(labels).tolist() for _, labels in splits.values()] == [[3] * 10] * 2
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("pixels.csv", b"1,0,0,255\n", "reshape"),
        ("data.h5", b"\x89HDF\r\n\x1a\n", "h5py"),
        ("data.npz", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("x.npy", b"\x93NUMPY", "np.savez"),
        ("photo.heic", b"\0\0\0\x18ftypheic", "HEIC"),
        ("set.zip", b"PK\3\4", "Unpack"),
        ("set.pkl.gz", b"\x1f\x8b", "pickle"),
        ("train.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("cut.npz", b"PK\3\4", "cut short"),
    ],
)
def test_a_format_that_is_not_read_gets_its_real_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path / name, tmp_path):
        assert ("Unpack" in refused(path, name, cause)) == (cause == "Unpack")


def test_object_arrays_are_explained(tmp_path):
    assert "damaged" not in refused(
        save(tmp_path / "a.npz", labels=Y.astype(str).astype(object)), ".astype(str)"
    )


def refused_from_the_header(path, *parts, **fields):
    tracemalloc.start()
    try:
        refused(path, *parts, **fields)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["custom", "mnist"])
@pytest.mark.parametrize(
    ("rows", "cause"), [(2_600_000, "The limit is 500 times"), (40, "it has more")]
)
def test_a_gzip_bomb_is_not_unpacked(tmp_path, name, rows, cause):

    formats.write_mnist(tmp_path)
    header = gzip.compress(b"\0\0\x08\x03" + np.array([rows, 28, 28], ">u4").tobytes())
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(
        header + gzip.compress(bytes(7_840_000)) * 260
    )
    refused_from_the_header(tmp_path, "train-images", cause, name=name)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"y_train": (10**12,)}, "limit is 100,000,000"),
        ({"x_train": (200, 900, 900)}, "limit"),
        ({"y_train": (999,)}, "cut short"),
    ],
)
def test_an_npz_is_held_to_its_headers(tmp_path, shapes, cause):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for key, array in (("x_train", X[:200]), ("y_train", Y[:200])):
            header = {
                "descr": array.dtype.str,
                "fortran_order": False,
                "shape": shapes.get(key, array.shape),
            }
            np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
            archive.writestr(f"{key}.npy", stream.getvalue() + array.tobytes())
    refused_from_the_header(tmp_path / "a.npz", *shapes, cause)


def test_a_file_larger_than_the_memory_is_read_unless_its_rows_are_scattered(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", images=X, labels=Y)
    np.savez(tmp_path / "b.npz", images=np.asfortranarray(X), labels=Y)
    expected = load(tmp_path / "a.npz").info
    assert load(tmp_path / "b.npz").info == expected
    monkeypatch.setattr(limits.memory, "on_host", lambda: 20_000)
    monkeypatch.setattr(limits.read_blocks, "__defaults__", (1000,))
    assert load(tmp_path / "a.npz").info == expected
    refused(tmp_path / "b.npz", "images", "free memory")


def test_idx_files_are_all_accounted_for(tmp_path, capsys):
    images, labels = formats.write_mnist(tmp_path / "MNIST/raw")
    (tmp_path / "MNIST/raw/train-images-idx3-ubyte").write_bytes(formats.idx(images[:40]))
    (tmp_path / "MNIST/raw/valid-images-idx3-ubyte").write_bytes(formats.idx(255 - images[:7]))
    refused(tmp_path, "none for the validation labels")
    (tmp_path / "MNIST/raw/valid-labels-idx1-ubyte").write_bytes(formats.idx(labels[:7]))
    assert load(tmp_path).info.examples == {"train": 40, "test": 10, "validation": 7}
    assert "Leaving out MNIST/raw/train-images-idx3-ubyte.gz" in capsys.readouterr().err
    formats.write_mnist(tmp_path / "FashionMNIST/raw", seed=1)
    refused(tmp_path, "several data sets")


def parquet(file, rows, names=None, image="image", **columns):
    columns = {
        image: [{"bytes": png(x), "path": None} for x in X[rows]],
        **(columns or {"label": Y[rows]}),
    }
    features = {key: {"names": names, "_type": "ClassLabel"} for key in columns if key != image}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), file, row_group_size=70)


@pytest.mark.parametrize(
    "files",
    [
        (
            "train-00000-of-00002",
            "train-00001-of-00002",
            "test-00000-of-00001",
            "validation-00000-of-00001",
        ),
        (
            "data/train-00000-of-00002-3fa9",
            "data/train-00001-of-00002-b2c1",
            "data/test",
            "data/valid",
        ),
        (
            "default/train/0000",
            "default/train/0001",
            "default/test/0000",
            "default/validation/0000",
        ),
    ],
)
def test_parquet_gives_the_data_of_its_arrays(tmp_path, files):
    for name, rows in zip(
        files, (slice(90), slice(90, 200), ROWS["test"], ROWS["val"]), strict=True
    ):
        parquet(tmp_path / f"hub/{name}.parquet", rows)
    (tmp_path / "hub/README.md").write_text("# Digits")
    assert load(tmp_path / "hub").info == load(save(tmp_path / "clean.npz")).info


def test_parquet_takes_its_class_names_from_the_metadata(tmp_path):
    names = list("jihgfedcba")
    parquet(
        tmp_path / "train.parquet",
        slice(99),
        names,
        "img",
        fine_label=Y[:99],
        coarse_label=Y[:99] // 5,
    )
    refused(tmp_path, "data.label_column", "fine_label, coarse_label")
    dataset = load(tmp_path, labels="fine_label")
    assert dataset.info.classes == tuple(names)
    assert load(tmp_path, label_column="fine_label").info == dataset.info
    images, labels = dataset.splits["test"]
    assert labels.tolist() == [Y[(image[..., 0] == X).all((1, 2)).argmax()] for image in images]


def test_what_is_wrong_with_parquet_is_named(tmp_path):
    parquet(tmp_path / "a/train-00000-of-00002.parquet", slice(50))
    refused(tmp_path / "a", "1 of its 2 files")
    parquet(tmp_path / "b/train.parquet", slice(50))
    parquet(tmp_path / "b/test.parquet", slice(50, 60), label=[-1] * 10)
    refused(tmp_path / "b", "test.parquet", "unlabelled", "data.exclude")
    parquet(tmp_path / "b/extra.parquet", slice(60, 70))
    refused(tmp_path / "b", "extra", "named after no split", exclude="test*")
    cells = [png(X[0]), b"", png(X[1]), b"junk"]
    pq.write_table(
        pa.table({"image": cells, "label": ["a", "a", "b", "b"]}), tmp_path / "broken.parquet"
    )
    refused(tmp_path / "broken.parquet", "Row 1 of", "Row 3 of")
    pq.write_table(
        pa.table({"image": [b""] * 2_000_000, "label": np.zeros(2_000_000, np.int8)}),
        tmp_path / "c.parquet",
    )
    refused(tmp_path / "c.parquet", "The limit is 500 times")


def test_a_repeated_value_does_not_unpack_beyond_the_limit(tmp_path):
    big = pa.DictionaryArray.from_arrays(np.zeros(5000, np.int32), [png(X[0]) + bytes(1 << 20)])
    pq.write_table(
        pa.table({"image": big, "label": np.arange(5000) % 2}),
        tmp_path / "a.parquet",
        store_schema=False,
    )
    refused(tmp_path / "a.parquet", "The limit is 500 times")


@pytest.mark.parametrize(
    "column",
    [
        {"Split": ["train", "test"] * 30},
        {"is_test": [False, True] * 30},
        {"stage": ["Training", "holdout"] * 30},
    ],
    ids=lambda column: next(iter(column)),
)
def test_a_parquet_column_gives_the_splits(tmp_path, column):
    parquet(file := tmp_path / "a.parquet", slice(60), label=Y[:60] % 3, **column)
    assert rows_of(file) == {
        (row, str(Y[row] % 3), ("train", "test")[row % 2]) for row in range(60)
    }
    assert set(read(file, earlier_release=True)[1].splits) == {"train"}


def test_parquet_files_are_matched_by_the_names_of_their_classes(tmp_path):
    parquet(tmp_path / "train.parquet", slice(50), list("abcdefghij"))
    parquet(tmp_path / "test.parquet", slice(50, 80), list("jihgfedcba"), label=9 - Y[50:80])
    assert rows_of(tmp_path) == {
        (row, "abcdefghij"[Y[row]], "train" if row < 50 else "test") for row in range(80)
    }


def test_two_classes_with_one_name_are_told_apart(tmp_path):
    parquet(tmp_path / "a.parquet", slice(30), ["crane", "heron", "crane"], label=Y[:30] % 3)
    assert read(tmp_path)[0] == ("crane (0)", "heron", "crane (2)")
    assert read(tmp_path, earlier_release=True)[0] == ("crane", "heron", "crane")


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["a", "b", "", "a"], "no label on row 2"),
        (["a", "b", "nan", "a"], "no label on row 2"),
        ([0.0, 1.0, np.nan, 0.0], "no label on row 2"),
        (["a", "b", "None", "a"], "'None'"),
        (["a", "b", "a|b", "a"], "several labels"),
        (["cat", "dog", "Cat ", "cat"], "letter case, width or spaces"),
        (["1", "2", "１", "2"], "letter case, width or spaces"),
    ],
)
def test_a_missing_or_double_label_is_not_a_class(tmp_path, labels, cause):
    np.savez(tmp_path / "a.npz", images=X[:4], labels=labels)
    parquet(
        tmp_path / "a.parquet",
        slice(4),
        label=[None if label == "None" else label for label in labels],
    )
    refused(tmp_path / "a.npz", cause)
    refused(tmp_path / "a.parquet", cause.strip("'"))


def test_parquet_lists_of_labels(tmp_path):
    parquet(tmp_path / "a.parquet", slice(4), labels=[[0], [1], [0], [1]], source=list("aabb"))
    assert read(tmp_path)[1].labels.tolist() == [0, 1, 0, 1]
    parquet(tmp_path / "a.parquet", slice(4), labels=[[0], [1], [0, 1], [1]], source=list("aabb"))
    refused(tmp_path, "several labels", "row 2")


def test_groups_come_from_an_array_or_a_parquet_column(tmp_path):
    patients = np.arange(300) // 7
    np.savez(tmp_path / "a.npz", images=X[:300], target=Y[:300], patient=patients)
    save(
        tmp_path / "b.npz",
        splits=["train", "test"],
        patient_train=patients[:200],
        test_patient=patients[200:260],
    )
    parquet(tmp_path / "c.parquet", slice(300), label=Y[:300], patient=patients)
    cells = [
        {"bytes": png(x), "path": f"p{patient}/x.png"}
        for x, patient in zip(X, patients, strict=False)
    ]
    pq.write_table(pa.table({"image": cells, "label": Y[:300]}), tmp_path / "d.parquet")
    for name, given in (
        ("a.npz", "patient"),
        ("b.npz", "patient"),
        ("c.parquet", "patient"),
        ("d.parquet", r"p(\d+)"),
    ):
        groups = read(tmp_path / name, groups=given)[1].groups
        assert (
            (groups == groups[:, None])
            == (patients == patients[:, None])[: len(groups), : len(groups)]
        ).all()
        refused(tmp_path / name, "data.groups=lesion", groups="lesion")
    refused(tmp_path / "b.npz", "data.file_column=a would have no effect", file_column="a")


def test_emnist_is_read_upright(tmp_path):
    (tmp_path / "emnist-digits-train-images-idx3-ubyte").write_bytes(
        formats.idx(X[:30].swapaxes(1, 2).copy())
    )
    (tmp_path / "emnist-digits-train-labels-idx1-ubyte").write_bytes(
        formats.idx(Y[:30].astype(np.uint8))
    )
    np.testing.assert_array_equal(read(tmp_path)[1].images[..., 0], X[:30])
    np.testing.assert_array_equal(
        read(tmp_path, earlier_release=True)[1].images[..., 0], X[:30].swapaxes(1, 2)
    )
    refused(tmp_path, "data.groups=writer would have no effect", groups="writer")


def test_a_parquet_column_that_contradicts_its_file_is_refused(tmp_path):
    parquet(tmp_path / "train.parquet", slice(40), label=Y[:40], split=["test"] * 40)
    parquet(tmp_path / "test.parquet", slice(40, 60), label=Y[40:60], split=["all"] * 20)
    refused(tmp_path, "named as the train set", "data.exclude=split")
    assert read(tmp_path, exclude="split")[1].splits.tolist() == ["train"] * 40 + ["test"] * 20
    parquet(tmp_path / "other.parquet", slice(40), width=Y[:40])
    refused(tmp_path / "other.parquet", "no column `label`", "data.label_column=width")
