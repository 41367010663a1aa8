import dataclasses

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

import sr_jax
from sr_jax.building import other_channels
from sr_jax.building.defaults import resolve
from sr_jax.learning import freezing
from sr_jax.models import Classifier
from sr_jax.runs import Run
from tests.support import (
    TRAINED,
    assert_close,
    cli,
    cli_json,
    flags,
    last_state,
    refusal,
    tiny_config,
)
from tests.training.support import Stopped, start_from, stop


def fine_tune(workdir, source, changes):
    changes = {**TRAINED, "train.epochs": 1, "train.init_from": source, **changes}
    return cli("--config=digits_sr", f"--workdir={workdir}", *flags(changes))


def test_a_finished_run_is_trained_for_longer(run, tmp_path):
    finished = fine_tune(tmp_path / "longer", run, {"train.learning_rate": 1e-9})
    assert f"Taking from {run}: backbone, head." in finished.err
    assert "afresh" not in finished.err
    assert "warning" not in finished.err, finished.err
    for after, before in zip(
        *map(
            jax.tree.leaves,
            (last_state(tmp_path / "longer")["params"], sr_jax.load(run).variables["params"]),
        ),
        strict=True,
    ):
        np.testing.assert_allclose(after, before, atol=1e-5)
    run.rename(tmp_path / "gone")  # The new run stands alone.
    assert cli("eval", tmp_path / "longer").code == 0


@pytest.mark.slow
def test_frozen_layers_get_the_sources_inputs_also_after_resuming(run, tmp_path):
    digits = load_digits()
    images = np.rint(digits.images[:200] * 4).astype(np.uint8)[..., None]  # Four times darker.
    np.savez(tmp_path / "dark.npz", images=images, labels=digits.target[:200])
    data = {"data.name": "custom", "data.path": tmp_path / "dark.npz", "model.head": "avgpool"}
    config = tiny_config({**TRAINED, **data, "train.init_from": run, "train.freeze": "backbone"})
    with pytest.raises(Stopped):
        sr_jax.train(config, tmp_path / "tuned", on_epoch=stop)
    expected = sr_jax.load(run).features(images / np.float32(255))
    run.rename(tmp_path / "gone")
    sr_jax.train(config, tmp_path / "tuned")
    assert_close(sr_jax.load(tmp_path / "tuned").features(images / np.float32(255)), expected, 1e-6)


@pytest.mark.parametrize("command", ["train", "plan"])
def test_no_random_weights_are_frozen(run, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    words = command, "--config=digits_sr"
    assert "Give train.init_from" in refusal(*words, *flags({"train.freeze": "backbone"}))
    changes = {**TRAINED, "train.init_from": run, "train.freeze": "head", "model.head": "uniform"}
    assert "random weights in head/classes" in refusal(*words, *flags(changes))
    assert "train.init_from=nowhere" in refusal(*words, *flags({"train.init_from": "nowhere"}))
    assert "model.channels=8" in refusal(
        *words, *flags({"train.init_from": run, "model.channels": 2})
    )
    assert not (tmp_path / "runs").exists()


def test_other_classes_sizes_and_channels_with_a_frozen_backbone(run, tmp_path):
    digits = load_digits()
    colour = (
        np.rint(digits.images * 255 / 16)
        .astype(np.uint8)
        .repeat(2, 1)
        .repeat(2, 2)[..., None]
        .repeat(3, 3)
    )
    parity = np.where(digits.target % 2, "odd", "even")
    np.savez(tmp_path / "parity.npz", x_train=colour, y_train=parity)
    changes = {
        "data.name": "custom",
        "data.path": tmp_path / "parity.npz",
        "train.freeze": "backbone,head/primary/pose",
    }
    finished = fine_tune(tmp_path / "tuned", run, changes)
    assert finished.code == 0, finished.err
    assert "backbone, head/primary." in finished.err
    assert "Starting afresh (other classes): head/classes." in finished.err
    assert "Adapting to 3 channel(s): the first convolution." in finished.err
    after, before = last_state(tmp_path / "tuned"), jax.device_get(sr_jax.load(run).variables)
    kernels = [tree["params"]["backbone"]["conv0"].pop("kernel") for tree in (after, before)]
    assert_close(kernels[0].sum(axis=2, keepdims=True), kernels[1], 1e-6)
    for collection in ("params", "batch_stats"):
        chex.assert_trees_all_equal(after[collection]["backbone"], before[collection]["backbone"])
        now, then = (tree[collection]["head"]["primary"] for tree in (after, before))
        chex.assert_trees_all_equal(now["pose"], then["pose"])
        assert all(
            jax.tree.leaves(
                jax.tree.map(lambda a, b: (a != b).any(), now["activation"], then["activation"])
            )
        )
    assert Run(tmp_path / "tuned").status()["result"]["accuracy"] > 0.6


@pytest.mark.parametrize("frozen", [["backbone"], ["backbone/BatchNorm_0", "backbone/Dropout_0"]])
def test_a_frozen_part_runs_in_inference_mode(frozen):
    network = Classifier(3, backbone="tests.own_parts:Backbone", head="avgpool")
    images = np.random.default_rng(0).random((4, 8, 8, 1), np.float32)
    variables = jax.jit(network.init)(jax.random.key(0), images)

    def in_training(parts):
        with nn.intercept_methods(freezing.interceptor(parts, None)):
            return network.apply(
                variables,
                images,
                True,
                mutable=["batch_stats"],
                rngs={"dropout": jax.random.key(1)},
            )[0]

    expected = network.apply(variables, images)
    assert_close(in_training(frozen), expected, 1e-6)
    assert np.abs(in_training([]) - expected).max() > 0.01


@pytest.mark.slow
def test_another_routing_keeps_the_primary_capsules_but_no_routing_weights(trained_runs):
    source = trained_runs("uniform")  # Its W has the name and shape of dynamic routing's.
    config = resolve(tiny_config({**TRAINED, "model.head": "dynamic", "train.init_from": source}))
    head = start_from(config, Run(source).data_info())[0]["params"]["head"]
    assert list(head) == ["primary"]


def start_on(source, classes, changes=None):
    config = resolve(
        sr_jax.config.load("digits_sr", {"train.init_from": source, **(changes or {})})
    )
    info = dataclasses.replace(Run(source).data_info(), classes=tuple(classes))
    return config, start_from(config, info)[0]["params"]


def test_a_class_keeps_its_weights_by_name(trained_runs):
    source = trained_runs("avgpool")
    before = sr_jax.load(source).variables["params"]["head"]["classes"]
    _, params = start_on(source, ["7", "new", "2"], {"model.head": "avgpool"})
    for name, array in params["head"]["classes"].items():
        np.testing.assert_array_equal(array[..., [0, 2]], before[name][..., np.array([7, 2])])
        assert np.isnan(array[..., 1]).all()  # It starts at random.


def test_the_network_is_the_sources_unless_another_is_asked_for(trained_runs):
    source = trained_runs()
    classes = Run(source).data_info().classes
    config, params = start_on(source, classes)
    assert config.model.to_dict() == Run(source).config().model.to_dict()
    assert_close(params, sr_jax.load(source).variables["params"], 0)
    assert start_on(source, classes, {"model.capsules": 6})[0].model.capsules == 6


def test_the_starting_weights_are_kept_if_no_epoch_is_better(run, tmp_path):
    harmful = {"train.optimizer": "adamw", "train.learning_rate": 3.0}
    finished = fine_tune(tmp_path / "tuned", run, harmful)
    assert "No epoch was better" in finished.err
    before, after = (Run(path).status()["result"] for path in (run, tmp_path / "tuned"))
    assert (after["best_epoch"], after["accuracy"]) == (0, before["accuracy"])
    assert cli_json("eval", tmp_path / "tuned")["accuracy"] == before["accuracy"]
    exported = cli_json("export", tmp_path / "tuned", tmp_path / "copy")["workdir"]
    assert_close(sr_jax.load(exported).variables, sr_jax.load(run).variables, 0)


def test_each_colour_keeps_its_kernel_when_bands_are_added():
    kernel = np.random.default_rng(0).normal(size=(3, 3, 3, 5)).astype(np.float32)
    wider = other_channels.kernel_for(kernel, 4)
    scale = wider[0, 0, 0, 0] / kernel[0, 0, 0, 0]
    assert scale > 0
    assert_close(wider[:, :, :3], scale * kernel, 1e-6)
