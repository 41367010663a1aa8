import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sr_jax
from sr_jax import config, losses
from sr_jax.building import unused_fields
from sr_jax.building.defaults import resolve
from sr_jax.data import Augmentation
from sr_jax.learning import Optimizer, Schedule, transformations
from sr_jax.runs import Run
from tests import formats
from tests.support import TRAINED, assert_close, tiny_config
from tests.training.support import Stopped, stop

MODERN = {"train.recipe": "modern"}
FIELDS = (
    "train.optimizer",
    "data.pad",
    "data.reflect",
    "data.alternate_flips",
    "train.label_smoothing",
    "model.logit_scale",
)


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("cifar10_sr", {}, ("sgd_muon", 2, True, True, 0.1, 3)),
        ("cifar10_sr", {"train.recipe": "quick"}, ("sgd", 4, None, None, None, None)),
        ("cifar10_sr", {"model.head": "avgpool"}, ("sgd_muon", 2, True, True, 0.1, None)),
        ("cifar10_sr", {"model.head": "em"}, ("adamw", 2, True, True, 0.1, None)),
        ("cifar10_sr", {"adversary.eps": "8/255"}, ("sgd_muon", 2, True, True, None, 3)),
        ("cifar10_sr", {"data.pad": 0, "data.flip": False}, ("sgd_muon", 0, None, None, 0.1, 3)),
        (
            "cifar10_sr",
            {"train.loss": "margin", "data.reflect": False},
            ("adamw", 2, False, True, None, None),
        ),
        (
            "cifar10_sr",
            {"train.optimizer": "sgd", "train.label_smoothing": 0},
            ("sgd", 2, True, True, 0, 3),
        ),
        ("mnist_sr", {}, ("sgd_muon", 2, None, None, 0.1, 3)),
    ],
)
def test_it_decides_only_what_was_left_open(name, changes, expected):
    resolved = resolve(config.load(name, {**MODERN, **changes}))
    assert tuple(resolved[field] for field in FIELDS) == expected
    assert resolve(resolved) == resolved


@pytest.mark.parametrize(
    "changes",
    [
        {"data.reflect": True},
        {"data.alternate_flips": True},
        {"train.label_smoothing": 0.1, "train.loss": "margin"},
    ],
)
def test_a_refinement_without_effect_is_refused(changes):
    with pytest.raises(sr_jax.UserError, match=f"{next(iter(changes))} would have no effect"):
        unused_fields.check(resolve(config.default(**changes)))


def test_muon_takes_the_backbones_kernels_and_sgd_the_rest():
    def tree(seed):
        kernel, bias = (
            np.random.default_rng(seed).standard_normal(shape, np.float32)
            for shape in ((3, 3, 2, 4), 4)
        )
        return {
            "backbone": {"kernel": kernel, "bias": bias},
            "head": {"conv": kernel, "classes": {"W2": bias}},
        }

    params, grads = tree(0), tree(1)
    grads["backbone"]["kernel"] = grads["backbone"]["kernel"] * np.float32([1, 3, 10, 30])
    mask = {"backbone": True, "head": {"conv": True, "classes": False}}
    settings = {"momentum": 0.9, "weight_decay": 0.5, "mask": mask}
    optimizer = Optimizer(transformations.sgd_muon, Schedule(0.1), settings, class_rate=4)
    after = jax.jit(
        lambda: optimizer.update(params, grads, optimizer.init(params), jnp.int32(0))[0]
    )()
    steps = jax.tree.map(lambda old, new: (old - new) / 0.1, params, after)
    assert_close(
        steps["head"]["conv"], 1.9 * (grads["head"]["conv"] + 0.5 * params["head"]["conv"]), 1e-5
    )
    assert_close(steps["head"]["classes"]["W2"], 4 * 1.9 * grads["head"]["classes"]["W2"], 1e-5)
    orthogonalised = (
        steps["backbone"]["kernel"] / 0.1 - 0.05 * params["backbone"]["kernel"]
    ).reshape(18, 4)
    # Five iterations' band.
    np.testing.assert_allclose(np.linalg.svd(orthogonalised, compute_uv=False), 1, atol=0.35)


def test_the_smoothed_cross_entropy_is_optaxs():
    scores, labels = (
        np.random.default_rng(0).standard_normal((5, 4), np.float32),
        np.array([0, 3, 1, 1, 2]),
    )
    expected = optax.softmax_cross_entropy(3 * scores, optax.smooth_labels(np.eye(4)[labels], 0.2))
    assert_close(losses.smoothed_cross_entropy(scores, labels, 0.2, 3), expected, 1e-6)


def test_each_image_is_flipped_in_every_other_epoch():
    images, keys = (
        formats.pixels(40, 4, 4, 3),
        jax.random.split(jax.random.key(0), 120).reshape(3, 40),
    )
    augment = jax.jit(jax.vmap(Augmentation((4, 4), flip=True, alternate_flips=True), (0, 0, None)))
    first, second, third = (
        np.rint(255 * augment(keys[epoch], images, epoch)) for epoch in range(3)
    )
    np.testing.assert_array_equal(second, first[:, :, ::-1])
    np.testing.assert_array_equal(third, first)
    assert 10 < (first == images).all(axis=(1, 2, 3)).sum() < 30


def test_reflected_padding_gives_every_crop_of_the_mirrored_image():
    image = formats.pixels(5, 5, 1)
    augment = jax.jit(jax.vmap(Augmentation((5, 5), pad=1, reflect=True), (0, None)))
    crops = np.rint(255 * augment(jax.random.split(jax.random.key(0), 100), image)).astype(np.uint8)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], "reflect")
    assert {x.tobytes() for x in crops} == {
        padded[r : r + 5, c : c + 5].tobytes() for r in range(3) for c in range(3)
    }


@pytest.mark.slow
def test_it_learns_and_resumes_to_the_same_weights(tmp_path):
    settings = tiny_config({**TRAINED, **MODERN, "data.flip": True})
    whole = sr_jax.train(settings, tmp_path / "whole")
    assert whole["accuracy"] > 0.85
    with pytest.raises(Stopped):
        sr_jax.train(settings, tmp_path / "resumed", on_epoch=stop)
    assert len(Run(tmp_path / "resumed").metrics()) == 1
    assert sr_jax.train(settings, tmp_path / "resumed")["weights"] == whole["weights"]

    model, images = sr_jax.load(tmp_path / "whole"), formats.pixels(3, 8, 8, 1) / np.float32(255)
    unscaled = model.network.clone(logit_scale=None).apply(model.variables, images)
    assert_close(model(images), jax.nn.log_softmax(3 * unscaled), 1e-4)


@pytest.mark.slow
def test_it_trains_a_decoder_on_a_frozen_backbone(trained_runs, tmp_path):
    changes = {
        "train.init_from": trained_runs(),
        "train.freeze": "backbone",
        "train.reconstruction": 0.0005,
    }
    assert sr_jax.train(tiny_config({**TRAINED, **MODERN, **changes}), tmp_path)["accuracy"] > 0.85
