"""Cross-validation, the transfer of attacks, and the time that a sweep needs."""

import statistics

import numpy as np
import pytest
import scipy.special
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score, roc_auc_score

from sr_jax.evaluation import transferred_attacks
from sr_jax.planning import footprint
from sr_jax.runs import Run, SweepFolder, checkpoints
from sr_jax.sweep import runner
from sr_jax.sweep.one_run import RunResult
from sr_jax.sweep.sweep_file import SweepFlags, load_sweep
from sr_jax.sweep.transfer_study import family
from sr_jax.training import loop, plan
from tests.report.folders import as_an_earlier_release, finished, table
from tests.support import cli, cli_json, flags, refusal
from tests.sweep.test_sweep import write_sweep


def test_the_built_in_cross_validation_runs_every_fold_for_each_seed():
    def runs(seeds=None, **changes):
        changes = {
            "data.path": "images",
            **{f"data.{name}": value for name, value in changes.items()},
        }
        groups = load_sweep("cross_validation", SweepFlags(changes, only="avgpool", seeds=seeds))
        return sorted((group.config.data.fold, *group.seeds) for group in groups)

    assert runs() == [(fold, 0) for fold in range(5)]
    assert runs(seeds=2, folds=2) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert runs(fold=3) == [(3, 0)]


@pytest.mark.slow
def test_a_cross_validation_tests_every_image_once_and_is_one_row(tmp_path):
    digits = load_digits()
    np.savez(
        tmp_path / "own.npz", x=(digits.images[:400] * 15).astype(np.uint8), y=digits.target[:400]
    )
    changes = {"data.path": tmp_path / "own.npz", "data.folds": 2}
    runs = cli_json(
        "sweep", "cross_validation", "--only=avgpool", f"--workdir={tmp_path}/out", *flags(changes)
    )["runs"]
    assert sum(run["examples"] for run in runs) == 400
    cli_json("report", tmp_path / "out")
    (row,) = table(tmp_path / "out", "errors")
    assert (row["seeds"], row["folds"]) == ("1", "2")
    assert float(row["error_deviation"]) == pytest.approx(
        statistics.stdev(100 * run["accuracy"] for run in runs)
    )
    stored = [run.arrays("eval_test") for run in SweepFolder(tmp_path / "out").runs()]
    labels = np.concatenate([arrays["labels"] for arrays in stored])
    outputs = np.concatenate([arrays["log_probs"] for arrays in stored], dtype=np.float64)
    macro_f1 = f1_score(labels, outputs.argmax(axis=1), average="macro")
    auc = roc_auc_score(labels, scipy.special.softmax(outputs, axis=1), multi_class="ovr")
    assert (float(row["macro_f1"]), float(row["auc"])) == pytest.approx((macro_f1, auc))


def test_each_fold_picks_its_own_rate_on_validation_data_and_the_report_averages_them(
    tmp_path, monkeypatch
):
    def complete(run, config, *_):
        is_best = config.train.learning_rate == (0.1, 0.01)[config.data.fold]
        finished(run.path, 0.6 + 0.2 * config.data.fold, config.to_dict(), weights=run.path.name)
        figures = {
            "accuracy": 0.1 if is_best else 0.9,
            "examples": 20,
            "validation_accuracy": 0.8 if is_best else 0.7,
        }
        return RunResult(run.path.name, config.train.learning_rate, "finished", figures)

    monkeypatch.setattr(runner, "complete", complete)
    cli_json(*write_sweep(tmp_path, "seeds=2, learning_rates=(0.1, 0.01)"), "--config.data.folds=2")
    assert cli_json("status", tmp_path / "out")["counts"]["not started"] == 0
    assert cli_json("report", tmp_path / "out")["runs"] == 6
    (row,) = table(tmp_path / "out", "errors")
    assert (row["optimiser"], row["seeds"], row["folds"]) == ("SGD 0.01 or 0.1", "2", "2")
    assert float(row["error_percent"]) == pytest.approx(30)
    words = write_sweep(tmp_path, "learning_rates=(0.1, 0.01), search_with={'data.fold': 0}")
    assert "cannot change the folds" in refusal(*words, "--config.data.folds=2")


def test_a_search_picks_by_the_figure_that_selects_the_epoch(tmp_path, monkeypatch):
    def train(config, path, _):
        is_fast = config.train.learning_rate == 0.1
        result = finished(path, 0.9 if is_fast else 0.8, config.to_dict()).status()["result"]
        return {
            **result,
            "selected_by": "balanced_accuracy",
            "validation_balanced_accuracy": 0.5 if is_fast else 0.7,
        }

    monkeypatch.setattr(loop, "train", train)
    cli_json(
        *write_sweep(tmp_path, "learning_rates=(0.1, 0.01)"),
        "--config.train.class_weights=balanced",
    )
    (search,) = SweepFolder(tmp_path / "out").searches().values()
    assert (search["picked"], search["trials"][1]["validation_balanced_accuracy"]) == (0.01, 0.7)


def test_measuring_times_each_model_once_and_counts_only_what_is_left(tmp_path, monkeypatch):
    timed = []

    def time_steps(task, *_):
        timed.append(task.network.head)
        return {"self": 3.0, "avgpool": 1.0}[task.network.head]

    monkeypatch.setattr(plan, "_step_seconds", time_steps)
    monkeypatch.setattr(footprint, "of_train_step", lambda *_: 1)  # It compiles a step.
    words = [*write_sweep(tmp_path, "[{}, {'model.head': 'avgpool'}], seeds=3"), "--dry-run"]
    done, halfway = (tmp_path / "out" / run["name"] for run in cli_json(*words)["runs"][:2])
    finished(done)
    finished(halfway).set_status("unfinished")
    checkpoints.save(Run(halfway).checkpoints, 1, {"step": np.array(20)})
    result = cli_json(*words, "--measure")
    assert timed == ["self", "avgpool"]
    assert [run["seconds_left"] for run in result["runs"]] == [0, 60, 120, 40, 40, 40]
    assert result["hours"] == pytest.approx(300 / 3600)
    assert "leaves out reading the data" in cli(*words, "--measure").out
    assert "goes with --dry-run" in refusal("sweep", "smoke", "--measure")


@pytest.mark.slow
def test_the_last_shard_completes_the_transfer_matrix_and_nothing_is_measured_twice(
    tmp_path, monkeypatch
):
    words = write_sweep(
        tmp_path, "[{}, {'model.head': 'avgpool'}], evaluations=[Transfer(32 / 255)]"
    )
    words, study = [*words, "--limit=32"], tmp_path / "out"
    for shard in range(2):
        cli_json(*words, f"--shard={shard}/2")
    stored = {
        (result["transfer_from"].split("_")[1], run.path.name.split("_")[1]): 100
        * result["success_rate"]
        for run in SweepFolder(study).runs()
        for result in run.results("transfer").values()
    }
    assert len(stored) == 4
    assert not cli_json("report", study)["damaged"]
    rows = table(study, "transfer")
    assert {
        (row["source"].split()[0], row["model"]): float(row["success_percent"]) for row in rows
    } == stored
    assert {row["images"] for row in rows} == {"32"}
    assert (study / "report/plots/transfer_digits_32_255.pdf").exists()
    assert not (study / "report/other_results.csv").exists()

    monkeypatch.setattr(transferred_attacks, "measure", lambda *_, **__: 1 / 0)
    assert not cli_json(*words)["failed"]
    broken = cli(*words, "--limit=16")
    assert (broken.code, broken.out.count("failed: ZeroDivisionError")) == (1, 2)


def test_only_runs_with_the_same_data_seed_and_fold_are_crossed(tmp_path):
    own = {"data.name": "custom", "data.folds": 2, "data.fold": 0}
    first = family(finished(tmp_path / "first", changes=own))
    assert family(finished(tmp_path / "head", changes={**own, "model.head": "em"})) == first
    others = [
        finished(tmp_path / "seed", changes={**own, "seed": 1}),
        finished(tmp_path / "fold", changes={**own, "data.fold": 1}),
        finished(tmp_path / "data", changes=own, digest="d1"),
        finished(tmp_path / "test", changes=own, fingerprints={"test": "other"}),
    ]
    assert first not in map(family, others)
    assert "write 8/255" in refusal(*write_sweep(tmp_path, "evaluations=[Transfer(8)]"))


@pytest.mark.parametrize(("split_rule", "rate"), [(1, "lr0.001"), (2, "lr1")])
def test_a_sweep_of_an_earlier_release_keeps_its_default_rate_for_all_seeds(
    tmp_path, split_rule, rate
):
    words = [*write_sweep(tmp_path, "[{'train.optimizer': 'adadelta'}], seeds=2"), "--dry-run"]
    begun = cli_json(*words, "--config.train.learning_rate=0.001")["runs"][0]["name"]
    as_an_earlier_release(finished(tmp_path / "out" / begun, split_rule=split_rule))
    runs = cli_json(*words)["runs"]
    assert [run["name"].split("_")[3] for run in runs] == [rate, rate]
    assert [run["state"] == "finished" for run in runs] == [split_rule == 1, False]
