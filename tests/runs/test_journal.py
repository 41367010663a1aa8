"""The journal, driven with small made-up states."""

import itertools
import shutil
import threading

import numpy as np
import pytest

from sr_jax import UserError
from sr_jax.data import DataInfo
from sr_jax.data.split_data import SplitData
from sr_jax.data.trained_images import TrainedImages
from sr_jax.runs import Run, checkpoints
from sr_jax.runs.selection import best_epoch
from sr_jax.runtime import storage
from sr_jax.runtime.devices import DeviceGroup
from sr_jax.training.journal import Journal
from tests.support import tiny_config

INFO = DataInfo((8, 8, 1), ("a", "b"), (0.5,), (0.5,), fingerprints={"train": "0"})
SCORES = [(0.5, 0.9), (1.0, 0.6), (1.0, 0.2), (0.8, 0.1)]


def history(epochs):
    return [
        {"epoch": epoch, "step": epoch, "validation_accuracy": accuracy, "validation_loss": loss}
        for epoch, (accuracy, loss) in enumerate(SCORES[:epochs], 1)
    ]


def state(epoch):
    return {
        "params": {"w": np.full(9, epoch, np.float32)},
        "batch_stats": {},
        "optimizer": {},
        "step": np.int32(epoch),
    }


def begin(folder, changes=None):
    journal = Journal(Run(folder), tiny_config({"train.epochs": 4, **(changes or {})}))
    return journal, journal.begin(SplitData(INFO, {}, {}, TrainedImages()), DeviceGroup.of(), {})


def train(folder, epochs=4, **options):
    journal, (records, last_state) = begin(folder, **options)
    done = len(records)
    assert records == history(done)
    assert not done or last_state["params"]["w"].tolist() == [done] * 9
    for epoch in range(done + 1, epochs + 1):
        journal.record_in_background(history(epoch), state(epoch))
    return done, journal.best()[0]["epoch"]


@pytest.mark.parametrize(("recipe", "best"), [("quick", 3), ("paper", 2)])
def test_the_lower_loss_breaks_a_tie_outside_the_papers_recipe(recipe, best, tmp_path):
    assert train(tmp_path, changes={"train.recipe": recipe}) == (0, best)
    assert Run(tmp_path).best_checkpoint() == best


def test_a_run_from_before_that_rule_keeps_its_own(tmp_path):
    train(tmp_path, 2)
    run = Run(tmp_path)
    storage.write_json(
        run.path / "environment.json", {k: v for k, v in run.environment().items() if k != "ties"}
    )
    assert [train(tmp_path, 3), train(tmp_path)] == [(2, 2), (3, 2)]


def test_robust_figures_come_first():
    robust = [(0.3, 2.0), (0.1, 1.0), (0.2, 1.0), (0.3, 1.5)]
    rows = [
        {**row, "validation_robust_accuracy": accuracy, "validation_robust_loss": loss}
        for row, (accuracy, loss) in zip(history(4), robust, strict=True)
    ]
    assert (best_epoch(rows), best_epoch(rows, ties_by_loss=True)) == (1, 4)


def test_every_nth_checkpoint_is_kept_on_request(tmp_path):
    train(tmp_path, 3, changes={"train.keep_every": 2})
    train(tmp_path, changes={"train.keep_every": 2})
    assert checkpoints.epochs(Run(tmp_path).checkpoints) == [2, 3, 4]


def test_quick_epochs_in_a_bucket_are_stored_together(tmp_path, monkeypatch):
    journal, saved, save = begin(tmp_path)[0], [], checkpoints.save
    monkeypatch.setattr(
        checkpoints, "save", lambda *arguments: saved.append(arguments[1]) or save(*arguments)
    )
    monkeypatch.setattr(storage, "is_remote", lambda path: str(path) == str(tmp_path))
    for epoch in range(1, 5):
        journal.record_in_background(history(epoch), state(epoch))
    assert (journal.best()[0]["epoch"], saved) == (3, [1, 3, 4])
    assert (checkpoints.epochs(Run(tmp_path).checkpoints), Run(tmp_path).metrics()) == (
        [3, 4],
        history(4),
    )


def test_a_background_write_takes_copies_and_reports_its_error(tmp_path, monkeypatch):
    journal, may_write, save = begin(tmp_path)[0], threading.Event(), checkpoints.save

    def held_back(folder, epoch, tree):
        assert may_write.wait(60)
        if epoch == 2:
            raise UserError("the disk is full")
        save(folder, epoch, tree)

    monkeypatch.setattr(checkpoints, "save", held_back)
    rows, arrays = history(1), state(1)
    journal.record_in_background(rows, arrays)
    rows.clear()
    arrays["params"]["w"][:] = -1
    may_write.set()
    journal.record_in_background(history(2), state(2))
    with pytest.raises(UserError, match="full"):
        journal.record_in_background(history(3), state(3))
    journal.wait()
    assert train(tmp_path, 1) == (1, 1)


class Killed(BaseException):
    pass


def killed_at(folder, call, monkeypatch):
    """Stops for good at that write or deletion of epoch 3, which replaces epoch 2.

    False if there were fewer.
    """
    calls = itertools.count(1)

    def dying(function):
        def attempt(path, *more):
            if str(path).startswith(str(folder)) and next(calls) >= call:
                raise Killed
            return function(path, *more)

        return attempt

    journal = begin(folder)[0]
    with monkeypatch.context() as patch:
        for name in ("write", "remove"):
            patch.setattr(storage, name, dying(getattr(storage, name)))
        try:
            journal.record_in_background(history(3), state(3))
            journal.wait()
        except Killed:
            return True
    return False


def assert_goes_on(folder):
    done, best = train(folder)
    assert (done >= 2, best, Run(folder).metrics()) == (True, 3, history(4))
    assert checkpoints.restore(Run(folder).checkpoints, 3)["step"] == 3
    assert all(path.name.isdigit() for path in (folder / "checkpoints").iterdir())


def test_a_kill_at_any_write_loses_nothing(tmp_path, monkeypatch):
    train(tmp_path / "begun", 2)
    call = 1
    while killed_at(shutil.copytree(tmp_path / "begun", tmp_path / f"at{call}"), call, monkeypatch):
        assert_goes_on(tmp_path / f"at{call}")
        call += 1
    assert call > 10


def test_a_copy_without_its_empty_files_resumes(tmp_path):
    train(tmp_path, 3)
    for mark in tmp_path.rglob("commit_success.txt"):
        mark.unlink()
    assert Run(tmp_path).best_checkpoint() == 3
    assert train(tmp_path) == (3, 3)


def test_an_older_checkpoint_stands_in_for_a_damaged_one_which_is_kept(tmp_path, capsys):
    train(tmp_path)
    (tmp_path / "checkpoints/4/manifest.ocdbt").write_text("cut")
    assert train(tmp_path) == (3, 3)
    assert f"{tmp_path}/checkpoints/4 is damaged" in capsys.readouterr().err
    assert (tmp_path / "checkpoints/4.unused/manifest.ocdbt").read_text() == "cut"


def test_the_only_checkpoint_is_kept_when_it_cannot_be_read(tmp_path):
    train(tmp_path, 1)
    shutil.rmtree(tmp_path / "checkpoints/1/d")
    with pytest.raises(UserError, match="checkpoints/1 is damaged"):
        train(tmp_path)
    assert checkpoints.epochs(Run(tmp_path).checkpoints) == [1]


@pytest.mark.parametrize("text", ["", '{"epoch": 1, "valid', "[]\n"])
def test_damaged_metrics_come_back_from_the_checkpoint(text, tmp_path, capsys):
    train(tmp_path, 2)
    (tmp_path / "metrics.jsonl").write_text(text)
    assert train(tmp_path) == (2, 3)
    assert "metrics.jsonl is damaged" in capsys.readouterr().err
