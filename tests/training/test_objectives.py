"""Adversarial training and the decoder."""

import jax
import numpy as np
import pytest

import sr_jax
from sr_jax.learning import Adversary
from sr_jax.runs import Run
from tests.support import TRAINED, assert_close, cli_json, tiny_config


@pytest.mark.parametrize(("norm", "order", "eps"), [("linf", np.inf, 0.1), ("l2", 2, 0.2)])
@pytest.mark.parametrize("unrolled", [False, True])
def test_the_adversary_finds_a_linear_models_worst_point(norm, order, eps, unrolled):
    random = np.random.default_rng(0)
    weights, images = (
        random.standard_normal((4, 2), np.float32),
        random.uniform(0.3, 0.7, (3, 2, 2, 1)).astype("f4"),
    )
    adversary = Adversary(eps, norm, steps=20, step_size=eps, unroll=unrolled)

    def model(x):
        return jax.nn.log_softmax(x.reshape(3, 4) @ weights)

    found = adversary(model, jax.random.split(jax.random.key(0), 3), images, np.zeros(3, np.int32))
    ascent = weights[:, 1] - weights[:, 0]
    best = eps * (np.sign(ascent) if order == np.inf else ascent / np.linalg.norm(ascent))
    assert_close((found - images).reshape(3, 4), np.tile(best, (3, 1)), 1e-4)


def test_one_step_is_judged_by_many():
    assert Adversary(0.1, steps=1, step_size=0.2).for_validation() == Adversary(0.1, steps=10)


@pytest.mark.slow
@pytest.mark.optimised
def test_adversarial_training_gains_ten_points_under_the_audit(tmp_path):
    usual = {"model.channels": 8, "train.epochs": 8}
    sr_jax.train(tiny_config(usual), tmp_path / "usual")
    result = sr_jax.train(
        tiny_config({**usual, "adversary.eps": "24/255", "adversary.steps": 5}), tmp_path / "robust"
    )
    before, after = (
        cli_json("audit", tmp_path / name, "--eps=24/255", "--limit=128", "--queries=500")
        for name in ("usual", "robust")
    )
    # For docs/training.md.
    print(before["results"][0]["robust_accuracy"], after["results"][0]["robust_accuracy"])
    assert after["results"][0]["robust_accuracy"] >= before["results"][0]["robust_accuracy"] + 0.1
    assert not after["warnings"]
    history = Run(tmp_path / "robust").metrics()
    assert result["validation_robust_accuracy"] == max(
        row["validation_robust_accuracy"] for row in history
    )
    assert all(
        row["validation_robust_accuracy"] < row["validation_accuracy"] for row in history[1:]
    )


@pytest.mark.slow
def test_the_decoder_draws_each_image_from_its_own_class_pose(tmp_path):
    config = tiny_config({**TRAINED, "model.pose_size": 9, "train.reconstruction": 0.0005})
    assert sr_jax.train(config, tmp_path)["accuracy"] > 0.6
    model, (pixels, labels) = sr_jax.load(tmp_path), sr_jax.data.load(config).splits["test"]
    images = pixels / np.float32(255)
    poses = model.poses(images)
    decoded = model.decode(poses, labels)
    assert (poses.shape, decoded.shape) == ((360, 10, 9), images.shape)
    assert np.square(decoded - images).mean() < 0.7 * np.square(images.mean(axis=0) - images).mean()
    others_changed = np.where(np.arange(10)[:, None] == labels[:, None, None], poses, 5)
    np.testing.assert_array_equal(model.decode(others_changed, labels), decoded)
    with pytest.raises(sr_jax.UserError, match=r"\[B, 10, 9\]"):
        model.decode(poses[:, 0], labels)
    with pytest.raises(sr_jax.UserError, match="from 0 to 9"):
        model.decode(poses, labels + 1)


def test_poses_without_a_decoder(trained_runs):
    model, images = (
        sr_jax.load(trained_runs()),
        np.random.default_rng(0).random((3, 8, 8, 1), np.float32),
    )
    layers = model.routing(images)
    w = layers["primary"]["activation"].reshape(3, -1, 1) * layers["classes"]["coefficients"]
    expected = np.einsum(
        "bnm,bnd->bmd",
        w / w.sum(axis=1, keepdims=True),
        layers["primary"]["pose"].reshape(3, -1, 16),
    )
    assert_close(model.poses(images), expected, 1e-4)
    with pytest.raises(sr_jax.UserError, match=r"train\.reconstruction"):
        model.decode(expected, [0, 1, 2])
    with pytest.raises(sr_jax.UserError, match="no capsules"):
        sr_jax.load(trained_runs("avgpool")).poses(images)
