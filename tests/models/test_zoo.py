import runpy

import jax
import numpy as np
import pytest

import sr_jax
from sr_jax import config, data
from sr_jax.building.defaults import resolve
from sr_jax.building.network import network_of
from sr_jax.models.classifier import count, variable_shapes
from tests import formats
from tests.support import assert_close, cli_json, tiny_config

SMALLNET_DR = [{"kernel": 5, "padding": 1, "norm": "none"}, {}, {}]


def built(name, changes=None):
    resolved = resolve(config.load(name, changes))
    info = data.open_source(resolved).info
    return network_of(resolved, info), info.shape


@pytest.mark.parametrize(
    ("name", "changes", "parameters"),
    [
        ("mnist_capsnet", {}, 8_215_568),
        ("mnist_capsnet", {"train.reconstruction": 0}, 6_804_224),
        ("smallnorb_matrix", {}, 316_650),
        ("smallnorb_variational", {}, 95_882),
        ("smallnorb_efficient", {}, 151_664),
        ("cifar10_inverted", {}, 561_297),
        ("smallnorb_smallnet", {}, 2_432_864),
        ("smallnorb_smallnet", {"model.head": "em"}, 1_837_898),
        ("smallnorb_smallnet", {"model.head": "dynamic", "model.layers": SMALLNET_DR}, 2_978_560),
        ("smallnorb_smallnet", {"data.name": "cifar10"}, 2_506_912),
    ],
)
def test_each_network_has_its_authors_parameters(name, changes, parameters):
    assert count(variable_shapes(*built(name, changes))["params"]) == parameters


@pytest.mark.slow
@pytest.mark.optimised
def test_the_published_efficient_capsnet_gets_574_test_pairs_wrong(shared):
    file = np.load(shared / "golden/checkpoints/efficient_capsnet_smallnorb.npz")

    def layer(name):
        return {key.split("/")[1]: file[key] for key in file if key.startswith(f"{name}/")}

    params = {
        "backbone": {
            f"{kind}{index}": layer(f"{kind}{index}")
            for kind in ("conv", "norm")
            for index in range(4)
        },
        "head": {"primary": {"pose": layer("primary")}, "classes": {"routing": layer("classes")}},
    }
    network = built("smallnorb_efficient")[0].clone(
        mean=tuple(file["mean"]), std=tuple(file["std"])
    )
    assert file["mean"].min() > 1  # They are in grey levels, so the pixels are not divided by 255.

    @jax.jit
    def lengths(pairs):
        images = jax.image.resize(
            pairs.astype(np.float32), (len(pairs), 2, 64, 64), "bilinear", antialias=False
        )
        crops = images[:, :, 8:56, 8:56].transpose(0, 2, 3, 1)
        return jax.numpy.exp(network.apply({"params": params}, crops, method="log_scores"))

    pairs = runpy.run_path(str(shared / "data/smallnorb/unpack.py"))["pairs"]("test")
    found = np.concatenate([lengths(some) for some in np.split(pairs, 243)])
    assert_close(found[:100], file["lengths"], 1e-4)
    assert abs(np.sum(found.argmax(axis=1) != np.arange(24_300) % 5) - 574) <= 3


def test_a_stereo_pair_is_the_two_cameras_images(tmp_path):
    fields = {"data.path": formats.write_smallnorb(tmp_path), "data.image_size": 24}
    single, pairs = (
        data.load(config.load("smallnorb_sr", {**fields, "data.stereo": on}))
        for on in (False, True)
    )
    assert (pairs.info.shape, pairs.info.stored_shape) == ((24, 24, 2), (40, 40, 2))
    for name, (images, labels) in pairs.splits.items():
        for camera in (0, 1):
            np.testing.assert_array_equal(
                images[..., camera], single.splits[name].images[camera::2, ..., 0]
            )
            np.testing.assert_array_equal(labels, single.splits[name].labels[camera::2])


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("head", ["variational", "inverted_attention", "self_attention"])
def test_a_newer_routing_learns_the_digits_and_is_audited(tmp_path, head, depth):
    small = {
        "model.channels": 16,
        "model.capsules": 8,
        "model.head": head,
        "model.depth": depth,
        "train.epochs": 15,
    }
    assert sr_jax.train(tiny_config(small), tmp_path)["accuracy"] > 0.93
    model, images = (
        sr_jax.load(tmp_path),
        np.float32(np.arange(2)[:, None, None, None] * np.ones((8, 8, 1))),
    )
    assert np.isfinite(jax.jit(jax.grad(lambda x: model(x)[:, 0].sum()))(images)).all()
    (audit,) = cli_json("audit", tmp_path, "--eps=0.2", "--limit=32", "--attacks=pgd,vote")[
        "results"
    ]
    assert audit["robust_accuracy"] < audit["clean_accuracy"]
