"""The affine warp, the canvas and the random augmentation."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import ndimage

import sr_jax
from sr_jax import config, data
from sr_jax.building.defaults import resolve
from sr_jax.building.training_task import augmentation_of
from sr_jax.data import Augmentation, affine_matrix, warp
from sr_jax.kernels import platforms
from tests import formats

KEYS = jax.random.split(jax.random.key(0), 600)


def augmented(augmentation, image):
    return np.asarray(jax.jit(jax.vmap(augmentation, (0, None)))(KEYS, image))


@pytest.mark.parametrize("side", [7, 8])
def test_right_angles_and_whole_pixels_are_exact(side):
    image, turns = formats.pixels(side, side, 3), np.arange(-4, 6)
    turned = jax.jit(lambda angles: warp(image, affine_matrix(rotate=angles)))(90.0 * turns)
    np.testing.assert_array_equal(turned, [np.rot90(image, turn) for turn in turns])
    moved = jax.jit(warp)(image, affine_matrix(translate=(2, -1)))
    np.testing.assert_array_equal(moved, np.pad(image[:-2, 1:], [(2, 0), (0, 1), (0, 0)]))


def test_other_maps_agree_with_scipy():
    images, random = formats.pixels(12, 9, 14, 1) / 255, np.random.default_rng(0)
    angle, shear, down, right = random.uniform(-1, 1, (4, 12)) * np.array([180, 30, 3, 3])[:, None]
    tall, wide = random.uniform(0.6, 1.5, (2, 12))
    ours = jax.jit(lambda: warp(images, affine_matrix(angle, (tall, wide), shear, (down, right))))()
    centre, options = np.array([4, 6.5]), {"order": 1, "mode": "grid-constant"}
    for i, image in enumerate(images[..., 0]):
        cos, sin, tan = (
            np.cos(np.radians(angle[i])),
            np.sin(np.radians(angle[i])),
            np.tan(np.radians(shear[i])),
        )
        inverse = np.linalg.inv(
            np.array([[cos, -sin], [sin, cos]]) @ [[1, 0], [-tan, 1]] @ np.diag([tall[i], wide[i]])
        )
        expected = ndimage.affine_transform(
            image, inverse, centre - inverse @ (centre + np.array([down[i], right[i]])), **options
        )
        np.testing.assert_allclose(ours[i, ..., 0], expected, atol=1e-5)
    expected = ndimage.rotate(images[0], 25, reshape=False, **options)
    np.testing.assert_allclose(jax.jit(warp)(images[0], affine_matrix(25)), expected, atol=1e-5)


def test_with_a_canvas_padding_moves_the_image_anywhere_on_it():
    image = formats.pixels(4, 4, 1) | 1
    seen = np.rint(255 * augmented(Augmentation((8, 8), pad=2), image))
    corners = [tuple(np.argwhere(x[..., 0])[0].tolist()) for x in seen]
    assert set(corners) == {(row, column) for row in range(5) for column in range(5)}
    assert all(
        (x[r : r + 4, c : c + 4] == image).all() for x, (r, c) in zip(seen, corners, strict=True)
    )


@pytest.mark.parametrize(
    ("field", "value", "measure", "low", "high"),
    [
        ("rotate", 30, lambda row, column: np.degrees(np.arctan2(column, -row)), -30, 30),
        ("scale", 0.25, lambda row, column: -row / 12, 0.75, 1.25),
        ("shear", 20, lambda row, column: np.degrees(np.arctan(column / 12)), -20, 20),
    ],
)
def test_each_field_spans_its_range(field, value, measure, low, high):
    image = np.zeros((41, 41, 1), np.uint8)
    image[7:10, 19:22] = 255  # 12 pixels above the centre.
    seen = augmented(Augmentation((41, 41), **{field: value}), image)[..., 0]
    found = measure(*(np.array([ndimage.center_of_mass(x) for x in seen]) - 20).T)
    assert (found.min(), found.max()) == pytest.approx((low, high), abs=0.04 * (high - low))
    assert seen.max() <= 1


def test_a_warp_leaves_the_other_draws_alone():
    image, plain = formats.pixels(6, 6, 3), Augmentation((6, 6), 2, True, 0.2, 0.2)
    nearly_plain = dataclasses.replace(plain, rotate=1e-4)
    np.testing.assert_allclose(augmented(nearly_plain, image), augmented(plain, image), atol=1e-4)


@pytest.mark.parametrize(("rotate", "tolerance"), [(0, 0), (40, 1e-5)])
def test_a_tpu_gets_the_same_images_without_a_gather(rotate, tolerance):
    images, augmentation = (
        formats.pixels(16, 9, 7, 3),
        Augmentation((8, 8), pad=2, flip=True, rotate=rotate),
    )

    def traced_for(platform):
        with platforms.tracing_for(platform):
            return jax.jit(lambda: jax.vmap(augmentation)(KEYS[:16], images)).lower()

    on_cpu, on_tpu = traced_for("cpu"), traced_for("tpu")
    assert ["stablehlo.gather" in program.as_text() for program in (on_cpu, on_tpu)] == [
        True,
        False,
    ]
    np.testing.assert_allclose(on_tpu.compile()(), on_cpu.compile()(), rtol=0, atol=tolerance)


def test_the_canvas_is_the_same_in_training_and_testing():
    settings = config.load("digits_sr", {"data.canvas": 13})
    plain, dataset = data.load(config.load("digits_sr")), data.load(settings)
    margins = [(0, 0), (2, 3), (2, 3), (0, 0)]
    assert dataset.info.shape == data.open_source(settings).info.shape == (13, 13, 1)
    np.testing.assert_array_equal(
        dataset.splits["test"].images, np.pad(plain.splits["test"].images, margins)
    )
    first = augmentation_of(resolve(settings), dataset.info)(
        KEYS[0], dataset.splits["train"].images[0]
    )
    np.testing.assert_array_equal(
        np.rint(255 * first), np.pad(plain.splits["train"].images, margins)[0]
    )
    with pytest.raises(sr_jax.UserError, match=r"data\.canvas=7 is too small"):
        data.load(config.load("digits_sr", {"data.canvas": 7}))


def test_the_config_and_the_data_sets_defaults_decide():
    settings = config.load(
        "cifar10_sr", {"data.flip": False, "data.rotate": 10, "data.scale": 0.1, "data.shear": 5}
    )
    expected = Augmentation((32, 32), pad=4, rotate=10, scale=0.1, shear=5)
    assert augmentation_of(resolve(settings), data.open_source(settings).info) == expected
