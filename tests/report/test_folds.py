import math
import statistics

import pytest
import scipy.stats

from sr_jax.report import tables, transfer_matrix
from tests.report.folders import attack_pairs, attacked, finished, store, variants


def fold_run(folder, fold, accuracy=0.5, head="self", seed=0, images=20):
    changes = {"data.folds": 3, "data.fold": fold, "model.head": head, "seed": seed}
    info = {
        "fingerprints": {"test": f"fold{fold}"},
        "examples": {"train": 40, "validation": 5, "test": images},
    }
    name = f"{head}{fold}{seed}"
    return finished(folder / name, accuracy, changes, weights=name, **info)


def test_folds_are_one_experiment_and_more_seeds_do_not_narrow_its_interval(tmp_path):
    accuracies = {
        (fold, seed): 0.5 + 0.02 * fold + 0.01 * seed for fold in range(3) for seed in range(2)
    }
    for (fold, seed), accuracy in accuracies.items():
        fold_run(tmp_path, fold, accuracy, seed=seed, images=20 + fold)
    (row,) = tables.errors(variants(tmp_path)).rows
    deviation = 100 * statistics.stdev(accuracies.values())
    assert row["error_percent"] == pytest.approx((47.5, deviation))
    assert row["high"] == pytest.approx(
        47.5 + scipy.stats.t.ppf(0.975, 2) * deviation * math.sqrt(1 / 3 + 1 / 2)
    )
    assert (row["seeds"], row["folds"], row["detail"], row["auc"]) == (2, 3, "", None)
    assert "Cross-validation" in row["note"]
    assert "missing" not in row["note"]


def test_a_missing_fold_is_noted_and_a_run_without_folds_stays_apart(tmp_path):
    fold_run(tmp_path, 0)
    fold_run(tmp_path, 2, 0.7)
    finished(tmp_path / "whole")
    folds, whole = tables.errors(variants(tmp_path)).rows
    assert (folds["folds"], whole["folds"]) == (2, None)
    assert "on 2 of 3 folds with 1 seed(s)" in folds["note"]
    assert "Some runs are missing" in folds["note"]


def test_models_are_paired_fold_by_fold(tmp_path):
    for fold, fooled in enumerate([0, 4, 8]):
        attacked(fold_run(tmp_path, fold), fooled)
    for fold, fooled in [(1, 10), (2, 16)]:
        attacked(fold_run(tmp_path, fold, head="avgpool"), fooled)
    (row,) = attack_pairs(tmp_path)
    assert (row["folds"], row["success_percent"].mean, row["difference"].mean) == pytest.approx(
        (2, 30, -35)
    )


def test_transfer_is_averaged_over_folds_for_each_source_and_target(tmp_path):
    rates = {
        ("self", "self"): 0.8,
        ("self", "conv"): 0.2,
        ("conv", "self"): 0.4,
        ("conv", "conv"): 0.6,
    }
    for fold in range(2):
        runs = {
            head: fold_run(tmp_path, fold, head=head, images=20 + fold) for head in ("self", "conv")
        }
        for (source, target), rate in rates.items():
            store(
                runs[target],
                f"transfer_{source}",
                eps=8 / 255,
                norm="linf",
                limit=20,
                examples=20,
                nan_gradients=0,
                transfer_from=source,
                transfer_weights=runs[source].weights(),
                clean_accuracy=1.0,
                accuracy=0.5,
                success_rate=rate + 0.1 * fold,
            )
    table = transfer_matrix.table(variants(tmp_path))
    found = {
        (row["source"].split()[0], row["model"]): row["success_percent"].mean for row in table.rows
    }
    assert found == pytest.approx(
        {("SR-1", "SR-1"): 85, ("SR-1", "Conv"): 25, ("Conv", "SR-1"): 45, ("Conv", "Conv"): 65}
    )
    assert len(list(transfer_matrix.matrices(table))) == 1
