"""The size that images get by default, and how `data.resize` fits them to it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from sr_jax import data
from sr_jax.data import resizing
from tests.data.support import RULES, X, load, png, read, save

WIDE = np.tile(np.repeat(np.uint8([50, 100, 100, 200]), 8), (16, 1))
"""16×32. Its middle square is all 100."""


def fitted(pixels, resize):
    return resizing.fitted(Image.fromarray(pixels), (8, 8, 1), resize)[..., 0]


@pytest.mark.parametrize("turn", [np.asarray, np.transpose], ids=["wide", "tall"])
def test_each_way_to_fit_a_picture(turn):
    stretched, cropped, padded = (
        turn(fitted(turn(WIDE), resize)) for resize in ("stretch", "crop", "pad")
    )
    assert (stretched[:, [0, 3, 4, 7]] == [50, 100, 100, 200]).all()
    assert (cropped[:, 1:-1] == 100).all()
    assert (padded[[0, 1, 6, 7]] == 0).all()
    np.testing.assert_array_equal(padded[2:6], stretched[:4])


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
def test_a_picture_of_the_right_size_is_unchanged_and_a_thin_one_is_kept(resize):
    np.testing.assert_array_equal(fitted(X[0], resize), X[0])
    assert fitted(np.full((1, 500), 200, np.uint8), resize).max() == 200


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("form", ["folders", "a.npz", "a.parquet"])
def test_every_reader_fits_as_the_run_did(tmp_path, form, resize):
    images = np.random.default_rng(0).integers(0, 256, (12, 8, 16), np.uint8)
    labels = ["a", "b"] * 6
    files = [tmp_path / f"folders/{label}/{index:02}.png" for index, label in enumerate(labels)]
    for file, pixels in zip(files, images, strict=True):
        save(file, pixels)
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    table = pa.table({"image": list(map(png, images)), "label": labels})
    pq.write_table(table, tmp_path / "a.parquet")

    expected = np.stack([fitted(pixels, resize) for pixels in images])[..., None]
    fields = {"image_size": 8, "resize": resize}
    np.testing.assert_array_equal(read(tmp_path / form, **fields)[1].images, expected)
    info = load(tmp_path / form, **fields).info
    np.testing.assert_array_equal(data.load_test_set(tmp_path / form, info).images, expected)
    np.testing.assert_array_equal(data.read_pictures(files, info), expected)


def test_the_cache_tells_the_ways_apart(tmp_path):
    save(tmp_path / "data/a/wide.png", WIDE)
    save(tmp_path / "data/b/tall.png", WIDE.T)
    for resize in ("stretch", "crop", "pad"):
        _, table = read(tmp_path / "data", image_size=8, resize=resize, cache=tmp_path / "cache")
        np.testing.assert_array_equal(table.images[0, ..., 0], fitted(WIDE, resize))


def test_two_tiny_files_do_not_decide_the_size(tmp_path):
    sizes = [(1, 1), (1, 1), *((20 + index, 30 + index) for index in range(19))]
    for index, (height, width) in enumerate(sizes):
        pixels = np.asarray(Image.fromarray(X[index]).resize((width, height)))
        save(tmp_path / f"{index % 2}/{index}.png", pixels)
    assert load(tmp_path).info.shape == (28, 38, 1)
    assert resizing.default_size(sizes, RULES[2]) == (1, 1)  # A stored run keeps its size.


def test_a_common_size_is_kept_and_a_large_one_is_scaled_down():
    assert resizing.default_size([(9, 7)] * 3 + [(20, 20), (30, 30)], RULES[3]) == (9, 7)
    assert resizing.default_size([(480, 640)], RULES[3]) == (48, 64)
