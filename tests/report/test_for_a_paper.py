"""The summary, the ROC curves, and what a report leaves out."""

import re
import shutil
import subprocess

import jax
import numpy as np
import pytest
import scipy.special
from sklearn.metrics import roc_auc_score

import sr_jax
from sr_jax.report import formats, plots, tables, write_report
from sr_jax.report.averages import SUMMARIES
from tests.report.folders import answers, audited, finished, scored, table, variants
from tests.support import cli_json, flags, markdown_cells

LONG_NAME = "Self-routing with coordinate addition and a much wider backbone"


def audited_models(folder, names=("Ours", "CNN")):
    for name, head, accuracy in zip(names, ("self", "avgpool"), (0.9, 0.7), strict=True):
        for seed in range(2):
            changes = {"model.head": head, "seed": seed}
            run = finished(folder / f"{head}{seed}", accuracy + 0.02 * seed, changes)
            run.write_model_name(name)
            audited(run, 10 + 2 * seed)
            if head == "self":
                audited(run, 1, "audit_larger", eps=16 / 255)


def test_the_summary_has_a_row_for_each_model_and_the_audit_that_all_have(tmp_path):
    audited_models(tmp_path)
    written = formats.to_markdown(tables.summary(variants(tmp_path)))
    header, rows = markdown_cells(written)
    assert header == ["model", "parameters", "accuracy, %", "robust, %"]
    assert rows == [
        ["CNN", "1,234", "71.00 ± 1.41", "55.00 ± 7.07"],
        ["Ours", "1,234", "91.00 ± 1.41", "55.00 ± 7.07"],
    ]
    assert "8/255" in formats.to_latex(tables.summary(variants(tmp_path)))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("name", ["Self-routing", LONG_NAME])
def test_the_summary_fits_one_column_of_a_page(tmp_path, name):
    audited_models(tmp_path / "runs", (name, "CNN"))
    summary = formats.to_latex(tables.summary(variants(tmp_path / "runs")))
    (tmp_path / "page.tex").write_text(
        "\\documentclass[twocolumn]{article}\\usepackage{booktabs}\n"
        f"\\begin{{document}}\\noindent\n{summary}\\end{{document}}\n"
    )
    command = ["pdflatex", "-no-shell-escape", "-interaction=nonstopmode", "page.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Overfull" not in compiled.stdout


@pytest.fixture
def figures(monkeypatch):
    """A plot is then its figure, which is not rendered."""
    monkeypatch.setattr(plots, "rendered", lambda name, caption, figure: figure)


@pytest.mark.usefixtures("figures")
@pytest.mark.parametrize(("classes", "shown"), [("ab", "b"), ("abc", "abc")])
@pytest.mark.parametrize("folds", [None, 2])
def test_roc_curves_enclose_scikit_learns_areas(tmp_path, classes, shown, folds):
    labels = np.arange(600) % len(classes)
    noise = np.random.default_rng(0).normal(size=(600, len(classes)))
    outputs = scipy.special.log_softmax(np.eye(len(classes))[labels] + noise, axis=1)
    for fold, rows in enumerate(np.split(np.arange(600), folds or 1)):
        changes = {"data.folds": folds, "data.fold": fold} if folds else {}
        info = {"classes": tuple(classes), "fingerprints": {"test": f"fold{fold}"}}
        scored(tmp_path / str(fold), outputs[rows], labels[rows], changes, rows, "Ours", **info)
    (figure,) = plots.roc_curves(SUMMARIES["errors"], variants(tmp_path))
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["Ours"]
    assert [axes.get_title() for axes in figure.axes] == list(shown)
    for axes in figure.axes:
        label = classes.index(axes.get_title())
        false_rates, recalls = axes.lines[0].get_xydata().T / 100
        expected = roc_auc_score(labels == label, outputs[:, label])
        # The curve is read at 101 points.
        assert np.trapezoid(recalls, false_rates) == pytest.approx(expected, abs=0.002)


def test_no_file_is_empty_and_the_document_includes_only_files_that_exist(tmp_path):
    finished(tmp_path)
    write_report(tmp_path)
    written = {file.name for file in (tmp_path / "report").iterdir()}
    names = ("summary", "errors", "models", "runs")
    of_tables = {f"{name}.{kind}" for name in names for kind in ("csv", "md", "tex")}
    assert written == {"index.html", "report.tex", "sr_jax_files.json", *of_tables}
    assert [len(table(tmp_path, name)) for name in names] == [1, 1, 1, 1]
    included = re.findall(r"\\input\{(\w+)\.tex\}", (tmp_path / "report/report.tex").read_text())
    assert included == list(names)


@pytest.mark.parametrize(("base", "is_cited"), [("digits_sr", False), ("cifar10_sr", True)])
def test_the_paper_is_mentioned_only_for_its_data_sets(tmp_path, base, is_cited):
    audited(finished(tmp_path / "run", 0.9, {"train.epochs": 3}, base=base), 5)
    write_report(tmp_path / "run")
    texts = [file.read_text() for file in (tmp_path / "run/report").glob("*.*")]
    assert any(re.search(r"\bpaper\b|Hahn", text) for text in texts) == is_cited


def test_a_class_that_only_one_fold_tests_counts_in_full(tmp_path):
    for fold in range(4):
        labels = np.array([0, 1] * 5 + [2] * 4 * (fold == 0))
        predictions = labels % 2  # Only the rare class is always wrong.
        changes = {"data.folds": 4, "data.fold": fold}
        info = {"classes": ("a", "b", "rare"), "fingerprints": {"test": f"fold{fold}"}}
        clusters = np.arange(len(labels)) + 100 * fold
        scored(tmp_path / str(fold), answers(predictions, 3), labels, changes, clusters, **info)
    found = variants(tmp_path)
    (row,) = tables.errors(found).rows
    assert row["balanced_accuracy_percent"].mean == pytest.approx(200 / 3)
    assert row["error_percent"].mean == pytest.approx(100 * 4 / 44)
    classes = tables.of_summary(SUMMARIES["errors"].details[0], found).rows
    assert [row["accuracy_percent"].mean for row in classes] == [100, 100, 0]


@pytest.mark.slow
def test_a_tables_parameters_leave_out_the_decoder(tmp_path):
    changes = {"model.head": "dynamic", "train.reconstruction": 0.0005, "train.epochs": 1}
    cli_json("--config=digits_sr", f"--workdir={tmp_path}", *flags(changes))
    weights = dict(sr_jax.load(tmp_path).variables["params"])
    del weights["decoder"]
    (row,) = tables.summary(variants(tmp_path)).rows
    assert row["parameters"] == sum(array.size for array in jax.tree.leaves(weights))
