"""Images that are cached and stay on disk give the results of images in memory."""

import dataclasses
import errno
import itertools
import os
import shutil
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import sr_jax
from sr_jax import data
from sr_jax.data import disk_images, identity, image_cache, picture_files, split_data
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.own_images import read_test_set
from sr_jax.data.decoding_jobs import Job
from sr_jax.data.disk_images import DiskImages
from sr_jax.runs import Run
from sr_jax.runs.loading import open_run
from sr_jax.runtime import locks, storage
from tests import formats
from tests.data.support import X, Y, classes, flat, load, png, refused
from tests.data.test_trained_images import own, write
from tests.support import cli_json, start


@pytest.fixture
def on_disk(monkeypatch, tmp_path):
    """Once it is called, every data set counts as large.

    It returns the default folder of the cache.
    """

    def switch():
        monkeypatch.setattr(disk_images, "MOST_IN_MEMORY", 0)
        monkeypatch.setattr(storage, "cache_folder", lambda name: tmp_path / "default" / name)
        return tmp_path / "default/images"

    return switch


@pytest.fixture
def decoded(monkeypatch):
    """The pictures that have been decoded."""
    pictures, decode = [], picture_files.decode
    monkeypatch.setattr(
        picture_files,
        "decode",
        lambda picture, *rest: pictures.append(picture) or decode(picture, *rest),
    )
    return pictures


def assert_same(found, expected):
    assert dataclasses.asdict(found.info) == dataclasses.asdict(expected.info)
    for name, examples in expected.splits.items():
        np.testing.assert_array_equal(found.splits[name].images, examples.images)
        np.testing.assert_array_equal(found.splits[name].labels, examples.labels)


def colour(x):
    return np.dstack([x, x.T, 255 - x])


def written(form, root):
    """Writes a data set, and returns the fields that read it."""
    if form == "colour":
        classes(root, "train", "test", change=colour)
    elif form == "grey saved as colour":
        classes(root, "train", "val", change=lambda x: np.dstack([x] * 3))
    elif form == "csv":
        (root / "labels.csv").write_text("\n".join(map(",".join, flat(root))))
        return {"labels": "labels.csv"}
    elif form == "parquet":
        pq.write_table(
            pa.table({"image": [png(x) for x in X[:60]], "label": Y[:60]}), root / "a.parquet"
        )
    elif form == "npz":
        np.savez_compressed(
            root / "a.npz",
            x_train=X[:60] / 255,
            y_train=Y[:60],
            x_test=X[60:90] / 255,
            y_test=Y[60:90],
        )
    else:
        formats.write_mnist(root)
    return {}


@pytest.mark.parametrize("form", ["colour", "grey saved as colour", "csv", "parquet", "npz", "idx"])
def test_cached_data_is_the_same_and_a_second_run_reads_no_pixel(
    tmp_path, form, on_disk, monkeypatch
):
    (root := tmp_path / "data").mkdir()
    fields = {**written(form, root), "image_size": 12, "canvas": 15}
    expected, reseeded = load(root, **fields), load(root, seed=1, **fields)
    folder = on_disk()
    found = load(root, **fields)
    assert all(isinstance(split.images, DiskImages) for split in found.splits.values())
    assert_same(found, expected)
    assert list(folder.glob("*/pixels"))
    monkeypatch.setattr(image_cache._Entry, "_append", None)
    monkeypatch.setattr(identity, "image_key", None)
    monkeypatch.setattr(split_data, "_levels", None)
    assert_same(load(root, seed=1, **fields), reseeded)
    monkeypatch.setattr(split_data, "blocks", None)
    assert_same(load(root, **fields), expected)


def test_the_statistics_are_those_of_the_pixels(tmp_path):
    dataset = load(classes(tmp_path, "train", "val", "test", change=colour))
    pixels = dataset.splits["train"].images / 255
    np.testing.assert_allclose(dataset.info.mean, pixels.mean(axis=(0, 1, 2)), atol=1e-8, rtol=0)
    np.testing.assert_allclose(dataset.info.std, pixels.std(axis=(0, 1, 2)), atol=1e-8, rtol=0)


def test_images_on_disk_behave_as_an_array(tmp_path, on_disk):
    expected = load(classes(tmp_path / "data", change=colour)).splits["train"]
    on_disk()
    found, rows = load(tmp_path / "data").splits["train"], np.array([[3, 0], [3, -1]])
    index = np.s_
    for each in (
        2,
        index[1:9:2],
        index[:0],
        rows,
        [1, 2],
        expected.labels == 1,
        index[..., 0],
        index[4, :, 1],
        index[:3, 2],
        index[[1, 2], :, [3, 4]],
        index[1, :, [3, 4]],
        index[rows, ..., 1],
        index[None, 2],
    ):
        np.testing.assert_array_equal(found.images[each], expected.images[each], strict=True)
    for use in (
        lambda x: x / 255,
        lambda x: x.astype(float),
        lambda x: x.max(axis=0),
        np.mean,
        list,
        len,
    ):
        np.testing.assert_array_equal(use(found.images), use(expected.images), strict=True)
    with pytest.raises(ValueError, match="read-only"):
        np.add(found.images, 1, out=found.images)
    assert isinstance(found.take(slice(5)).images, DiskImages)
    np.testing.assert_array_equal(found.take(slice(5)).take([4, 1]).images, expected.images[[4, 1]])


def test_any_change_is_noticed_and_only_that_file_is_decoded_again(tmp_path, decoded):
    root, folder = classes(tmp_path / "data", "train", "test", suffix=".bmp"), tmp_path / "cache"
    before, file = load(root, cache=folder), root / "test/zero/030.bmp"
    entries, state = len(list(folder.glob("*/*/pixels"))), file.stat()
    Image.fromarray(X[999]).save(file)
    os.utime(file, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert file.stat().st_size == state.st_size
    decoded.clear()
    after = load(root, cache=folder)
    assert decoded == [file]
    assert after.info.fingerprints["test"] != before.info.fingerprints["test"]
    assert len(list(folder.glob("*/*/pixels"))) == entries
    file.rename(root / "test/one/030.bmp")
    for fields in ({}, {"image_size": 5}, {"exclude": "000.bmp"}):
        assert_same(load(root, cache=folder, **fields), load(root, **fields))
    np.savez(tmp_path / "a.npz", images=X[:60] // 2, labels=Y[:60])
    for fields in ({}, {"pixel_max": 128}):
        assert_same(
            load(tmp_path / "a.npz", cache=folder, **fields), load(tmp_path / "a.npz", **fields)
        )


_KILLED = """
import os, signal, sys
from sr_jax import config, data
from sr_jax.data.decoding_jobs import Job
rows = Job.rows
def until_the_last(job, is_wanted):
    for index, row in rows(job, is_wanted):
        if job.image_bytes and index == len(job) - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        yield index, row
Job.rows = until_the_last
fields = {"data.path": sys.argv[1], "data.cache": sys.argv[2], "data.image_size": 100}
data.load(config.load("custom_sr", fields))
"""


def pixel_files(cache):
    """The files with pixels. An entry of images' headers has none."""
    return [file for file in cache.glob("*/*/pixels") if file.stat().st_size]


@pytest.mark.slow
def test_a_kill_while_caching_keeps_what_was_written(tmp_path, decoded):
    root, folder = classes(tmp_path / "data", count=100), tmp_path / "cache"
    child = start(root, folder, python=("-c", _KILLED))
    child.communicate()
    assert child.returncode == -signal.SIGKILL
    (file,) = pixel_files(folder)
    with file.open("ab") as pixels:
        pixels.write(b"a row that was cut short")
    found = load(root, cache=folder, image_size=100)
    assert 0 < len(decoded) < 150  # Only the records that were still in a buffer are lost.
    assert_same(found, load(root, image_size=100))


def test_other_labels_and_a_test_set_share_one_copy_of_the_pixels(tmp_path, decoded):
    root, folder = tmp_path / "images", tmp_path / "cache"
    rows = flat(root)
    for version in range(3):
        table = tmp_path / f"v{version}.csv"
        table.write_text("\n".join(f"{file},{name}{version}" for file, name in rows))
        info = load(root, labels=table, cache=folder, seed=version).info
    read_test_set(root, info, None, Options(labels=str(table), cache=str(folder)))
    assert [file.stat().st_size for file in pixel_files(folder)] == [30 * 64]
    assert len(decoded) == 30


@pytest.mark.parametrize("name", ["pixels", "records"])
@pytest.mark.parametrize("zeros", [True, False], ids=["half is zeros", "half is missing"])
def test_the_damaged_part_of_an_entry_is_decoded_again(tmp_path, decoded, name, zeros):
    root, folder = classes(tmp_path / "data"), tmp_path / "cache"
    expected = load(root, cache=folder)
    file = pixel_files(folder)[0].with_name(name)
    half = file.stat().st_size // 2
    file.write_bytes(file.read_bytes()[:half] + bytes(half * zeros))
    decoded.clear()
    for _ in range(2):
        assert_same(load(root, cache=folder), expected)
        assert len(decoded) == 15


def test_the_entry_that_was_used_longest_ago_makes_room(tmp_path, monkeypatch):
    root, folder = classes(tmp_path / "data"), tmp_path / "cache"
    monkeypatch.setattr(image_cache, "MOST_BYTES", 750_000)  # Room for two of these three sizes.
    for side in (100, 101, 100, 102):
        for entry in folder.glob("*/*"):  # An hour passes, which any file system can tell.
            os.utime(entry, (0, entry.stat().st_mtime - 3600))
        load(root, cache=folder, image_size=side)
    sizes = sorted(file.stat().st_size for file in pixel_files(folder))
    assert sizes == [30 * 100**2, 30 * 102**2]


def test_files_that_keep_changing_do_not_fill_their_entry(tmp_path):
    for turn in range(4):
        classes(tmp_path / "data", change=lambda x, turn=turn: np.rot90(x, turn))
        load(tmp_path / "data", cache=tmp_path / "cache")
    assert [file.stat().st_size for file in pixel_files(tmp_path / "cache")] == [30 * 64]


def test_a_second_process_waits_for_the_first(tmp_path, decoded, monkeypatch, capsys):
    root, found, is_waiting, decode = (
        classes(tmp_path / "data"),
        [],
        threading.Event(),
        picture_files.decode,
    )
    other = threading.Thread(target=lambda: found.append(load(root, cache=tmp_path / "cache")))

    def first(*arguments):
        if other.ident is None:
            other.start()
            assert is_waiting.wait(120)
        return decode(*arguments)

    monkeypatch.setattr(picture_files, "decode", first)
    monkeypatch.setattr(locks, "time", SimpleNamespace(sleep=lambda seconds: is_waiting.set()))
    expected = load(root, cache=tmp_path / "cache")
    other.join()
    assert_same(found[0], expected)
    assert len(decoded) == 30
    assert "Waiting for another process" in capsys.readouterr().err


def test_a_full_disk_is_a_clear_error(tmp_path, monkeypatch):
    root, folder, rows = classes(tmp_path / "data"), tmp_path / "cache", Job.rows

    def fill_up(job, is_wanted):
        yield from itertools.islice(rows(job, is_wanted), 5)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        refused(root, "1.0 kB is free", "data.cache", cache=folder)
    with monkeypatch.context() as patch:
        patch.setattr(Job, "rows", fill_up)
        refused(root, "No space left", str(folder), cache=folder)
    assert_same(load(root, cache=folder), load(root))


def test_a_cache_that_cannot_be_made(tmp_path, on_disk, capsys):
    expected = load(root := classes(tmp_path / "data"))
    on_disk().parent.write_text("This file is in the way.")
    assert_same(load(root), expected)
    assert "held in memory" in capsys.readouterr().err
    refused(root, "cannot be made", "data.cache", cache=tmp_path / "default")
    refused(root, "on a disk", cache="gs://bucket/cache")


def test_broken_files_are_named_every_time(tmp_path):
    root = classes(tmp_path / "data")
    for file in (root / "zero/003.png", root / "two/029.png"):
        file.write_bytes(file.read_bytes()[:60])
    for _ in range(2):
        refused(root, "003.png", "029.png", cache=tmp_path / "cache")


@pytest.mark.slow
def test_a_streamed_run_is_the_run_in_memory(tmp_path, on_disk):
    write(tmp_path / "data", range(100))

    def figures(name):
        result = sr_jax.train(
            own(tmp_path / "data", {"data.placement": "host"}), run := tmp_path / name
        )
        other = cli_json("eval", run, f"--data={tmp_path / 'data'}")
        attack = cli_json("attack", run, "--attack=fgsm", "--eps=0.05")
        return [
            Run(run).weights(),
            *(str(x).replace(str(run), "") for x in (result, other, attack)),
        ]

    expected = figures("memory")
    on_disk()
    assert figures("disk") == expected
    assert isinstance(open_run(tmp_path / "disk").split("test").images, DiskImages)
    assert isinstance(
        data.load_test_set(tmp_path / "data", Run(tmp_path / "disk").data_info()).images, DiskImages
    )
