"""A report beside the paper's figures, and beside later scores."""

import numpy as np
import pytest

from sr_jax import config
from sr_jax.building.defaults import resolve
from sr_jax.report import paper
from tests import formats
from tests.report.folders import finished, store, table
from tests.support import cli_json, flags, refusal


def test_the_paper_stands_beside_a_comparable_run(tmp_path):
    finished(tmp_path, 0.9, base="cifar10_sr", official=True)
    cli_json("report", tmp_path)
    rows = {row["model"]: row for row in table(tmp_path, "errors")}
    (theirs,) = (
        r["error_percent"]
        for r in paper.rows("errors")
        if (r["data"], r["model"]) == ("cifar10", "SR-1")
    )
    assert (rows["SR-1"]["paper"], rows["SR-1"]["note"], rows["SR-1"]["error_deviation"]) == (
        theirs,
        "",
        "",
    )
    assert float(rows["SR-1"]["difference"]) == pytest.approx(10 - float(theirs))
    assert rows["EM-2"]["paper"]
    assert rows["EM-2"]["error_percent"] == rows["EM-2"]["difference"] == ""


@pytest.mark.parametrize("official", [True, False])
def test_smallnorb_without_validation_follows_the_paper_and_reports_its_last_epoch(
    tmp_path, official
):
    splits = {
        "examples": {"train": 80, "test": 20},
        "fingerprints": {"train": "tr", "test": "te", "test_novel": "no"},
    }
    run = finished(
        tmp_path,
        0.9,
        {"data.viewpoints": "azimuth"},
        base="smallnorb_sr",
        official=official,
        **splits,
    )
    store(run, "eval_test_novel", split="test_novel", fingerprint="no", accuracy=0.8)
    cli_json("report", tmp_path)
    (row,) = (
        row
        for row in table(tmp_path, "errors")
        if (row["model"], row["split"]) == ("SR-1", "test_novel")
    )
    (theirs,) = (
        r["error_percent"]
        for r in paper.rows("errors")
        if (r["split"], r["model"]) == ("azimuth_novel", "SR-1")
    )
    assert (row["paper"], float(row["difference"])) == (theirs, pytest.approx(20 - float(theirs)))
    mark = "" if official else "not comparable with the paper: these are not the official files. "
    assert (
        row["note"]
        == f"{mark}This is the last epoch, because no images were held out to pick an epoch."
    )
    assert (tmp_path / "report/plots/viewpoints_smallnorb_azimuth.pdf").exists()


@pytest.mark.slow
def test_a_later_score_on_another_test_set_gets_its_own_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = formats.pixels(100, 8, 8, 1), np.arange(100) % 2
    np.savez("small.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:50], y_test=y[40:50])
    np.savez("large.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    first = cli_json(
        "--config=custom_sr", "--workdir=run", "--config.data.path=small.npz", *flags()
    )
    cli_json("eval", "run")
    later = cli_json("eval", "run", "--config.data.path=large.npz")
    cli_json("report", "run")
    rows = table(tmp_path / "run", "errors")
    assert [(row["images"], "Scored later" in row["note"]) for row in rows] == [
        ("10", False),
        ("60", True),
    ]
    expected = [100 * (1 - result["accuracy"]) for result in (first, later)]
    assert [float(row["error_percent"]) for row in rows] == pytest.approx(expected)


@pytest.mark.parametrize(
    "change", [{"train.epochs": 6}, {"train.recipe": "quick"}, {"data.limit": 100}]
)
def test_departures_from_the_paper_are_marked(change):
    assert paper.departures(resolve(config.load("cifar10_sr", change))) == [
        f"{k}={v}" for k, v in change.items()
    ]


def test_holding_out_smallnorb_images_departs_from_the_paper():
    held_out = resolve(config.load("smallnorb_sr", {"data.validation_fraction": 0.1}))
    assert paper.departures(held_out) == ["data.validation_fraction=0.1"]


def test_an_empty_folder(tmp_path):
    assert "no runs" in refusal("report", tmp_path)
