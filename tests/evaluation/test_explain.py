"""`explain`, tested as saliency maps should be (Adebayo et al., 2018), and against the sums that
define it.
"""

import dataclasses

import jax
import numpy as np
import pytest
from PIL import Image

import sr_jax
from sr_jax.data import load
from sr_jax.evaluation.explain import explain
from sr_jax.loading import Model
from sr_jax.models import Classifier
from sr_jax.models.classifier import variable_shapes
from tests import own_parts
from tests.support import cli, cli_json, refusal

IMAGE = np.random.default_rng(0).uniform(size=(10, 14, 1)).astype(np.float32)


@pytest.fixture
def _without_gradient(monkeypatch):
    """The gradient takes most of the time, and these tests do not look at it."""
    monkeypatch.setattr("sr_jax.evaluation.explain._gradient", lambda model, images, label: images)


def random_model(head, depth=1):
    network = Classifier(
        3, backbone=own_parts.Backbone, head=head, depth=depth, capsules=2, pose_size=4
    )
    network = network.clone(implementation="plain")
    random = np.random.default_rng(1)
    shapes = variable_shapes(network, IMAGE.shape)
    variables = {
        "params": jax.tree.map(
            lambda x: random.normal(0, 0.5, x.shape).astype(x.dtype), shapes["params"]
        ),
        "batch_stats": jax.tree.map(
            lambda x: random.uniform(0.1, 1, x.shape).astype(x.dtype), shapes["batch_stats"]
        ),
    }
    return Model(variables, network, IMAGE.shape, ("a", "b", "c"))


def by_loops(layers, label):
    """Each parent hands its share to the children in its window, one at a time."""
    *maps, top = [{key: np.float64(x[0]) for key, x in layer.items()} for layer in layers.values()]
    shares = (
        top["coefficients"][:, label].reshape(maps[-1]["activation"].shape) * maps[-1]["activation"]
    )
    shares /= shares.sum()
    for index in range(len(maps) - 1, 0, -1):
        padded = np.pad(maps[index - 1]["activation"], [(1, 1), (1, 1), (0, 0)])
        below, stride = np.zeros_like(padded), 2 if index == 1 else 1
        for row, column, parent in np.ndindex(shares.shape):
            window = np.s_[stride * row : stride * row + 3, stride * column : stride * column + 3]
            weights = (
                maps[index]["coefficients"][row, column, :, parent].reshape(3, 3, -1)
                * padded[window]
            )
            below[window] += shares[row, column, parent] * weights / weights.sum()
        shares = below[1:-1, 1:-1]
    return shares.sum(axis=-1)


@pytest.mark.usefixtures("_without_gradient")
@pytest.mark.parametrize(
    ("head", "depth"), [("self", 3), ("dynamic", 2), ("em", 2), (own_parts.Tempered, 1)]
)
def test_shares_are_handed_down_through_every_layer(head, depth):
    model = random_model(head, depth)
    found = explain(model, IMAGE)
    expected = by_loops(model.routing(IMAGE[None]), model.classes.index(found.label))
    assert (found.routing.shape, expected.sum()) == ((5, 7), pytest.approx(1))
    np.testing.assert_allclose(found.routing, expected, rtol=1e-6)


def test_average_pooling_gets_its_class_activation_map_and_the_gradient_is_of_the_log_odds():
    model = random_model("avgpool")
    found = explain(model, IMAGE)
    label, dense = model.classes.index(found.label), model.variables["params"]["head"]["classes"]
    logits = np.asarray(model.features(IMAGE[None])[0]) @ dense["kernel"]
    above = np.maximum(logits[..., label] - logits.mean(axis=-1), 0)
    assert found.method == "class activation map"
    np.testing.assert_allclose(found.routing, above / above.sum(), atol=1e-6)
    of_log_p = jax.jit(jax.grad(lambda x: model(x)[label]))(IMAGE)
    np.testing.assert_allclose(found.gradient * (1 - found.probability), of_log_p, atol=1e-5)


@pytest.mark.parametrize(
    ("head", "why"), [("maxpool", "does not route"), (own_parts.Regularised, "self.record")]
)
def test_a_head_with_nothing_to_show_is_refused(head, why):
    with pytest.raises(sr_jax.UserError, match=why):
        explain(random_model(head), IMAGE)


@pytest.fixture(scope="module")
def photos(shared):
    """The first of CIFAR-10's test images, uint8 [4, 32, 32, 3]."""
    records = np.fromfile(
        shared / "data/cifar10/cifar-10-batches-bin/test_batch.bin", np.uint8, 4 * 3073
    )
    return records.reshape(4, -1)[:, 1:].reshape(4, 3, 32, 32).transpose(0, 2, 3, 1)


@pytest.mark.usefixtures("_without_gradient")
def test_the_map_follows_an_object_that_moves(photos):
    model, inside = sr_jax.load("cifar10_sr1"), np.zeros((4, 2, 2))
    for index, row, column in np.ndindex(inside.shape):
        canvas, small = (
            np.full((32, 32, 3), 0.5, np.float32),
            Image.fromarray(photos[index]).resize((16, 16)),
        )
        canvas[16 * row : 16 * row + 16, 16 * column : 16 * column + 16] = np.asarray(small) / 255
        inside[index, row, column] = (
            explain(model, canvas).routing.reshape(2, 4, 2, 4)[row, :, column].sum()
        )
    assert inside.mean() > 0.5  # A map that ignored the object would give 0.25.
    assert inside.mean(axis=0).min() > 1 / 3


@pytest.mark.parametrize("part", ["backbone", "head"])
def test_the_maps_change_when_the_weights_are_shuffled(photos, part):
    model, random = sr_jax.load("cifar10_sr1"), np.random.default_rng(0)
    params = model.variables["params"]
    shuffled = jax.tree.map(
        lambda x: random.permutation(np.ravel(x)).reshape(x.shape), params[part]
    )
    broken = dataclasses.replace(
        model, variables={**model.variables, "params": {**params, part: shuffled}}
    )
    pairs = [(explain(model, image), explain(broken, image)) for image in photos / np.float32(255)]
    # The share that has moved.
    assert np.mean([np.abs(a.routing - b.routing).sum() / 2 for a, b in pairs]) > 0.25
    assert (
        np.mean([np.corrcoef(a.gradient.ravel(), b.gradient.ravel())[0, 1] for a, b in pairs]) < 0.3
    )


def test_the_command_draws_a_picture_and_gives_the_shares(run, tmp_path):
    file, out = tmp_path / "digit.png", tmp_path / "new" / "why.png"
    Image.fromarray(load(sr_jax.config.load("digits_sr")).splits["test"].images[0, ..., 0]).save(
        file
    )
    result, (predicted,) = (
        cli_json("explain", run, file, f"--out={out}"),
        cli_json("predict", run, file)["predictions"],
    )
    assert (result["label"], result["probability"]) == (
        predicted["label"],
        pytest.approx(predicted["probability"]),
    )
    assert (np.ndim(result["routing"]), np.sum(result["routing"])) == (2, pytest.approx(1))
    with Image.open(out) as picture:
        assert picture.format == "PNG"
    assert "would replace" in refusal("explain", run, file, f"--out={file}")
    assert ".png" in refusal("explain", run, file, "--out=why.jpg")
    assert "not a file" in refusal("explain", run, tmp_path)


@pytest.mark.usefixtures("_without_gradient")
def test_an_explanation_replaces_only_an_earlier_one_unless_it_is_asked_to(run, tmp_path):
    file, photo = tmp_path / "digit.png", tmp_path / "photo.png"
    for path in (file, photo):
        Image.fromarray(np.eye(8, dtype=np.uint8) * 255).save(path)
    words = ("explain", run, file, f"--out={photo}")
    assert "--overwrite" in refusal(*words)
    assert photo.read_bytes() == file.read_bytes()
    assert cli(*words, "--overwrite").code == 0
    assert photo.read_bytes() != file.read_bytes()
    assert cli(*words).code == 0
