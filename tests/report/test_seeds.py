"""Which runs and results are averaged, and which stand apart."""

import shutil
import sys

import pytest
import scipy.stats

from sr_jax.evaluation import Audit, Curve
from sr_jax.report import averages, drawing, plots, tables
from sr_jax.report.averages import PERCENT, Stat
from tests.report.folders import (
    INFO,
    attack_pairs,
    attacked,
    audited,
    errors,
    finished,
    store,
    variants,
)


def own(path, seed=0):
    return {"data.name": "custom", "data.path": path, "seed": seed}


def cut_by(seed):
    return {name: f"{name}{seed}" for name in INFO.fingerprints}


def test_files_of_one_name_with_other_contents_are_other_data(tmp_path):
    finished(tmp_path / "a", 0.9, own("/easy/data.npz"), digest="easy")
    finished(tmp_path / "b", 0.2, own("/hard/data.npz", 1), digest="hard")
    assert errors(tmp_path) == [
        ("custom:easy/data.npz", "", 10, 1),
        ("custom:hard/data.npz", "", 80, 1),
    ]


def test_a_file_that_was_rewritten_is_other_data(tmp_path):
    finished(tmp_path / "a", 0.9, own("/data.npz"), digest="before")
    finished(tmp_path / "b", 0.2, own("/data.npz", 1), digest="after_")
    assert errors(tmp_path) == [
        ("custom:data.npz", "data=before", 10, 1),
        ("custom:data.npz", "data=after_", 80, 1),
    ]


def test_data_that_moved_and_that_each_seed_cut_is_one_data_set(tmp_path):
    finished(tmp_path / "a", 0.9, own("/here/pets"), fingerprints=cut_by(0))
    finished(tmp_path / "b", 0.7, own("/there/animals", 1), fingerprints=cut_by(1))
    assert errors(tmp_path) == [("custom:pets", "", 20, 2)]


@pytest.mark.parametrize(
    ("path", "info", "rows"),
    [
        ("/easy/data.npz", {"fingerprints": cut_by(1)}, 1),
        ("/hard/data.npz", {"fingerprints": cut_by(1)}, 2),
        ("/moved/data.npz", {"fingerprints": {**cut_by(1), "test": "test0"}}, 1),
        ("/easy/data.npz", {"fingerprints": {**cut_by(1), "test": "test0"}, "mean": (0.4,)}, 2),
        ("/easy/data.npz", {"fingerprints": {**cut_by(0), "train": "other"}}, 2),
        ("/easy/data.npz", {"fingerprints": cut_by(1), "examples": {"train": 50, "test": 50}}, 2),
    ],
)
def test_runs_of_the_first_release_go_by_what_they_stored(tmp_path, path, info, rows):
    finished(tmp_path / "a", 0.9, own("/easy/data.npz"), digest=None, fingerprints=cut_by(0))
    finished(tmp_path / "b", 0.2, own(path, 1), digest=None, **info)
    assert len(errors(tmp_path)) == rows


def test_a_copy_counts_once_and_keeps_its_own_results(tmp_path):
    finished(tmp_path / "a", 0.9)
    finished(tmp_path / "b", 0.6, {"seed": 1})
    attacked(finished(tmp_path / "backup/a", 0.9), 5)
    shutil.copytree(tmp_path / "b", tmp_path / "b_halfway")
    (tmp_path / "b_halfway/status.json").unlink()
    assert errors(tmp_path) == [("digits", "", 25, 2)]
    (row,) = tables.attacks(variants(tmp_path)).rows
    assert (row["success_percent"], row["seeds"], "did not finish" in row["note"]) == (
        (25, None),
        1,
        False,
    )


def test_a_seed_that_was_trained_again_is_no_further_seed(tmp_path):
    finished(tmp_path / "cpu", 0.9)
    finished(tmp_path / "gpu", 0.8)
    assert errors(tmp_path) == [("digits", "cpu", 10, 1), ("digits", "gpu", 20, 1)]


@pytest.mark.parametrize(
    ("changes", "detail"),
    [
        ({"model.head_args.temperature": 2}, 'head_args={"temperature": 2}'),
        ({"train.optimizer": "contrib.muon"}, "optimizer=contrib.muon"),
        ({"train.loss": "no_such_module:loss"}, "loss=no_such_module:loss"),
        ({"adversary.eps": 0.25}, "adversary.eps=0.25"),
        ({"data.exclude": "masks"}, 'exclude=["masks"]'),
    ],
)
def test_any_field_sets_a_run_apart(tmp_path, changes, detail):
    finished(tmp_path / "a", 0.9)
    finished(tmp_path / "b", 0.8, {**changes, "seed": 1})
    assert errors(tmp_path)[1] == ("digits", detail, 20, 1)


def test_edited_code_and_other_initial_weights_set_a_run_apart(tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    changes = {
        "model.head": "never_imported:Mine",
        "model.backbone": "never_imported:Net",
        "train.init_from": "/run",
    }
    for seed, (code, start) in enumerate([("old", "x"), ("old", "x"), ("new", "x"), ("old", "y")]):
        environment = {"code": {"model.head": code}, "initial_weights": start}
        finished(tmp_path / f"runs/{seed}", 0.5, {**changes, "seed": seed}, environment=environment)
    assert [seeds for *_, seeds in errors(tmp_path / "runs")] == [2, 1, 1]
    assert {row["parameters"] for row in tables.models(variants(tmp_path / "runs")).rows} == {1234}
    assert "never_imported" not in sys.modules


def test_adversarial_training_is_always_said_and_not_paired_with_plain_training(tmp_path):
    attacked(finished(tmp_path / "a", 0.9, {"adversary.eps": 0.25}), 1)
    attacked(finished(tmp_path / "b", 0.9, {"model.head": "avgpool"}), 9)
    assert [variant.detail for variant in variants(tmp_path)] == ["", "adversary.eps=0.25"]
    assert not attack_pairs(tmp_path)


@pytest.mark.parametrize(
    ("other", "label"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"fingerprint": "abcdef12"}, "other data: abcdef"),
        ({"sample": 20}, "a sample"),
    ],
)
def test_a_result_on_other_data_or_settings_stands_beside_the_runs_own(tmp_path, other, label):
    runs = [finished(tmp_path / str(seed), 0.9, {"seed": seed}) for seed in range(2)]
    attacked(runs[0], 2)
    attacked(runs[1], 4)
    attacked(runs[1], 20, "attack_fgsm_other", **other)
    attacked(runs[0], 19, "attack_fgsm_stale", weights="of an earlier epoch")
    rows = tables.attacks(variants(tmp_path)).rows
    assert [(r["measured_on"], r["success_percent"].mean, r["seeds"]) for r in rows] == [
        ("", 15, 2),
        (label, 100, 1),
    ]


def test_other_data_of_one_name_is_not_averaged(tmp_path):
    for seed in range(2):
        run = finished(tmp_path / str(seed), 0.9, {"seed": seed})
        store(
            run,
            "eval_test_other",
            accuracy=0.5,
            fingerprint=f"night{seed}",
            label="other data: night",
        )
    rows = tables.errors(variants(tmp_path)).rows
    assert [(row["measured_on"], row["seeds"]) for row in rows] == [
        ("", 2),
        ("other data: night, images night0", 1),
        ("other data: night, images night1", 1),
    ]


def test_a_transfer_attack_names_its_source_and_sources_are_never_averaged(tmp_path, monkeypatch):
    source = finished(tmp_path / "cnn", 0.9, {"model.head": "avgpool"}, weights="aaaaaa1")
    sources = {
        "aaaaaa1": {},
        "bbbbbb1": {"transfer_from": "wide"},
        "bbbbbb2": {"transfer_from": "wide"},
    }
    runs = [finished(tmp_path / str(seed), 0.9, {"seed": seed}) for seed in range(2)]
    for run in (source, *runs):
        audited(run, 10, "audit_a", transfer_weights="aaaaaa1")
    for run, weights, robust in zip(runs, list(sources)[1:], (4, 2), strict=True):
        audited(run, robust, "audit_b", transfer_weights=weights, **sources[weights])
    found = variants(tmp_path)
    rows = [row for row in tables.of_summary(Audit.summary, found).rows if row["model"] == "SR-1"]
    assert [
        (row["measured_on"].split(" (")[0], row["robust_percent"].mean, row["seeds"])
        for row in rows
    ] == [
        ("transfer from cnn", 50, 2),
        ("transfer from wide", 20, 1),
        ("transfer from wide", 10, 1),
    ]
    assert [row["measured_on"] for row in attack_pairs(tmp_path)] == [
        "transfer from cnn (weights aaaaaa)"
    ]
    monkeypatch.setattr(plots, "rendered", lambda name, caption, figure: figure)
    (figure,) = plots.curves(averages.SUMMARIES["audits"], found)
    assert "SR-1 (transfer from cnn (weights aaaaaa))" in [
        text.get_text().replace("\n", " ") for text in figure.legends[0].get_texts()
    ]


def test_seeds_whose_test_sets_differ_in_size_are_averaged(tmp_path):
    """Where whole groups are held out, each seed has another number of test images."""
    for seed, (size, accuracy) in enumerate([(20, 0.9), (40, 0.7)]):
        cut = {"fingerprints": cut_by(seed), "examples": {**INFO.examples, "test": size}}
        attacked(finished(tmp_path / f"a{seed}", accuracy, own("/data", seed), **cut), 10)
        attacked(
            finished(
                tmp_path / f"b{seed}",
                accuracy,
                {**own("/data", seed), "model.head": "avgpool"},
                **cut,
            ),
            20,
        )
    row = tables.errors(variants(tmp_path)).rows[1]
    assert (row["error_percent"].mean, row["images"], row["seeds"]) == pytest.approx((20, 30, 2))
    assert "20 to 40 images" in row["note"]
    assert [(row["difference"].mean, row["seeds"]) for row in attack_pairs(tmp_path)] == [
        (-37.5, 2)
    ]


def test_images_that_were_left_out_and_splits_of_an_earlier_release_are_noted(tmp_path):
    finished(tmp_path / "old", 0.9, own("/data"), split_rule=1)
    run = finished(tmp_path / "new", 0.9, own("/data", 1), split_rule=2)
    store(run, "eval_test_other", accuracy=0.5, fingerprint="night", examples=13, seen=7)
    first, second = tables.errors(variants(tmp_path)).rows
    assert (first["seeds"], "split by the same rules" in first["note"]) == (2, True)
    assert (second["images"], "7 image(s) were left out" in second["note"]) == (13, True)


def test_intervals_are_students_over_seeds_and_wilsons_over_images(tmp_path):
    finished(tmp_path / "0", 0.55)
    (row,) = tables.errors(variants(tmp_path)).rows
    expected = scipy.stats.binomtest(9, 20).proportion_ci(method="wilson")
    assert (row["low"], row["high"]) == pytest.approx((100 * expected.low, 100 * expected.high))
    finished(tmp_path / "1", 0.5, {"seed": 1})
    finished(tmp_path / "2", 0.6, {"seed": 2})
    (row,) = tables.errors(variants(tmp_path)).rows
    assert (row["low"], row["high"]) == pytest.approx(
        scipy.stats.ttest_1samp([45, 50, 40], 0).confidence_interval()
    )


def test_intervals_and_bands_stay_within_what_is_possible(tmp_path):
    for seed, fooled in enumerate((0, 19)):
        cut = {"fingerprints": cut_by(seed)}
        attacked(finished(tmp_path / f"a{seed}", 0.9, {"seed": seed}, **cut), fooled)
        attacked(
            finished(tmp_path / f"b{seed}", 0.9, {"seed": seed, "model.head": "avgpool"}, **cut), 20
        )
    agreeing, spread = tables.attacks(variants(tmp_path)).rows
    assert (spread["low"], spread["high"]) == (0, 100)
    # Not of no width.
    assert (agreeing["low"], agreeing["high"]) == pytest.approx((83.89, 100), abs=0.01)
    (pair,) = attack_pairs(tmp_path)
    assert (pair["seeds"], pair["low"], pair["high"]) == (2, -100, 100)
    assert drawing.band([(0, Stat(2, 5)), (1, Stat(99, 3))], PERCENT).tolist() == [
        [0, 96],
        [7, 100],
    ]


def test_step_curves_with_steps_of_their_own_are_averaged(tmp_path):
    for seed, drop in enumerate((1.0, 3.0)):
        store(finished(tmp_path / str(seed), 0.9, {"seed": seed}), "mine", drop=drop)
    curve = Curve(
        "c",
        "",
        "x",
        "y_percent",
        "",
        "",
        steps=True,
        points=lambda result: [{"x": 0, "y_percent": 100}, {"x": result["drop"], "y_percent": 20}],
    )
    points = averages.points(averages.OTHER_RESULTS, curve, variants(tmp_path))
    assert [(p.settings["x"], p.figures["y_percent"].mean) for p in points] == [
        (0, 100),
        (1, 60),
        (3, 20),
    ]


def test_a_users_own_results_are_averaged_too(tmp_path):
    for seed, error in enumerate((0.001, 0.003)):
        store(
            finished(tmp_path / str(seed), 0.9, {"seed": seed}),
            "calibration",
            error=error,
            bins=[1, 2],
        )
    (row,) = tables.of_summary(averages.OTHER_RESULTS, variants(tmp_path)).rows
    assert (row["result"], row["figure"], row["value"].mean, row["seeds"]) == (
        "calibration",
        "error",
        0.002,
        2,
    )
