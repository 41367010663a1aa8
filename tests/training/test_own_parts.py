import json
import sys

import chex
import jax
import numpy as np
import pytest

import sr_jax
from sr_jax import config
from sr_jax.building import run_data, unused_fields
from sr_jax.building.defaults import resolve
from sr_jax.building.experiment import Experiment
from sr_jax.data import DataInfo, Examples
from sr_jax.runs import Run
from sr_jax.runtime.devices import on_one_device
from tests import own_parts
from tests.support import (
    ROOT,
    assert_close,
    cli,
    cli_json,
    finish,
    flags,
    kill_when,
    last_state,
    refusal,
    start,
    tiny_config,
    untimed_metrics,
)
from tests.training.support import task_of

OWN = {
    "model.backbone": "tests.own_parts:Backbone",
    "model.backbone_args.widths": "[8, 16]",
    "model.channels": 16,
    "model.head": "tests.own_parts:Tempered",
    "model.head_args.temperature": 2,
    "model.pose_size": 6,
    "train.loss": "tests.own_parts:smoothed_loss",
    "train.optimizer": "tests.own_parts:clipped_adam",
    "train.optimizer_args.largest": 0.5,
    "train.schedule": "tests.own_parts:halving",
    "train.learning_rate": 0.01,
    "train.epochs": 6,
}
PRIVATE = {"l2_norm_clip": 1, "noise_multiplier": 0.1, "key": 0}
INFO = DataInfo((8, 8, 1), tuple("abc"), examples={"train": 64})


def command(workdir, changes):
    return ["--config=digits_sr", f"--workdir={workdir}", *flags(changes)]


@pytest.mark.slow
def test_own_parts_are_trained_killed_resumed_swept_and_audited(tmp_path):
    sweep = tmp_path / "mine.py"
    overrides = {
        name: value for name, value in config.flatten(tiny_config(OWN)).items() if name != "seed"
    }
    sweep.write_text(
        "from sr_jax.sweep import Audit, Runs\ndef get_sweep(): return [Runs(['digits_sr'], "
        f"[{overrides!r}], 2, (), [Audit(0.1, 32, ('fgsm', 'pgd'))])]"
    )
    killed = (
        tmp_path
        / "study"
        / cli_json("sweep", sweep, f"--workdir={tmp_path}/study", "--dry-run")["runs"][0]["name"]
    )
    kill_when(
        start(*command(killed, OWN), cwd=ROOT),
        lambda: (killed / "checkpoints/1/commit_success.txt").exists(),
    )
    assert Run(killed).status()["state"] == "unfinished"
    assert "Resuming" in cli(*command(killed, OWN)).err
    assert cli_json(*command(tmp_path / "unbroken", OWN))["accuracy"] > 0.8
    chex.assert_trees_all_equal(last_state(killed), last_state(tmp_path / "unbroken"))
    assert untimed_metrics(killed) == untimed_metrics(tmp_path / "unbroken")
    assert Run(killed).metrics()[-1]["learning_rate"] == pytest.approx(0.005, rel=0.01)
    assert sr_jax.load(killed).poses(np.zeros((1, 8, 8, 1))).shape == (1, 10, 6)

    history = Run(killed).metrics()
    assert [
        run["state"] for run in cli_json("sweep", sweep, f"--workdir={tmp_path}/study")["runs"]
    ] == ["finished"] * 2
    assert Run(killed).metrics() == history
    (audit,) = cli_json("audit", killed, "--eps=0.1", "--limit=32", "--attacks=fgsm,pgd")["results"]
    assert 0 < audit["robust_accuracy"] < audit["clean_accuracy"]
    assert cli_json("report", tmp_path / "study")["runs"] == 2
    assert "Tempered-1" in (tmp_path / "study/report/audits.md").read_text()


@pytest.mark.slow
def test_an_own_backbone_an_adversary_and_a_decoder_train_on_two_devices_as_on_one(tmp_path):
    """Nothing here may scale up a gradient that is only rounding: not Adam, nor an attack on
    untrained self-routing.
    """
    changes = {
        "model.backbone": "tests.own_parts:Backbone",
        "model.backbone_args.dropout": 0,
        "data.limit": 160,
        "adversary.eps": 0.5,
        "adversary.norm": "l2",
        "adversary.steps": 2,
        "train.reconstruction": 0.01,
        "train.learning_rate": 0.02,
        "model.head": "uniform",
        "train.optimizer": "optax:sgd",
    }
    finish(start(*command(tmp_path / "two", changes), devices=2, cwd=ROOT))
    cli_json(*command(tmp_path / "one", changes))
    assert Run(tmp_path / "two").environment()["device_count"] == 2
    for part in ("params", "batch_stats"):
        two, one = (jax.tree.leaves(last_state(tmp_path / name)[part]) for name in ("two", "one"))
        assert_close(
            *(np.concatenate([np.ravel(x) for x in leaves]) for leaves in (two, one)), 1e-4
        )
    assert_close(
        *(
            [row["validation_robust_loss"] for row in Run(tmp_path / n).metrics()]
            for n in ("two", "one")
        ),
        1e-4,
    )


def test_a_backbone_with_partitioning_annotations_and_no_statistics_trains_and_loads(tmp_path):
    changes = {"model.backbone": "tests.own_parts:Annotated"}
    result = cli_json(
        *command(tmp_path, {**changes, "model.head": "avgpool", "train.optimizer": "sign_sgd"})
    )
    assert cli_json("eval", tmp_path)["loss"] == result["loss"]
    assert sr_jax.load(tmp_path).variables["batch_stats"] == {}


@pytest.mark.parametrize(
    ("changes", "causes"),
    [
        ({"model.backbone": "Flat"}, ["[7, H, W, C]", "float32 [7, 64]"]),
        ({"model.backbone": "AlwaysDrops"}, ["train=False"]),
        ({"model.backbone": "AlwaysTrains"}, ["train=False"]),
        ({"model.backbone": "TakesNoTrain"}, ["model.backbone=", "TypeError"]),
        ({"model.backbone": "Counts"}, ["counters"]),
        ({"model.backbone": "NeedsWidth"}, ["--config.model.backbone_args.width="]),
        ({"model.backbone": "mean_loss"}, ["no subclass of flax.linen.Module"]),
        (
            {"model.backbone": "Backbone", "model.backbone_args.width": 3},
            ["takes: widths, dropout"],
        ),
        ({"model.head": "OneParentShort"}, ["[7, 10]", "float32 [7, 9]"]),
        (
            {"model.head": "Tempered", "model.head_args.parents": 3},
            ["cannot set parents", "temperature"],
        ),
        ({"model.head": "Softmax"}, ["it gives probabilities"]),
        ({"model.head": "MixesImages"}, ["batch"]),
        ({"model.head": "ForgetsTrain"}, ["log_activation must take it too"]),
        ({"train.loss": "mean_loss"}, ["floats [7]", "float32 []"]),
        ({"train.loss": "absent"}, ["no function named 'absent'"]),
        ({"train.optimizer": "no_transformation"}, ["must return an optax.GradientTransformation"]),
        ({"train.optimizer": "widening_optimizer"}, ["must keep shapes"]),
        ({"train.optimizer": "clipped_adam", "train.optimizer_args.lagrest": 1}, ["lagrest"]),
        (
            {"train.optimizer": "clipped_adam", "train.weight_decay": 0.1},
            ["train.weight_decay would have no effect"],
        ),
        ({"train.schedule": "no_schedule"}, ["train.schedule=", "not callable"]),
    ],
)
def test_a_broken_part_is_refused_before_training(tmp_path, changes, causes):
    changes = {
        name: f"tests.own_parts:{v}" if isinstance(v, str) else v for name, v in changes.items()
    }
    message = refusal(*command(tmp_path / "run", changes))
    assert all(cause in message for cause in causes), message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train.optimizer": "loin"}, "Did you mean lion?"),
        ({"train.optimizer": "muon"}, "Did you mean contrib.muon?"),
        ({"train.optimizer": "chain"}, "no optimiser of that name"),
        ({"train.optimizer": "lion", "train.momentum": 0.5}, "train.momentum would have no effect"),
        ({"model.head_args.temperature": 2}, "model.head_args would have no effect"),
        ({"model.backbone_args.width": 2}, "model.backbone_args would have no effect"),
        ({"model.head_args": "[1]"}, "must be keyword arguments"),
        ({"model.head": "em", "model.pose_size": 8}, "square poses"),
        ({"model.head": "conv", "train.reconstruction": 0.1}, "needs a head with capsules"),
        ({"adversary.steps": 3}, "needs adversary.eps"),
        ({"adversary.eps": 8}, "write 8/255"),
        ({"train.freeze": "backbon"}, "It has: backbone, head"),
        ({"train.freeze": "backbone,head"}, "nothing to train"),
        (
            {"train.optimizer": "contrib.dpsgd", "train.optimizer_args": json.dumps(PRIVATE)},
            "each image's own",
        ),
        (
            {"train.optimizer": "contrib.schedule_free_sgd", "train.class_rate": 2},
            "own copy of the weights",
        ),
        ({"train.lr_drops": 0.3}, "train.lr_drops would have no effect"),
    ],
)
def test_a_mistake_in_the_fields_is_refused_before_training(tmp_path, changes, cause):
    assert cause in refusal(*command(tmp_path / "run", changes))
    assert cause in refusal("plan", "--config=digits_sr", *flags(changes))
    assert not (tmp_path / "run").exists()


def test_batch_statistics_of_one_image_are_refused(tmp_path):
    changes = {"model.head": "variational", "train.batch_size": 1}
    assert "Use a larger batch" in refusal(*command(tmp_path / "run", changes))


def test_an_idle_field_stops_neither_a_run_that_exists_nor_a_built_in_config():
    idle = resolve(tiny_config({"train.lr_drops": 0.3, "train.freeze": "backbone"}))
    begun = run_data.basis_of(None, idle)._replace(has_begun=True)
    assert Experiment.of(idle, begun).task.frozen == ("backbone",)
    with pytest.raises(sr_jax.UserError, match="would have no effect"):
        unused_fields.check(idle)
    unused_fields.check(resolve(tiny_config({"train.schedule": "cosine"}, "cifar10_sr")))


def test_one_config_with_a_pose_size_serves_a_cnn_too():
    changes = {"model.head": "avgpool", "model.pose_size": 8}
    assert cli("plan", "--config=digits_sr", *flags(changes)).code == 0


def test_a_routings_loss_is_added_once_and_its_dropout_and_statistics_work():
    batch = Examples(
        np.random.default_rng(0).integers(0, 256, (8, 8, 8, 1), np.uint8), np.arange(8) % 3
    )

    def first_step(penalty, dropout):
        own = {
            "model.head": "tests.own_parts:Regularised",
            "model.head_args": {"penalty": penalty, "dropout": dropout},
        }
        small = {
            "model.backbone": "tests.own_parts:Annotated",
            "model.depth": 2,
            "train.reconstruction": 1e-4,
        }
        task = task_of(resolve(tiny_config({**own, **small})), INFO)
        before = jax.jit(task.first_state)(0)
        return before, *on_one_device(task.step, jax.devices()[0])(
            before, task.first_metrics(), np.int32(0), batch
        )

    (_, plain, usual), (before, after, metrics), (*_, dropped) = (
        first_step(*x) for x in ((0, 0), (2, 0), (0, 0.5))
    )
    layers = ("conv_caps0", "classes")
    penalty = 2 * sum(
        np.square(before["params"]["head"][name]["routing"]["W"]).sum() for name in layers
    )
    assert [metrics.sown["penalty"], metrics.loss - usual.loss] == pytest.approx(
        [penalty] * 2, rel=1e-4
    )
    assert abs(dropped.loss - usual.loss) > 1e-3
    for name in layers:
        assert after["batch_stats"]["head"][name]["routing"]["BatchNorm_0"]["mean"].any()
        sizes = [
            np.square(state["params"]["head"][name]["routing"]["W"]).sum()
            for state in (after, plain)
        ]
        assert sizes[0] < sizes[1]


def test_a_sown_loss_is_logged_by_name(tmp_path):
    changes = {
        "model.head": "tests.own_parts:Regularised",
        "model.head_args.penalty": 0.01,
        "train.epochs": 1,
    }
    log = cli(*command(tmp_path, {**changes, "model.backbone": "tests.own_parts:Annotated"})).err
    (record,) = Run(tmp_path).metrics()
    assert f"penalty {record['losses']['penalty']:.4f}" in log
    assert 0 < record["losses"]["penalty"] < record["train_loss"]


@pytest.mark.parametrize(
    ("section", "changes", "is_refused"),
    [
        ("model", {"backbone": "os:mkdir", "backbone_args": {"path": "called"}}, True),
        ("model", {"head": "os:mkdir", "head_args": {"path": "called"}}, True),
        (
            "model",
            {"backbone": "logging:FileHandler", "backbone_args": {"filename": "called"}},
            True,
        ),
        ("model", {"backbone": "program.__main__:Backbone"}, True),
        (
            "train",
            {
                "optimizer": "program.part:make",
                "loss": "program.part:f",
                "schedule": "program.part:f",
            },
            False,
        ),
    ],
)
def test_opening_a_run_calls_no_function_that_its_config_names(
    run, tmp_path, monkeypatch, section, changes, is_refused
):
    (tmp_path / "program").mkdir()
    for name in ("__main__.py", "part.py"):
        (tmp_path / "program" / name).write_text("open('called', 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    values = json.loads((run / "config.json").read_text())
    values[section] |= changes
    (run / "config.json").write_text(json.dumps(values))
    assert cli("eval", run).code == (2 if is_refused else 0)
    assert cli("export", run, tmp_path / "copy").code in (0, 2)
    assert not (tmp_path / "called").exists()
    sys.modules.pop("program", None)


@pytest.mark.slow
def test_a_loss_that_a_notebook_defines_anew_is_compiled_anew(tmp_path, monkeypatch):
    changes = {
        "train.loss": "tests.own_parts:smoothed_loss",
        "model.head": "avgpool",
        "train.epochs": 1,
    }
    sr_jax.train(tiny_config(changes), tmp_path / "before")
    monkeypatch.setattr(
        own_parts, "smoothed_loss", lambda log_scores, labels: 0 * log_scores[:, 0] + 7
    )
    sr_jax.train(tiny_config(changes), tmp_path / "after")
    assert Run(tmp_path / "after").metrics()[0]["train_loss"] == 7


def test_a_backbone_that_a_notebook_defines_anew_is_another_task(monkeypatch):
    resolved = resolve(tiny_config({"model.backbone": "tests.own_parts:Backbone"}))
    before = task_of(resolved, INFO)
    assert task_of(resolved, INFO) == before
    monkeypatch.setattr(own_parts, "Backbone", type("Backbone", (own_parts.Backbone,), {}))
    assert task_of(resolved, INFO) != before


def test_keyword_arguments_come_from_flags_files_and_stored_runs():
    from_flags = config.load(
        "digits_sr", {"model.head_args.t": "2", "model.head_args.mode": "soft"}
    )
    from_a_file = config.load("digits_sr")
    from_a_file.model.head_args.mode, from_a_file.model.head_args.t = "soft", 2
    stored = config.with_values(json.loads(json.dumps(from_a_file.to_dict())), {})
    assert config.flatten(from_flags)["model.head_args"] == {"mode": "soft", "t": 2}
    assert not config.differences(from_flags, stored)
    assert config.differences(from_flags, config.with_values(stored, {"model.head_args.t": 3}))


@pytest.mark.slow
def test_variational_routing_shares_its_statistics_between_devices(tmp_path):
    changes = {
        "model.head": "variational",
        "model.iterations": 1,
        "data.limit": 80,
        "train.epochs": 1,
        "train.optimizer": "sgd",
        "train.learning_rate": 0.001,
    }
    finish(start(*command(tmp_path / "two", changes), devices=2))
    cli_json(*command(tmp_path / "one", changes))
    assert Run(tmp_path / "two").environment()["device_count"] == 2
    assert_close(
        *(last_state(tmp_path / name)["batch_stats"]["head"]["classes"] for name in ("two", "one")),
        1e-4,
    )
