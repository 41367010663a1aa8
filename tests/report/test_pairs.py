import csv

import numpy as np
import pytest
import scipy.stats

from sr_jax import config, intervals
from sr_jax.building.defaults import resolve
from sr_jax.data.builtin import SETS
from sr_jax.report import pairs
from sr_jax.report.collect import collect
from sr_jax.runs import Run, SweepFolder
from tests.support import cli_json


def attacked_run(folder, changes, correct, turned, fingerprint="same"):
    """A run with one attack. `correct` and `turned` have a 0 or a 1 for each image."""
    run = Run(folder / str(len(list(folder.iterdir()))))
    run.create(
        resolve(config.load("digits_sr", changes)),
        SETS["digits"].info,
        {"device_count": 1, "device_kind": "cpu"},
    )
    run.set_status("imported", weights="w")
    run.write_result(
        "attack",
        {
            "weights": "w",
            "split": "test",
            "attack": "fgsm",
            "targeted": False,
            "protocol": "corrected",
            "eps": 0.1,
            "examples": len(correct),
            "fingerprint": fingerprint,
            "limit": None,
            "nan_gradients": 0,
            "official_data": None,
            "attacked": correct.count("1"),
            "success_rate": turned.count("1") / correct.count("1"),
        },
    )
    run.write_arrays(
        "attack",
        {"attacked": np.array(list(correct)) == "1", "succeeded": np.array(list(turned)) == "1"},
    )


def rows(folder):
    return pairs.pairs(collect(SweepFolder(folder))[1]).rows


def test_a_pair_counts_only_the_images_that_both_had_right(tmp_path):
    attacked_run(tmp_path, {}, "1111100", "1000100")
    attacked_run(tmp_path, {"model.head": "avgpool"}, "1111011", "1110000")
    cli_json("report", tmp_path)
    (row,) = csv.DictReader((tmp_path / "report/pairs.csv").read_text().splitlines())
    assert (row["model"], row["against"], row["images"]) == ("SR-1", "AvgPool", "4")
    figures = (
        "success_percent",
        "its_success_percent",
        "difference",
        "clean_percent",
        "its_clean_percent",
    )
    assert [float(row[name]) for name in figures] == pytest.approx([25, 75, -50, 500 / 7, 600 / 7])
    assert "-50.00" in (tmp_path / "report/index.html").read_text()


def test_with_many_images_several_seeds_give_students_interval(tmp_path):
    for seed, turned in enumerate(("1000", "1100", "1100")):
        attacked_run(tmp_path, {"seed": seed}, "1111" * 5000, turned * 5000)
        attacked_run(
            tmp_path, {"seed": seed, "model.head": "avgpool"}, "1111" * 5000, "1110" * 5000
        )
    (row,) = rows(tmp_path)
    expected = scipy.stats.ttest_rel([25, 50, 50], [75, 75, 75]).confidence_interval()
    # The images' own uncertainty adds the rest.
    assert (row["seeds"], row["low"], row["high"]) == pytest.approx((3, *expected), abs=0.05)


def test_only_like_is_paired_with_like(tmp_path):
    for changes in (
        {},
        {"model.depth": 2},
        {"model.head": "conv"},
        {"model.head": "em", "model.depth": 2},
    ):
        attacked_run(tmp_path, changes, "11", "10")
    attacked_run(tmp_path, {"model.head": "avgpool", "train.epochs": 999}, "11", "10")
    attacked_run(tmp_path, {"model.head": "maxpool"}, "11", "10", fingerprint="other images")
    found = {(row["model"].split()[0], row["against"].split()[0]) for row in rows(tmp_path)}
    assert found == {("SR-1", "Conv"), ("SR-2", "Conv"), ("SR-2", "SR-1"), ("SR-2", "EM-2")}


@pytest.mark.parametrize("chances", [(0.002, 0.002), (0.02, 0.0), (0.05, 0.1), (0.05, 0.4)])
def test_the_interval_covers_the_true_difference_95_times_in_100(chances):
    n, (p, q), covered = 100, chances, 0.0
    for b in range(25):
        for c in range(70):
            differences = np.repeat([1, -1, 0], [b, c, n - b - c])
            low, high = intervals.of_difference(differences, np.arange(n), np.zeros(n))
            covered += (low <= p - q <= high) * scipy.stats.multinomial.pmf(
                [b, c, n - b - c], n, [p, q, 1 - p - q]
            )
    assert covered > 0.94
    # Where next to no image differs, it errs on the wide side.
    assert covered < 0.97 or p + q < 0.1
