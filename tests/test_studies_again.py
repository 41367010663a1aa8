"""The sweeps of the findings, shrunk to small new runs, and their figure scripts on those."""

import runpy
import sys

import numpy as np
import pytest

from sr_jax import routing
from sr_jax.evaluation.summary import ImageOutcomes
from sr_jax.report import pairs
from sr_jax.report.collect import collect
from sr_jax.runs import SweepFolder
from tests.formats import write_mnist, write_smallnorb
from tests.support import ROOT, TRAINED, cli_json, flags, markdown_cells

SMALL_HEADLINE = f"""
import dataclasses, runpy
from sr_jax.sweep import Audit, Runs

def quickened(evaluation):
    if isinstance(evaluation, Audit):
        return dataclasses.replace(evaluation, attacks=("fgsm", "pgd"))
    return evaluation

def get_sweep():
    paper, modern = runpy.run_path({str(ROOT / "experiments/headline.py")!r})["get_sweep"]()
    parts = []
    for recipe, part in (("paper", paper), ("modern", modern)):
        changes = {{"train.recipe": recipe, "train.keep_every": 1}}
        models = [model | changes for model in paper.overrides]
        evaluations = [quickened(evaluation) for evaluation in part.evaluations]
        parts.append(Runs(["digits_sr"], models, evaluations=evaluations))
    return parts
"""


@pytest.fixture(autouse=True)
def _figure_scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments/findings")


def rows_of(table):
    """Each row of a Markdown table, by its columns' names."""
    columns, rows = markdown_cells(table)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def test_a_gap_is_measured_on_the_images_that_both_models_classify_correctly():
    from headline_figures import compare_medians, compare_success

    image = np.arange(400)
    first = ImageOutcomes(correct=image < 300, turned=image < 150)
    second = ImageOutcomes(correct=image >= 100, turned=image >= 200)
    success = compare_success(first, second)
    assert success[:3] == (200, 25, 50)
    # 50 images differ by +1 and 100 by −1, so the standard error is sqrt(0.6875 / 200).
    assert (success.low, success.high) == pytest.approx((-25 - 11.5, -25 + 11.5), abs=0.4)
    assert success.gap.startswith("−25.0 (−36.")

    # The images differ far more than the models, so only a paired interval can be this narrow.
    distances = np.where(image < 300, image + 1.0, 0)
    medians = compare_medians(distances, np.where(image >= 100, image + 3.0, 0))
    assert medians == (200, 200.5, 202.5, -2, -2, 2)


@pytest.mark.slow
def test_the_headline_sweep_gives_its_figure_script_all_that_it_needs(
    tmp_path, monkeypatch, capsys
):
    from headline_figures import Headline

    (tmp_path / "small.py").write_text(SMALL_HEADLINE)
    folder = tmp_path / "study"
    words = ["sweep", tmp_path / "small.py", f"--workdir={folder}", "--limit=32", *flags(TRAINED)]
    assert not cli_json(*words)["failed"]

    script = ROOT / "experiments/findings/headline_figures.py"
    monkeypatch.setattr(sys, "argv", [str(script), str(folder)])
    runpy.run_path(script, run_name="__main__")
    printed = capsys.readouterr().out
    assert (folder / "headline.png").read_bytes()[:4] == b"\x89PNG"

    # A cell is the stored success rate, beside the paper's.
    study = Headline(folder)
    cells = []
    for head, published in (("SR-1", 50.5), ("AvgPool", 84.9)):
        run = study.models["paper", head].run
        cells.append(published)
        for protocol in ("released", "corrected"):
            result = run.result(f"attack_bim_{protocol}_untargeted_eps0.1_test32")
            cells.append(100 * result["success_rate"])
    assert f"| BIM | untargeted | 0.1 | {' | '.join(f'{cell:.1f}' for cell in cells)} |" in printed

    # The run's own weights are those of its best epoch.
    model = study.models["paper", "SR-1"]
    by_epoch = model.by_epoch()
    assert by_epoch["epochs"].tolist() == [1, 2, 3, 4]
    assert not np.array_equal(by_epoch["correct"][0], by_epoch["correct"][-1])
    best = model.run.status()["result"]["best_epoch"] - 1
    for attack, protocol in (("fgsm", "corrected"), ("bim", "released")):
        stored = model.attack(attack, "untargeted", protocol, 0.1)
        np.testing.assert_array_equal(by_epoch["correct"][best], stored.correct)
        np.testing.assert_array_equal(by_epoch[f"{attack}_{protocol}"][best], stored.turned)

    both = by_epoch, study.models["paper", "AvgPool"].by_epoch()
    shared = both[0]["correct"][2] & both[1]["correct"][2]
    rates = [100 * arrays["bim_released"][2][shared].mean() for arrays in both]
    assert study.comparisons_by_epoch()[3][:3] == pytest.approx((shared.sum(), *rates))

    # The report finds the same gap in its own way.
    variants = [v for v in collect(SweepFolder(folder))[1] if v.config.train.recipe == "paper"]
    wanted = {"attack": "bim", "aim": "untargeted", "protocol": "released", "eps": 0.1}
    (row,) = [row for row in pairs.pairs(variants).rows if wanted.items() <= row.items()]
    gap = study.comparisons("paper")["BIM at ε = 0.1, released"]
    expected = row["images"], row["difference"].mean, row["low"], row["high"]
    assert (gap.images, gap.first - gap.second, gap.low, gap.high) == pytest.approx(expected)


@pytest.mark.slow
def test_the_smallnorb_sweep_trains_a_whole_seed_at_a_time(tmp_path):
    runs = cli_json("sweep", "viewpoints_smallnorb", "--dry-run", f"--workdir={tmp_path}")["runs"]
    seeds = [run["name"].split("_")[-2] for run in runs]
    assert seeds == [f"seed{seed}" for seed in range(5) for _ in range(12)] + ["seed0"] * 2


@pytest.mark.slow
def test_the_smallnorb_sweep_gives_its_figure_script_all_that_it_needs(tmp_path, monkeypatch):
    import smallnorb_figures

    # Each object needs enough familiar and novel views for a sample of every seventh image.
    views = [(elevation, azimuth) for elevation in range(6) for azimuth in (0, 2, 4)]
    write_smallnorb(tmp_path / "data", views=np.repeat(views, 25, axis=0))
    changes = {"data.path": tmp_path / "data", "train.epochs": 11}
    only = "--only=elevation_SR-1*lr0.1_,elevation_Conv*lr0.1_"
    folder = tmp_path / "study"
    words = ["sweep", "viewpoints_smallnorb", only, "--seeds=2", f"--workdir={folder}"]
    assert not cli_json(*words, *flags(changes))["failed"]

    monkeypatch.setattr(smallnorb_figures, "EPOCHS", 11)
    study = smallnorb_figures.SmallNorb(folder)
    for views in ("familiar", "novel"):
        cell = study.cells["elevation", "SR-1"]
        is_among = (cell.degrees > 0) == (views == "novel")
        wrong = cell.wrong[:, -1][..., is_among].sum(axis=(1, 2))
        images = cell.images[:, -1][..., is_among].sum(axis=(1, 2))
        results = [run.result(f"eval_test_{views}") for run in study.runs["elevation", "SR-1"]]
        assert 1 - wrong / images == pytest.approx([result["accuracy"] for result in results])
    assert study.table().endswith("| 2 |")
    assert list(study.gaps()) == [("elevation", "Conv")]
    # The paper's errors are 15.91 and 18.78.
    novel_gap = study.gaps()["elevation", "Conv"]["novel"]
    assert study.novel_gaps_table().endswith(f"| −2.9 | {novel_gap} |")
    assert study.picking_table().count("\n") == 1 + 4
    assert study.plot()[:4] == b"\x89PNG"


@pytest.mark.slow
def test_the_zoo_sweep_gives_its_figure_script_all_that_it_needs(tmp_path, monkeypatch):
    import zoo_figures

    write_mnist(tmp_path / "data")
    folder = tmp_path / "study"
    words = ["sweep", "zoo", "--only=mnist", f"--workdir={folder}"]
    changes = [f"--config.data.path={tmp_path / 'data'}", "--config.train.batch_size=8"]
    assert not cli_json(*words, *changes)["failed"]

    published = {"mnist_capsnet": zoo_figures.PUBLISHED["mnist_capsnet"]}
    monkeypatch.setattr(zoo_figures, "PUBLISHED", published)
    (row,) = rows_of(zoo_figures.networks_table(folder))
    (run,) = SweepFolder(folder).named_runs().values()
    error = 100 * (1 - run.result("eval_test")["accuracy"])
    assert row["our error, %"].startswith(f"{error:.2f} (")
    assert row["parameters"] == "6,804,224"
    assert row["test images"] == "10"
    assert row["epochs × images"] == "2 × 40"


@pytest.mark.slow
def test_the_routings_sweep_gives_its_figure_script_all_that_it_needs(tmp_path, monkeypatch):
    import zoo_figures

    folder = tmp_path / "study"
    words = ["sweep", "routings", "--only=SR-2", f"--workdir={folder}", "--limit=8"]
    assert not cli_json(*words, *flags(TRAINED))["failed"]

    (run,) = SweepFolder(folder).named_runs().values()
    (audit,) = run.results("audit").values()
    accuracy = run.result("eval_test")["accuracy"]
    assert audit["robust_accuracy"] < accuracy

    monkeypatch.setattr(routing, "BUILT_IN", {"self": routing.BUILT_IN["self"]})
    (row,) = rows_of(zoo_figures.routings_table(folder))
    assert row["accuracy, %"].startswith(f"{100 * accuracy:.2f} (")
    assert row["under the audit, %"].startswith(f"{100 * audit['robust_accuracy']:.2f} (")


@pytest.mark.slow
@pytest.mark.optimised
def test_the_pretrained_sweep_gives_its_figure_script_all_that_it_needs(
    tmp_path, monkeypatch, shared
):
    import pretrained_figures

    name = "cifar10_sr1_robust"
    folder = tmp_path / "study"
    words = ["sweep", "pretrained", f"--only={name}", f"--workdir={folder}", "--limit=4"]
    assert not cli_json(*words, f"--config.data.path={shared / 'data/cifar10'}")["failed"]

    monkeypatch.setattr(pretrained_figures, "PRETRAINED_MODELS", [name])
    monkeypatch.setattr(pretrained_figures, "ROBUST", [name])
    monkeypatch.setattr(pretrained_figures, "TEST_IMAGES", 4)
    study = pretrained_figures.PretrainedModels(folder)

    # The model gets these four right. Its stored score on all test images must not be used.
    (row,) = rows_of(study.table())
    assert row["accuracy (95% interval)"].startswith("100.00% (")
    rows = rows_of(study.attacks_table())
    assert [row["first test images"] for row in rows] == ["4"] * 3
    assert rows[-1]["attack at 8/255 in L∞"] == "AutoAttack, then the vote attack"
    for accuracy, _ in study.attacked(name).values():
        assert accuracy < 1
