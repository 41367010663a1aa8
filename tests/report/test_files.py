"""What a report does with damaged files and with the user's own, and what it writes for a paper."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from sr_jax.report import drawing, formats, plots, write_report
from sr_jax.report.averages import SUMMARIES, Stat
from sr_jax.report.tables import Table
from tests.report.folders import attacked, finished, store, table, variants, with_learning_curve
from tests.support import cli, cli_json, refusal

AWKWARD = r"50% a_b & $x^2$ #1 {} ~\input{no} <b> -- [*] é ł 猫 😀 " + '\x07"'


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes most of a report's time."""
    for name in ("learning_curves", "success_rates"):
        monkeypatch.setattr(plots, name, lambda *_: [])


def sweep(folder):
    for seed, (accuracy, fooled) in enumerate([(0.9, 2), (0.7, 6)]):
        attacked(finished(folder / f"seed{seed}", accuracy, {"seed": seed}), fooled)
    (folder / "searches").mkdir()
    (folder / "searches/lr.json").write_text(json.dumps({"picked": 0.1, "trials": []}))
    return folder


COSTS = {
    "seed1/config.json": (10, 10),
    "seed1/data.json": (10, 10),
    "seed1/status.json": (10, 10),
    "seed1/environment.json": (20, 20),
    "seed1/metrics.jsonl": (20, 20),
    "seed1/results/attack_fgsm.json": (20, 10),
    "seed1/results/attack_fgsm.npz": (20, 20),
    "searches/lr.json": (20, 20),
}
"""The mean error and the mean success of what is left without each file."""
DAMAGES = [
    lambda content: content[: len(content) // 2],
    lambda content: bytes(len(content)),
    lambda content: b"[]",
    lambda content: (
        b'{"weights": "w10.7", "state": 1, "picked": 1, "trials": 1, "format_version": "x"}'
    ),
]


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("file", COSTS)
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_named_and_costs_only_itself(tmp_path, file, damage):
    folder = sweep(tmp_path)
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    finished = cli("report", folder)
    assert finished.code == 0, finished.err
    assert finished.err.count(file) == 1
    assert file in (folder / "report/index.html").read_text()
    found = [
        float(table(folder, name)[0][f"{key}_percent"])
        for name, key in (("errors", "error"), ("attacks", "success"))
    ]
    assert found == pytest.approx(COSTS[file])


@pytest.mark.usefixtures("no_plots")
def test_an_impossible_figure_is_damage(tmp_path):
    attacked(finished(tmp_path, 0.9), 2)
    file = tmp_path / "results/attack_fgsm.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "attacked": 200}))
    (message,) = write_report(tmp_path)["damaged"]
    assert f"{file} is damaged: it gives clean_percent as 1000" in message
    assert not (tmp_path / "report/attacks.csv").exists()


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("name", ["index.html", "errors.csv", "report.tex"])
@pytest.mark.parametrize("is_edited", [False, True])
def test_the_users_files_are_never_overwritten(tmp_path, name, is_edited):
    finished(tmp_path / "run")
    if is_edited:
        cli_json("report", tmp_path)
    (tmp_path / "report").mkdir(exist_ok=True)
    (tmp_path / "report" / name).write_text("mine")
    before = {file: file.read_bytes() for file in (tmp_path / "report").iterdir()}
    finished(tmp_path / "more", changes={"seed": 1})
    assert name in refusal("report", tmp_path)
    assert {file: file.read_bytes() for file in (tmp_path / "report").iterdir()} == before
    assert cli_json("report", tmp_path, f"--out={tmp_path / 'other'}")["report"] == str(
        tmp_path / "other/index.html"
    )


@pytest.mark.usefixtures("no_plots")
def test_a_report_of_the_first_release_is_replaced(tmp_path):
    finished(tmp_path)
    (tmp_path / "report").mkdir()
    for name, text in (
        ("index.html", "<title>x: sr_jax report</title>"),
        ("errors.csv", "old"),
        ("notes.md", "mine"),
    ):
        (tmp_path / "report" / name).write_text(text)
    cli_json("report", tmp_path)
    assert table(tmp_path, "errors")[0]["parameters"] == "1234"
    assert (tmp_path / "report/notes.md").read_text() == "mine"


def test_every_plot_is_a_vector_file_and_goes_with_its_results(tmp_path):
    run = finished(tmp_path)
    with_learning_curve(run)
    attacked(run, 2)
    cli_json("report", tmp_path)
    folder = tmp_path / "report/plots"
    count = (tmp_path / "report/index.html").read_text().count("<figure>")
    assert len(list(folder.glob("*.pdf"))) == len(list(folder.glob("*.svg"))) == count == 2
    assert not [
        f for f in folder.glob("*.pdf") if re.search(rb"/Subtype /(Type3|Image)", f.read_bytes())
    ]
    (folder / "mine.pdf").write_text("mine")
    shutil.rmtree(tmp_path / "results")
    cli_json("report", tmp_path)
    assert sorted(file.stem for file in folder.glob("*.pdf")) == ["learning_curves_digits", "mine"]


def test_latex_has_booktabs_and_labels_stay_text():
    rows = [{"data": "a_b", "model": r"50% \x", "difference": Stat(-1.5), "note": "#1"}]
    written = formats.to_latex(
        Table("t", "T", ("data",), ("model", "empty", "difference", "note"), rows)
    )
    assert re.sub(" +", " ", written).splitlines() == [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{tabular}{lrl}",
        r"\toprule",
        r"model & difference & note \\",
        r"\midrule",
        r"\multicolumn{3}{l}{\emph{a\_b}} \\",
        r"50\% \textbackslash{}x & $-$1.50 & {[}1{]} \\",
        r"\bottomrule",
        r"\multicolumn{3}{p{12cm}}{\footnotesize {[}1{]} \#1} \\",
        r"\end{tabular}",
    ]
    assert formats.latex_escape("--é") == r"-{}-\'{e}"


@pytest.mark.usefixtures("no_plots")
def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    for seed, name in enumerate(("<b>|*", "=1+1", "\x1b[2J")):
        finished(tmp_path / name, 0.9, {"seed": seed})
    write_report(tmp_path)
    written = {
        name: (tmp_path / "report" / name).read_text()
        for name in ("index.html", "runs.md", "runs.tex")
    }
    assert "&lt;b&gt;|*" in written["index.html"]
    assert r"&lt;b&gt;\|\*" in written["runs.md"]
    assert not [name for name, text in written.items() if "<b>" in text or "\x1b" in text]
    assert [row["run"] for row in table(tmp_path, "runs")] == [r"\x1b[2J", "<b>|*", "'=1+1"]
    links = re.findall('(?:src|href)="([^"]*)', written["index.html"])
    assert {link.startswith(("#", "data:")) for link in links} == {True}


def test_classes_that_the_font_cannot_draw_are_told_apart(tmp_path, monkeypatch):
    run = finished(tmp_path, 0.9, classes=("猫", "狗"))
    store(
        run,
        "eval_test",
        accuracy=0.9,
        per_class={"猫": 0.8, "狗": 1.0},
        confusion=[[8, 2], [0, 10]],
    )
    monkeypatch.setattr(plots, "rendered", lambda name, caption, figure: figure)
    (figure,) = plots.confusions(SUMMARIES["errors"], variants(tmp_path))
    assert [text.get_text() for text in figure.axes[0].get_yticklabels()] == ["class 0", "class 1"]


def test_a_model_that_is_called_clean_shows_its_attacked_images():
    arrays = {
        "labels": np.array([1, 0]),
        "adversarial_predictions": np.array([1, 1]),
        "shown": np.array([1]),
        "shown_clean": np.zeros((1, 2, 2, 3)),
        "shown_adversarial": np.ones((1, 2, 2, 3)),
    }
    figure = drawing.image_grids({"untargeted": {"clean": arrays}}, ["cat", "dog"])
    drawn = [(axes.get_xlabel(), axes.images[0].get_array().mean()) for axes in figure.axes]
    assert drawn == [("cat", 0), ("dog", 1)]


@pytest.mark.usefixtures("no_plots")
def test_a_report_on_a_thousand_classes_stays_small(tmp_path):
    classes = tuple(f"n{number:08}" for number in range(1000))
    run = finished(
        tmp_path, 0.5, classes=classes, examples={"train": 2000, "validation": 2000, "test": 2000}
    )
    per_class, confusion = (
        dict.fromkeys(classes, 0.5),
        np.eye(1000, dtype=int) + np.eye(1000, dtype=int)[::-1],
    )
    store(run, "eval_test", accuracy=0.5, per_class=per_class, confusion=confusion.tolist())
    assert not write_report(tmp_path)["damaged"]
    assert len(table(tmp_path, "classes")) == 1000
    assert "It is in classes.csv" in (tmp_path / "report/index.html").read_text()
    sizes = {file.name: file.stat().st_size for file in (tmp_path / "report").iterdir()}
    assert (sizes["index.html"] < 20_000, sum(sizes.values()) < 600_000, "plots" in sizes) == (
        True,
        True,
        False,
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_whatever_the_labels(tmp_path):
    changes = {"data.name": "custom", "data.path": f"/{AWKWARD}", "model.head_args.note": AWKWARD}
    run = finished(tmp_path / AWKWARD, 0.9, changes, classes=(AWKWARD, "=b"))
    attacked(run, 2)
    store(
        run,
        "eval_test",
        accuracy=0.9,
        per_class={AWKWARD: 0.8, "=b": 1.0},
        confusion=[[8, 2], [0, 10]],
    )
    finished(
        tmp_path / "other", 0.8, {**changes, "model.head_args.note": "x"}, classes=(AWKWARD, "=b")
    )
    cli_json("report", tmp_path)
    command = [
        "pdflatex",
        "-no-shell-escape",
        "-interaction=nonstopmode",
        "-halt-on-error",
        "report.tex",
    ]
    compiled = subprocess.run(
        command, cwd=tmp_path / "report", capture_output=True, errors="replace", check=False
    )
    assert compiled.returncode == 0, compiled.stdout[-2000:]
