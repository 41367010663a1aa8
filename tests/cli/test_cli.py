import itertools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import sr_jax
from sr_jax import config, data
from sr_jax.building.defaults import resolve
from sr_jax.runs import Run
from tests.support import cli, cli_json, finish, flags, refusal, start, tiny_config


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--config.model.capsuls=8", "Did you mean model.capsules"),
        ("--config.epochs=3", "Did you mean train.epochs"),
        ("--config.model.head=capsule", "one of dynamic, em, self"),
        ("--config.model.head=nowhere.at_all:Routing", "cannot import 'nowhere.at_all'"),
        ("--config.model.head=json:JSONDecoder", "no subclass of sr_jax.routing.Routing"),
        ("--config.model.depth=0", "model.depth must be a whole number from 1"),
        ("--config.train.epochs=2.5", "train.epochs must be"),
        ("--config.train.learning_rate=nan", "train.learning_rate must be a number above 0"),
        ("--config.data.validation_fraction=1", "data.validation_fraction must be"),
        ("--config.data.viewpoints=azimuth", "needs data.name=smallnorb"),
        ("--config.data.name=custom", "needs --config.data.path"),
        ("--config.seed", "needs a value"),
        ("--config=missing.py", "built-in configs: cifar10_inverted, cifar10_sr"),
        ("--processes=2", "go together"),
        ("--wrokdir=x", "unrecognized arguments"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(tmp_path, flag, cause):
    assert cause in refusal("--config=digits_sr", f"--workdir={tmp_path / 'run'}", flag)
    assert not (tmp_path / "run").exists()


def test_a_mistake_has_no_traceback_in_a_real_process():
    assert "Did you mean attack?" in finish(start("atack"), code=2).err


def test_a_broken_config_file_is_named_with_its_line(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "from sr_jax.config import default\ndef get_config():\n    default().model.haed = 'em'\n"
    )
    assert "mine.py, line 3" in refusal("plan", f"--config={file}")


def test_a_changed_config_is_refused(run):
    message = refusal(
        "--config=digits_sr", f"--workdir={run}", *flags({"model.channels": 8, "seed": 3})
    )
    assert "seed: 0 -> 3" in message
    assert "train.epochs: 4 -> 2" in message
    assert "model.depth: 1 -> 2" in refusal("eval", run, "--config.model.depth=2")


def test_damaged_runs_are_explained(run, tmp_path):
    assert "is not a run" in refusal("eval", tmp_path / "nothing")
    assert "It has: train, test, validation" in refusal("eval", run, "--split=tset")
    for file in (run / "checkpoints").rglob("d/*"):
        file.write_bytes(b"")
    assert "is damaged" in refusal("eval", run)
    (run / "config.json").write_text(json.dumps({"format_version": 99}))
    assert "Upgrade" in refusal("eval", run)


def test_another_programs_folder_is_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs")
    assert "not a run" in refusal("--config=digits_sr", f"--workdir={tmp_path}", *flags())
    assert (tmp_path / "metrics.jsonl").read_text() == "theirs"


@pytest.mark.parametrize(
    ("name", "head", "loss"),
    [
        ("smallnorb_sr", "dynamic", "margin"),
        ("smallnorb_sr", "em", "spread"),
        ("smallnorb_sr", "self", "cross_entropy"),
        ("smallnorb_sr", "conv", "cross_entropy"),
        ("cifar10_sr", "em", "cross_entropy"),
    ],
)
def test_a_head_brings_the_papers_loss(name, head, loss):
    train = resolve(config.load(name, {"model.head": head})).train
    assert (train.loss, train.optimizer, train.learning_rate) == (loss, "sgd", 0.1)


def test_plan_needs_no_data():
    plan = cli_json("plan", "--config=smallnorb_sr", "--config.model.head=avgpool")
    widths, sides = [1, 16, 32, 32, 64, 64, 128], [32, 16, 16, 8, 8, 4]
    kernels = [9 * a * b for a, b in itertools.pairwise(widths)]
    assert plan["parameters"] == sum(kernels) + 2 * sum(widths[1:]) + 129 * 5
    assert plan["flops_per_image"] == 2 * (np.dot(kernels, np.square(sides)) + 128 * 5)
    assert 3 * 4 * plan["parameters"] < plan["train_memory_bytes"] < 1e8


def test_eval_and_predict_agree_with_the_model(run, tmp_path):
    images, labels = data.load(tiny_config()).splits["test"]
    log_probs = np.asarray(sr_jax.load(run)(images / np.float32(255)))
    result = cli_json("eval", run)
    assert (result["split"], result["examples"]) == ("test", 360)
    assert result["accuracy"] == np.mean(log_probs.argmax(axis=1) == labels) > 0.9
    assert result["loss"] == pytest.approx(-log_probs[np.arange(360), labels].mean(), rel=1e-4)
    (tmp_path / "pictures").mkdir()
    for index in range(3):
        Image.fromarray(images[index, ..., 0]).convert("RGB").save(
            tmp_path / f"pictures/{index}.png"
        )
    predictions = cli_json("predict", run, tmp_path / "pictures")["predictions"]
    assert [p["label"] for p in predictions] == [
        str(label) for label in log_probs[:3].argmax(axis=1)
    ]
    assert [p["probability"] for p in predictions] == pytest.approx(
        np.exp(log_probs[:3].max(axis=1)), rel=1e-4
    )
    assert "There is no file" in refusal("predict", run, tmp_path / "absent.png")


@pytest.mark.slow
def test_a_users_routing_trains_and_loads(tmp_path, monkeypatch):
    shutil.copy(sr_jax.routing.uniform.__file__, tmp_path / "my_routing.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    finished = cli("--config=digits_sr", *flags({"model.head": "my_routing:UniformRouting"}))
    assert "runs/digits_sr" in finished.err
    assert cli_json("eval", "runs/digits_sr")["accuracy"] > 0.3


def test_code_that_came_with_a_run_is_not_executed(run, monkeypatch):
    (run / "payload.py").write_text("open(__file__ + '.ran', 'w')")
    values = json.loads((run / "config.json").read_text())
    values["model"]["head"] = "payload:Routing"
    (run / "config.json").write_text(json.dumps(values))
    monkeypatch.syspath_prepend(run)
    assert "never executed" in refusal("eval", run)
    assert Run(run).exists()
    assert not (run / "payload.py.ran").exists()
