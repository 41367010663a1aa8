"""`model.layers`, and heads of the user's own."""

import json
import sys

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import sr_jax
from sr_jax import routing
from sr_jax.building import unused_fields
from sr_jax.building.defaults import resolve
from sr_jax.evaluation.explain import explain
from sr_jax.interop import to_stablehlo
from sr_jax.layers import ClassCaps, PrimaryCaps
from sr_jax.models.classifier import Classifier, class_layer_children, variable_shapes
from sr_jax.routing import DynamicRouting
from sr_jax.runs import Run
from sr_jax.sweep.run_groups import label
from sr_jax.training.plan import plan
from tests import own_parts
from tests.support import assert_close, cli, cli_json, flags, last_state, refusal, tiny_config

MIXED = [
    {"capsules": 3, "pose_size": 6, "kernel": 1, "norm": "layer"},
    {
        "capsules": 5,
        "pose_size": 4,
        "kernel": 2,
        "stride": 1,
        "padding": 0,
        "routing": "inverted_attention",
    },
    {"pose_size": 9, "routing": "dynamic", "iterations": 2, "shared": True},
]
SHALLOW = {
    "model.backbone": "one_conv",
    "model.backbone_args": {"kernel": 3, "stride": 2},
    "model.channels": 16,
}


@pytest.mark.slow
def test_layers_spelled_out_give_the_run_of_the_short_way(trained_runs, tmp_path):
    layers = [
        {"capsules": 4, "pose_size": 16, "kernel": 3, "stride": 1, "padding": 1},
        {"routing": "self"},
    ]
    spelled_out = {
        "model.channels": 8,
        "train.epochs": 4,
        "model.capsules": 32,
        "model.layers": layers,
    }
    sr_jax.train(tiny_config(spelled_out), tmp_path)
    chex.assert_trees_all_equal(last_state(tmp_path), last_state(trained_runs()))


@pytest.mark.slow
def test_each_layer_has_its_own_sizes_and_routing(tmp_path):
    config = tiny_config({**SHALLOW, "model.layers": json.dumps(MIXED)})
    assert label(resolve(config)) == "digits_IA-DR-2_caps3"
    sr_jax.train(config, tmp_path)
    model, images = sr_jax.load(tmp_path), np.random.default_rng(0).random((2, 8, 8, 1), np.float32)
    shapes = jax.tree.map(np.shape, model.routing(images))
    assert [shapes[name]["pose"] for name in ("primary", "conv_caps0")] == [
        (2, 3, 3, 3, 6),
        (2, 2, 2, 5, 4),
    ]
    assert shapes["classes"]["coefficients"] == (2, 20, 10)
    assert model.poses(images).shape == (2, 10, 9)
    assert explain(model, images[0]).routing.shape == (3, 3)
    exported = jax.export.deserialize(bytearray(to_stablehlo(model, ["cpu"])))
    assert_close(exported.call(images), model(images), 1e-4)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("side", [16, 41])
def test_a_shared_class_layer_does_not_grow_with_the_image(is_shared, side):
    layers = [{"stride": 2}, {"capsules": 5, "kernel": 2, "stride": 3}, {"shared": is_shared}]
    network = Classifier(3, head="em", layers=layers)
    children = len(
        variable_shapes(network, (side, side, 1))["params"]["head"]["classes"]["routing"]["W"]
    )
    assert (
        children
        == class_layer_children(network, (side, side, 1))
        == (5 if is_shared else {16: 5, 41: 45}[side])
    )


@pytest.mark.parametrize(
    ("layers", "changes", "cause"),
    [
        ([{}], {}, "at least two"),
        ([{"routing": "em"}, {}], {}, "model.layers[0] is PrimaryCaps, which has no routing"),
        (
            [{}, {"shared": True}, {}],
            {},
            "model.layers[1] is a ConvCaps layer, which has no shared",
        ),
        ([{"kernel": 0}, {}], {}, "model.layers[0].kernel must be a whole number from 1"),
        ([{}, {"routing": "avgpool"}], {}, "model.layers[1].routing must be one of"),
        ([{}, {"capsules": 7}], {}, "the data has 10 classes"),
        (
            [{}, {"kernel": 3, "padding": 0}, {}],
            {},
            "3×3 window of head/conv_caps0 does not fit its 1×1 input",
        ),
        ([{"depthwise": True}, {}], {}, "multiple of the backbone's 32 channels"),
        ([{"pose_size": 9}, {"routing": "em"}], {}, "square poses of one size"),
        (
            [{}, {"routing": "tests.own_parts:Regularised", "shared": True}],
            {},
            "cannot share its weights",
        ),
        ([{}, {"routing": "tests.own_parts:OneParentShort"}], {}, "model.layers[1].routing="),
        (
            [{"padding": 2}, {"routing": "tests.own_parts:NeverShares", "shared": True}],
            {},
            "self.child_param",
        ),
        ([{}, {}], {"model.depth": 3}, "contradicts model.layers"),
        ([{}, {}], {"model.head": "avgpool"}, "model.layers would have no effect"),
        ([{}, {"routing": "em"}], {"model.head": "dynamic"}, "model.head would have no effect"),
        (
            [],
            {"model.head": "tests.own_parts:PooledHead", "train.class_rate": 2},
            "class_rate would have no effect",
        ),
        ([], {"model.head": "tests.own_parts:Backbone"}, "classes"),
        (
            [],
            {"model.backbone": "one_conv", "model.backbone_args.size": 3},
            "OneConv takes: kernel",
        ),
        ([], {"data.stereo": True}, "needs data.name=smallnorb"),
    ],
)
def test_bad_layers_are_refused_before_training(tmp_path, layers, changes, cause):
    words = flags({"model.layers": json.dumps(layers), **changes})
    assert cause in refusal("--config=digits_sr", f"--workdir={tmp_path / 'run'}", *words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "field", "value", "is_idle"),
    [
        ("smallnorb_efficient", "model.capsules", 8, True),
        ("smallnorb_efficient", "model.pose_size", 9, True),
        ("smallnorb_smallnet", "model.first_stride", 1, True),
        ("smallnorb_smallnet", "model.capsules", 8, False),
    ],
)
def test_a_field_that_every_layer_overrides_is_pointed_out(name, field, value, is_idle, capsys):
    config = resolve(sr_jax.config.load(name, {field: value}))
    unused_fields.check(config, sr_jax.data.open_source(config).info)
    assert (f"{field} has no effect" in capsys.readouterr().err) == is_idle


def test_a_layers_routing_is_never_imported_from_the_runs_folder(run, monkeypatch):
    (run / "smuggled.py").write_text("raise SystemExit('it ran')")
    monkeypatch.syspath_prepend(run)
    values = json.loads((run / "config.json").read_text())
    values["model"]["layers"] = [{}, {"routing": "smuggled:Routing"}]
    (run / "config.json").write_text(json.dumps(values))
    assert "never executed" in refusal("eval", run)
    assert cli("report", run).code == 0
    assert "smuggled" not in sys.modules


def test_a_part_may_be_given_as_the_class_or_function_itself():
    given = {
        "model.backbone": own_parts.Backbone,
        "model.head": routing.EMRouting,
        "model.layers": [{}, {"routing": own_parts.Tempered}, {}],
        "train.loss": own_parts.smoothed_loss,
        "train.optimizer": optax.adam,
    }
    assert [resolve(tiny_config(given))[name] for name in given] == [
        "tests.own_parts:Backbone",
        "em",
        ({}, {"routing": "tests.own_parts:Tempered"}, {}),
        "tests.own_parts:smoothed_loss",
        "optax:adam",
    ]
    for nameless in (lambda log_scores, labels: 0, own_parts.Backbone()):
        with pytest.raises(sr_jax.UserError, match="top level of a module"):
            tiny_config({"train.loss": nameless})


@pytest.mark.slow
def test_an_own_head_is_planned_resumed_attacked_converted_and_reported(tmp_path):
    config = tiny_config({"model.head_args.width": 24, "model.channels": 8, "train.epochs": 4})
    config.model.head, run = own_parts.PooledHead, tmp_path / "run"

    def stop(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sr_jax.train(config, run, on_epoch=stop)
    assert len(Run(run).metrics()) == 1
    result = sr_jax.train(config, run)
    assert result["accuracy"] > 0.8
    assert result["parameters"] == plan(config)["parameters"]
    assert Run(run).metrics()[-1]["losses"]["activity"] > 0
    assert label(Run(run).config()) == "digits_PooledHead"
    (audit,) = cli_json("audit", run, "--eps=0.2", "--limit=16", "--attacks=pgd")["results"]
    assert audit["robust_accuracy"] < audit["clean_accuracy"]
    for form in ("safetensors", "stablehlo"):
        assert cli_json("convert", run, tmp_path / form, f"--to={form}")["bytes"] > 0
    assert cli_json("report", run)["runs"] == 1
    assert "| PooledHead " in (run / "report/errors.md").read_text()
    with pytest.raises(sr_jax.UserError, match="has no capsules"):
        sr_jax.load(run).poses(np.zeros((1, 8, 8, 1)))


def test_primary_capsules_that_do_not_suit_their_routing_are_refused():
    class Network(nn.Module):
        squashes: bool

        @nn.compact
        def __call__(self, features):
            capsules = PrimaryCaps(2, squashes=self.squashes, name="primary")(features)
            return ClassCaps(DynamicRouting(3))(capsules)

    def initialise(squashes):
        return jax.eval_shape(Network(squashes).init, jax.random.key(0), np.ones((1, 2, 2, 4)))

    assert "activation" not in initialise(squashes=True)["params"]["primary"]
    with pytest.raises(sr_jax.UserError, match="squashes=True"):
        initialise(squashes=False)
