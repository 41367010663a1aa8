import dataclasses
import errno
import json
import socket
import struct

import chex
import jax
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import sr_jax
from sr_jax import config, data
from sr_jax.building.defaults import resolve
from sr_jax.building.training_task import schedule_of
from sr_jax.data.augment import Augmentation
from sr_jax.kernels import platforms
from sr_jax.learning import EpochMetrics, Trainer
from sr_jax.runs import Run, checkpoints
from sr_jax.runs.selection import best_epoch
from sr_jax.runtime import storage
from sr_jax.runtime.devices import DeviceGroup
from sr_jax.training import routing_health
from sr_jax.training.journal import Journal
from tests.support import (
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

AUGMENTED = {"data.pad": 1, "data.flip": True, "data.contrast": 0.2, "train.epochs": 4}
# Few steps, since training multiplies the rounding in which sums over devices differ.
SHORT = {
    **AUGMENTED,
    "data.limit": 160,
    "train.epochs": 2,
    "model.depth": 2,
    "train.learning_rate": 0.02,
}


def command(workdir, changes=AUGMENTED):
    return ["--config=digits_sr", f"--workdir={workdir}", *flags(changes)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    cli_json(*command(workdir))
    return workdir


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("one_device")
    cli_json(*command(workdir, SHORT))
    return workdir


def assert_identical(workdir, expected):
    chex.assert_trees_all_equal(last_state(workdir), last_state(expected))
    assert untimed_metrics(workdir) == untimed_metrics(expected)
    assert Run(workdir).status() == Run(expected).status()


def assert_same_training(workdir, expected):
    flat = [
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(last_state(w))])
        for w in (workdir, expected)
    ]
    assert_close(*flat, 1e-4)
    assert_close(
        *([row["train_loss"] for row in Run(w).metrics()] for w in (workdir, expected)), 1e-5
    )


def test_a_run_folder_is_complete(unbroken):
    run, history = Run(unbroken), Run(unbroken).metrics()
    assert [(row["epoch"], row["step"]) for row in history] == [(1, 20), (2, 40), (3, 60), (4, 80)]
    assert all(
        0 < row["routing_entropy"] <= 1 and row["dead_capsules"] == 0 and row["seconds"]
        for row in history
    )
    assert checkpoints.epochs(run.checkpoints) == sorted({4, best_epoch(history)})
    assert json.loads((unbroken / "config.json").read_text())["format_version"] == 2
    assert run.environment()["device_count"] == 1
    assert run.data_info().examples == {"train": 1293, "validation": 144, "test": 360}
    assert cli_json("eval", unbroken, "--split=validation")["accuracy"] == max(
        r["validation_accuracy"] for r in history
    )
    content = sorted((unbroken / "tensorboard").iterdir())[-1].read_bytes()
    event = Event.FromString(content[struct.unpack("<Q", content[:8])[0] + 28 : -4])
    scalars = {value.tag: value.simple_value for value in event.summary.value}
    assert (event.step, scalars["train_loss"]) == (80, pytest.approx(history[-1]["train_loss"]))


def test_a_finished_run_is_only_reported(unbroken):
    before = (unbroken / "metrics.jsonl").stat().st_mtime_ns
    assert "is finished" in cli(*command(unbroken), "--config.log.progress=false").err
    assert (unbroken / "metrics.jsonl").stat().st_mtime_ns == before


def test_the_first_best_epoch_wins():
    assert (
        best_epoch(
            [{"epoch": e, "validation_accuracy": a} for e, a in enumerate([0.1, 0.5, 0.5, 0.4], 1)]
        )
        == 2
    )


@pytest.mark.slow
def test_killed_twice_and_resumed(unbroken, tmp_path):
    folder = tmp_path / "checkpoints"
    kill_when(start(*command(tmp_path)), lambda: (folder / "1/commit_success.txt").exists())
    assert Run(tmp_path).status()["state"] == "unfinished"
    kill_when(
        start(*command(tmp_path)),
        lambda: any(folder.glob("*.staging")) and len(Run(tmp_path).metrics()) > 2,
    )
    assert "Resuming" in cli(*command(tmp_path)).err
    assert_identical(tmp_path, unbroken)
    assert not any(folder.glob("*.staging"))


@pytest.mark.parametrize("file", ["metrics.jsonl", "commit_success.txt"])
def test_out_of_disk_and_resumed(unbroken, tmp_path, monkeypatch, file):
    write = storage.write

    def full_after_two_epochs(path, content):
        if path.name == file and 2 in checkpoints.epochs(Run(tmp_path).checkpoints):
            with storage.writing(path):
                raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write", full_after_two_epochs)
        assert "No space left" in refusal(*command(tmp_path))
    cli_json(*command(tmp_path))
    assert_identical(tmp_path, unbroken)


def test_two_writers(tmp_path):
    with Run(tmp_path).lock():
        assert "Another process is writing" in refusal(*command(tmp_path))
    assert not Run(tmp_path).exists()


def test_streaming_changes_nothing(unbroken, tmp_path):
    cli_json(*command(tmp_path), "--config.data.placement=host")
    assert_identical(tmp_path, unbroken)


def test_a_batch_that_the_devices_cannot_share():
    with pytest.raises(sr_jax.UserError, match="Use 63 or 66"):
        DeviceGroup(tuple(jax.devices() * 3)).require_divides(64)


def test_more_devices_than_there_are(tmp_path):
    assert "--devices must be from 1 to 1" in refusal(*command(tmp_path), "--devices=2")


def test_with_nothing_held_out_no_score_is_reported_and_the_last_epoch_is_tested(tmp_path):
    records, changes = [], {"data.validation_fraction": 0, "model.head": "avgpool"}
    result = sr_jax.train(tiny_config(changes), tmp_path, on_epoch=records.append)
    assert records == Run(tmp_path).metrics()
    assert {
        row[f"validation_{key}"] for row in (*records, result) for key in ("accuracy", "loss")
    } == {None}
    assert result["best_epoch"] == 2


def two_hosts(workdir, python=("-m", "sr_jax.main")):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    joined = [*command(workdir, SHORT), f"--coordinator={address}", "--processes=2", "--json"]
    return [start(*joined, f"--process-id={index}", devices=2, python=python) for index in range(2)]


@pytest.mark.slow
def test_two_hosts_train_as_one_device(one_device, tmp_path):
    # Left to itself, the second host would stream its images, and the first would not.
    script = """
import jax
from sr_jax import main
from sr_jax.planning import footprint
footprint.must_stream = lambda *arguments: jax.process_index() == 1
main.main()
"""
    processes = two_hosts(tmp_path, ("-c", script))
    first, second = (json.loads(finish(process).out) for process in processes)
    assert first == second
    assert [Run(tmp_path).environment()[key] for key in ("device_count", "process_count")] == [4, 2]
    assert_same_training(tmp_path, one_device)


@pytest.mark.slow
def test_a_checkpoint_of_two_hosts_resumes_on_one_device(one_device, tmp_path):
    stop_after_one_epoch = """
from sr_jax import main, UserError
from sr_jax.training.journal import Journal
record = Journal.record_in_background
def once(journal, *arguments):
    record(journal, *arguments)
    journal.wait()
    raise UserError("stopped")
Journal.record_in_background = once
main.main()
"""
    assert all(
        "stopped" in finish(p, code=2).err
        for p in two_hosts(tmp_path, ("-c", stop_after_one_epoch))
    )
    assert "after epoch 1" in cli(*command(tmp_path, SHORT)).err
    assert_same_training(tmp_path, one_device)


def test_divergence_names_the_step_and_keeps_the_checkpoint(tmp_path, monkeypatch):
    record = Journal.record_in_background

    def stop_after_poisoning(self, history, state):
        record(
            self,
            history,
            {**state, "optimizer": jax.tree.map(lambda x: x + np.inf, state["optimizer"])},
        )
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "record_in_background", stop_after_poisoning)
        assert cli(*command(tmp_path)).code == 130
    finished = cli(*command(tmp_path))
    assert finished.code == 1
    assert "diverged at step 22 " in finished.err
    assert Run(tmp_path).status()["state"] == "diverged"
    assert np.isfinite(cli_json("eval", tmp_path)["loss"])


def test_collapse_is_named():
    labels = np.arange(4)
    assert "primary" in routing_health.collapse(
        {"layers": {"dead_capsules": {"primary": 1.0}}}, labels, labels
    )
    assert "same class" in routing_health.collapse({}, np.zeros(4), labels)
    assert (
        routing_health.collapse({"layers": {"dead_capsules": {"primary": 0.25}}}, labels, labels)
        is None
    )


def test_a_collapse_under_the_quick_recipe_is_not_sent_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(routing_health, "collapse", lambda *arguments: "as the test says")
    assert (
        "as the test says. If that lasts, try another learning rate." in cli(*command(tmp_path)).err
    )


@pytest.mark.parametrize("steps_per_dispatch", [1, 8])
def test_an_epoch_moves_nothing_and_compiles_once(unbroken, monkeypatch, steps_per_dispatch):
    """As on an accelerator, where the host may not look at results and many steps make one call."""
    tuning = dataclasses.replace(
        platforms.CPU, steps_per_dispatch=steps_per_dispatch, shares_host_memory=False
    )
    monkeypatch.setattr(platforms, "tuning", lambda: tuning)
    resolved = resolve(tiny_config(AUGMENTED))
    dataset, team = data.load(resolved), DeviceGroup.of()
    task = task_of(resolved, dataset.info)
    state = jax.device_get(jax.jit(task.first_state)(0))
    trainer = Trainer(task, team, state, dataset.splits["train"], 0, False)
    run = Trainer.run
    calls = []

    def guarded(*arguments):
        with jax.transfer_guard("disallow_explicit"):
            return run(*arguments)

    monkeypatch.setattr(Trainer, "run", guarded)
    tally = trainer.epoch(1, calls.append)
    assert calls == ([1] * 20 if steps_per_dispatch == 1 else [7, 7, 6])
    assert tally.loss / 20 == pytest.approx(Run(unbroken).metrics()[0]["train_loss"], rel=1e-4)
    with jax.no_tracing(True):
        assert isinstance(trainer.epoch(2), EpochMetrics)
    # The guard does see a transfer.
    with pytest.raises(Exception, match="Disallowed host-to-device"):
        Trainer(task, team, state, dataset.splits["train"], 0, True).epoch(1)


def rates(name, changes, steps_per_epoch=1):
    resolved = resolve(config.load(name, changes))
    return np.asarray(
        schedule_of(resolved.train, steps_per_epoch)(
            np.arange(resolved.train.epochs * steps_per_epoch)
        )
    )


@pytest.mark.parametrize(
    ("name", "changes", "lengths"),
    [
        ("cifar10_sr", {}, [150, 100, 100]),
        ("svhn_sr", {}, [100, 50, 50]),
        ("smallnorb_sr", {}, [50, 25, 25]),
        ("cifar10_sr", {"train.epochs": 7}, [3, 2, 2]),
        ("cifar10_sr", {"train.epochs": 1}, [1, 0, 0]),
    ],
)
def test_paper_schedule(name, changes, lengths):
    np.testing.assert_allclose(
        rates(name, changes), np.repeat([0.1, 0.01, 0.001], lengths), rtol=1e-6
    )


def test_the_cosine_and_constant_schedules():
    cosine, constant = (
        rates("digits_sr", {"train.schedule": name}) / 0.1 for name in ("cosine", "constant")
    )
    np.testing.assert_allclose(
        cosine, [0.5, 1, *(1 + np.cos(np.pi * np.arange(18) / 18)) / 2], atol=1e-6
    )
    np.testing.assert_allclose(constant, [0.5] + [1] * 19, atol=1e-6)


def test_quick_schedule():
    expected = [*np.linspace(0.01, 0.1, 10), *np.linspace(0.1, 0, 91)[:-1]]
    np.testing.assert_allclose(rates("digits_sr", {"train.epochs": 4}, 25), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model.head": "self"}, 2048 / 2),
        ({"model.head": "avgpool"}, 1),
        ({"model.head": "conv"}, 64 / (8 * 8 * 512)),
        ({"model.head": "conv", "train.recipe": "paper"}, 1),
        ({"model.head": "conv", "train.class_rate": 0.5}, 0.5),
    ],
)
def test_the_class_layers_rate(changes, expected):
    resolved = resolve(config.load("cifar10_sr", {"train.recipe": "quick", **changes}))
    assert (
        task_of(
            resolved, data.DataInfo((32, 32, 3), tuple("ab"), examples={"train": 64})
        ).optimizer.class_rate
        == expected
    )


def test_augmentation_reaches_every_crop_and_flip():
    image = np.arange(1, 17, dtype=np.uint8).reshape(4, 4, 1)
    seen = jax.vmap(Augmentation((4, 4), pad=1, flip=True), (0, None))(
        jax.random.split(jax.random.key(0), 400), image
    )
    crops = [np.pad(image[..., 0], 1)[r : r + 4, c : c + 4] for r in range(3) for c in range(3)]
    expected = {crop[:, ::direction].tobytes() for crop in crops for direction in (1, -1)}
    assert {np.rint(x * 255).astype(np.uint8).tobytes() for x in np.asarray(seen)} == expected


def test_jitter_stays_within_its_range():
    image, keys = np.uint8([[[50], [150]]]), jax.random.split(jax.random.key(0), 500)
    seen = 255 * np.asarray(
        jax.vmap(Augmentation((1, 2), brightness=0.125, contrast=0.3), (0, None))(keys, image)
    )
    brightness = seen.mean(axis=(1, 2, 3)) / 100
    contrast = np.ptp(seen, axis=(1, 2, 3)) / 100 / brightness
    assert [brightness.min(), brightness.max()] == pytest.approx([0.875, 1.125], abs=0.005)
    assert [contrast.min(), contrast.max()] == pytest.approx([0.7, 1.3], abs=0.01)


@pytest.mark.slow
def test_the_profile_flag_writes_a_trace(tmp_path):
    cli_json(*command(tmp_path), "--profile")
    assert any((tmp_path / "profile").rglob("*.xplane.pb"))


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("head", ["self", "dynamic", "uniform"])
def test_quick_learns_at_depth_four(tmp_path, head):
    changes = {
        "model.head": head,
        "model.depth": 4,
        "model.channels": 16,
        "model.capsules": 8,
        "train.epochs": 8,
    }
    assert sr_jax.train(tiny_config(changes), tmp_path)["validation_accuracy"] >= 0.9


@pytest.mark.slow
@pytest.mark.optimised
def test_em_learns_at_depth_four_with_six_capsules(tmp_path):
    changes = {
        "model.head": "em",
        "model.depth": 4,
        "model.channels": 16,
        "model.capsules": 6,
        "train.epochs": 8,
    }
    # The worst of seeds 0 to 2.
    result = sr_jax.train(tiny_config({**changes, "seed": 1}), tmp_path)
    assert min(result["validation_accuracy"], result["accuracy"]) >= 0.9
