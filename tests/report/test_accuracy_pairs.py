"""The paired difference in test accuracy, over seeds, folds and groups."""

import math

import numpy as np
import pytest
import scipy.stats

from sr_jax import intervals
from sr_jax.report import pairs
from tests.report.folders import answers, finished, scored, variants


def score(folder, head, is_correct, changes=None, **more):
    labels = np.arange(len(is_correct)) % 2
    outputs = answers(np.where(is_correct, labels, 1 - labels))
    path = folder / str(len(list(folder.iterdir())))
    scored(path, outputs, labels, {"model.head": head, **(changes or {})}, **more)


def first(count, of):
    return np.arange(of) < count


def pair(folder):
    (row,) = pairs.pairs(variants(folder)).rows
    return row


def test_a_small_steady_lead_shows_because_the_images_are_shared(tmp_path):
    score(tmp_path, "self", first(215, 400), name="Ours")
    score(tmp_path, "avgpool", first(200, 400), name="CNN")
    row = pair(tmp_path)
    assert (row["model"], row["against"], row["images"]) == ("Ours", "CNN", 400)
    assert row["difference"].mean == pytest.approx(3.75)
    # Each accuracy alone is uncertain by 5 points.
    assert 0 < row["low"] < 3.75 < row["high"] < 6


def test_seeds_that_disagree_leave_the_question_open(tmp_path):
    for seed, correct in enumerate((190, 215, 240)):
        score(tmp_path, "self", first(correct, 400), {"seed": seed})
        score(tmp_path, "avgpool", first(200, 400), {"seed": seed})
    score(tmp_path, "self", first(400, 400), {"seed": 3})  # It has no partner.
    row = pair(tmp_path)
    over_seeds = scipy.stats.ttest_1samp([-2.5, 3.75, 10], 0).confidence_interval()
    assert (row["seeds"], row["difference"].mean) == pytest.approx((3, 3.75))
    assert (row["low"], row["high"]) == pytest.approx(over_seeds, abs=0.5)


def test_a_lead_on_one_patient_proves_nothing(tmp_path):
    grouped = {"data.name": "custom", "data.path": "/scans", "data.groups": "patient"}
    for head, correct in (("self", 240), ("avgpool", 200)):
        score(tmp_path, head, first(correct, 400), grouped, clusters=np.arange(400) // 40)
    row = pair(tmp_path)
    assert row["difference"].mean == pytest.approx(10)
    assert row["low"] < 0 < 20 < row["high"]


def test_over_folds_every_image_counts_once_and_the_folds_overlap_is_allowed_for(tmp_path):
    sizes, leads = (100, 200, 400), (20, 10, 0)
    for fold, (size, lead) in enumerate(zip(sizes, leads, strict=True)):
        for head, correct in (("self", 50 + lead), ("avgpool", 50)):
            score(
                tmp_path,
                head,
                first(correct, size),
                {"data.folds": 3, "data.fold": fold},
                clusters=np.arange(size) + 1000 * fold,
                fingerprints={"test": f"fold{fold}"},
            )
    row = pair(tmp_path)
    mean = 100 * sum(leads) / sum(sizes)
    half = scipy.stats.t.ppf(0.975, 2) * np.std([20, 5, 0], ddof=1) * math.sqrt(1 / 3 + 1 / 2)
    assert (row["folds"], row["difference"].mean) == pytest.approx((3, mean))
    assert (row["low"], row["high"]) == pytest.approx((mean - half, mean + half))


def test_runs_that_stored_only_their_accuracy_are_paired_by_seed(tmp_path):
    for seed, accuracy in enumerate((0.8, 0.85, 0.95)):
        finished(tmp_path / f"a{seed}", accuracy, {"seed": seed})
        finished(tmp_path / f"b{seed}", 0.75, {"seed": seed, "model.head": "avgpool"})
    row = pair(tmp_path)
    expected = scipy.stats.ttest_1samp([5, 10, 20], 0).confidence_interval()
    assert (row["low"], row["high"]) == pytest.approx(expected)


@pytest.mark.parametrize(("group_size", "group_spread"), [(1, 0.0), (10, 0.15)])
@pytest.mark.parametrize(("seed_count", "seed_spread"), [(1, 0.0), (5, 0.03)])
def test_the_interval_covers_the_truth_95_times_in_100(
    group_size, group_spread, seed_count, seed_spread
):
    rng, images, repeats, truth = np.random.default_rng(0), 300, 1000, 0.05
    clusters = np.arange(images) // group_size
    seeds = np.arange(seed_count).repeat(images)
    covered = 0
    for _ in range(repeats):
        of_groups = rng.uniform(-group_spread, group_spread, images)[clusters]
        of_seeds = rng.normal(0, seed_spread, (seed_count, 1))
        ours = rng.random((seed_count, images)) < 0.6 + truth + of_groups + of_seeds
        theirs = rng.random((seed_count, images)) < 0.6
        differences = (ours.astype(int) - theirs).ravel()
        low, high = intervals.of_difference(differences, np.tile(clusters, seed_count), seeds)
        covered += low <= truth <= high
    # The seeds' spread is never taken to be below 0, so with several it errs on the wide side.
    assert 0.93 < covered / repeats < (0.97 if seed_count == 1 else 0.985)
