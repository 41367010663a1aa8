"""`model.backbone=timm:...`, with a tiny ResNet in a folder. tests/models/test_timm.py has the real
weights.
"""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import sr_jax
from sr_jax import config as configs
from sr_jax.building import timm_files
from sr_jax.building.defaults import resolve
from sr_jax.data import DataInfo
from sr_jax.runtime.devices import on_one_device
from sr_jax.sweep.run_groups import run_name
from sr_jax.training import plan
from tests.support import assert_close, cli, refusal
from tests.training.support import Stopped, start_from, stop, task_of

MEAN, STD = (0.25, 0.5, 0.75), (0.125, 0.25, 0.375)
COLOUR = DataInfo((32, 32, 3), ("a", "b"), (0.1,) * 3, (0.9,) * 3, examples={"train": 64})


def write_backbone(folder, seed=0, tensors=None, **description):
    """A ResNet with one stage of one block. A tensor that is given as None is left out."""
    random, arrays = (
        np.random.default_rng(seed),
        {"fc.weight": np.ones((5, 8)), "bn1.num_batches_tracked": np.array(1)},
    )
    for conv, norm, shape in (
        ("conv1", "bn1", (64, 3, 7, 7)),
        ("layer1.0.conv1", "layer1.0.bn1", (8, 64, 3, 3)),
        ("layer1.0.conv2", "layer1.0.bn2", (8, 8, 3, 3)),
        ("layer1.0.downsample.0", "layer1.0.downsample.1", (8, 64, 1, 1)),
    ):
        arrays[f"{conv}.weight"] = random.normal(0, 0.1, shape).astype(np.float32)
        for name in ("weight", "bias", "running_mean", "running_var"):
            arrays[f"{norm}.{name}"] = random.uniform(0.5, 1, shape[0]).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {name: x for name, x in (arrays | (tensors or {})).items() if x is not None}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    usual = {"architecture": "resnet18", "model_args": {"layers": [1], "channels": [8]}}
    (folder / "config.json").write_text(
        json.dumps(usual | {"pretrained_cfg": {"mean": MEAN, "std": STD}} | description)
    )
    return f"timm:{folder}"


def config_with(backbone, changes=None):
    usual = {"model.backbone": backbone, "model.capsules": 2, "train.epochs": 2, "data.limit": 160}
    return configs.load("digits_sr", usual | (changes or {}))


@pytest.mark.slow
def test_a_frozen_backbone_is_kept_and_its_folder_is_needed_only_to_begin(tmp_path):
    backbone = write_backbone(tmp_path / "tiny net")
    config = config_with(backbone, {"train.freeze": "backbone"})
    expected = timm_files.read(backbone, timm_files.describe(backbone, {})).variables
    first = expected["params"]["backbone"]["conv1"]
    first["kernel"] = first["kernel"].sum(axis=2, keepdims=True)  # The digits are grey.
    with pytest.raises(Stopped):
        sr_jax.train(config, tmp_path / "run", on_epoch=stop)
    write_backbone(tmp_path / "tiny net", seed=1)
    with pytest.raises(sr_jax.UserError, match=r"another config(?s:.*)weights"):
        sr_jax.train(config, tmp_path / "run")

    shutil.rmtree(tmp_path / "tiny net")
    result = sr_jax.train(config, tmp_path / "run")
    assert "code" not in result
    assert cli("export", tmp_path / "run", tmp_path / "copy").code == 0
    assert sr_jax.train(config, tmp_path / "copy")["weights"] == result["weights"]
    converted = cli("convert", tmp_path / "copy", tmp_path / "file", "--to=safetensors")
    assert converted.code == 0 and "warning" not in converted.err
    assert str(tmp_path).encode() not in (tmp_path / "file").read_bytes()
    model = sr_jax.load(tmp_path / "copy")
    assert (model.network.mean, model.network.std) == ((0.5,), (0.25,))
    assert_close(
        {name: {"backbone": x["backbone"]} for name, x in model.variables.items()}, expected, 0
    )

    longer = resolve(config_with(backbone, {"train.init_from": tmp_path / "copy"}))
    variables, info = start_from(longer, DataInfo((8, 8, 1), model.classes, (0.1,), (0.9,)))
    assert_close(variables, model.variables, 0)
    assert (info.mean, info.std) == ((0.5,), (0.25,))
    other = config_with(
        write_backbone(tmp_path / "other", seed=1), {"train.init_from": tmp_path / "copy"}
    )
    with pytest.raises(sr_jax.UserError, match="would replace the weights"):
        start_from(resolve(other), info)


def test_fine_tuning_moves_the_backbone_a_tenth_as_far(tmp_path):
    task = task_of(resolve(config_with(write_backbone(tmp_path))), COLOUR)
    params = {"backbone": {"w": np.zeros(1, np.float32)}, "head": {"w": np.zeros(1, np.float32)}}
    after, _ = task.optimizer.update(
        params, jax.tree.map(np.ones_like, params), task.optimizer.init(params), 0
    )
    assert_close(
        after, {"backbone": {"w": np.array([-0.01])}, "head": {"w": np.array([-0.1])}}, 1e-6
    )


def test_no_gradient_is_computed_through_a_frozen_backbone(tmp_path):
    def convolutions(changes):
        config = config_with(write_backbone(tmp_path), {"model.head": "avgpool", **changes})
        task = task_of(resolve(config), COLOUR)
        traced = jax.make_jaxpr(on_one_device(task.step, jax.devices()[0]))(*task.input_shapes(2))
        return str(traced).count("conv_general_dilated")

    plain = {"model.implementation": "plain"}
    assert (convolutions({**plain, "train.freeze": "backbone"}), convolutions(plain)) == (3, 8)


def test_the_statistics_are_the_weights_unless_they_are_given(tmp_path):
    def statistics(changes):
        info = start_from(resolve(config_with(write_backbone(tmp_path), changes)), COLOUR)[1]
        return info.mean, info.std

    assert statistics({}) == (MEAN, STD)
    assert statistics({"data.mean": "0.5"}) == ((0.5,) * 3, STD)
    assert statistics({"data.std": "0.1,0.2,0.3"}) == (MEAN, (0.1, 0.2, 0.3))
    with pytest.raises(sr_jax.UserError, match=r"data\.mean has 2 numbers, and the images have 3"):
        statistics({"data.mean": "0.5,0.5"})


def test_own_images_get_the_size_of_imagenet():
    def size(changes):
        return resolve(
            configs.load("custom_sr", {"model.backbone": "timm:resnet18.a1_in1k", **changes})
        ).data.image_size

    assert (size({}), size({"data.image_size": 96})) == ((224, 224), (96, 96))


def test_a_runs_name_follows_the_weights_and_not_their_place(tmp_path):
    here, moved, other = (
        run_name(resolve(config_with(write_backbone(tmp_path / place / "net", seed))))
        for place, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    assert here == moved != other


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tensors": {"layer1.0.bn2.bias": None}}, "layer1.0.bn2.bias is missing"),
        (
            {"tensors": {"layer1.0.se.fc1.weight": np.ones(1)}},
            "layer1.0.se.fc1.weight has no place",
        ),
        ({"tensors": {"bn1.bias": np.ones(3)}}, "bn1.bias has the shape [3] in place of [64]"),
        ({"tensors": {"bn1.bias": np.full(64, np.nan)}}, "not finite"),
        ({"architecture": "resnet18d"}, "cannot run the architecture 'resnet18d'"),
        ({"model_args": {"act_layer": "gelu"}}, "model_args set act_layer"),
        ({"model_args": {"layers": "many"}}, "is not a config.json of timm's"),
        ({"pretrained_cfg": {}}, "is not a config.json of timm's"),
    ],
)
def test_other_files_are_refused(tmp_path, files, cause):
    assert cause in refusal(
        "plan", "--config=digits_sr", f"--config.model.backbone={write_backbone(tmp_path, **files)}"
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            "model.backbone=timm:vit_base_patch16_224.mae",
            "cannot run the architecture 'vit_base_patch16_224'",
        ),
        ("model.backbone=timm:resnet18", "such as timm:resnet18.a1_in1k"),
        ("model.backbone=timm:no/folder", "there is no folder no/folder"),
        ("model.backbone_args.layers=[1]", "model.backbone_args cannot be set"),
        ("model.channels=8", "model.channels would have no effect"),
        ("train.freeze=backbone,head/primary", "random weights in head/primary"),
    ],
)
def test_requests_that_cannot_take_effect_are_refused(change, cause):
    changes = dict(word.split("=") for word in ("model.backbone=timm:resnet18.a1_in1k", change))
    assert cause in refusal(
        "plan", "--config=digits_sr", *(f"--config.{k}={v}" for k, v in changes.items())
    )


@pytest.mark.slow
@pytest.mark.optimised
def test_resnet18_with_100_classes_at_224_fits_in_8_gb_by_a_plan_that_downloads_nothing(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(timm_files, "read", None)
    np.savez(
        tmp_path / "data.npz",
        images=np.zeros((500, 8, 8, 3), np.uint8),
        labels=np.arange(500) % 100,
    )
    changes = {"data.path": tmp_path / "data.npz", "model.backbone": "timm:resnet18.a1_in1k"}
    planned = plan.plan(configs.load("custom_sr", changes))
    print(planned)  # For docs/training.md.
    assert (planned["image_shape"], planned["classes"]) == ((224, 224, 3), 100)
    assert planned["train_memory_bytes"] < 8e9
