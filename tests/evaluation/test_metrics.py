"""The figures for rare classes, and the file of predictions, against scikit-learn."""

import csv

import numpy as np
import pytest
from sklearn import metrics as reference

from sr_jax import loading
from sr_jax.cli.evaluate import describe_accuracies
from sr_jax.evaluation import Accuracy, metrics, predictions
from sr_jax.runs import Run
from tests.evaluation.test_accuracy import save
from tests.support import cli, cli_json, refusal

KEYS = ("balanced_accuracy", "macro_f1", "auc", "calibration_error")
pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")


def expected(probabilities, labels):
    given, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    bins = [
        rows
        for b in range(15)
        if (rows := (b / 15 < confidence) & (confidence <= (b + 1) / 15)).any()
    ]
    if probabilities.shape[1] == 2:
        auc = reference.roc_auc_score(labels, probabilities[:, 1])
    elif len(set(labels)) == probabilities.shape[1]:
        auc = reference.roc_auc_score(labels, probabilities, multi_class="ovr")
    else:
        auc = np.mean(
            [reference.roc_auc_score(labels == y, probabilities[:, y]) for y in set(labels)]
        )
    figures = (
        reference.balanced_accuracy_score(labels, given),
        reference.f1_score(labels, given, average="macro"),
        auc,
        sum(
            rows.mean() * abs(np.mean((given == labels)[rows]) - confidence[rows].mean())
            for rows in bins
        ),
    )
    return pytest.approx(dict(zip(KEYS, figures, strict=True)), abs=1e-12)


def read(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.reader(stream))


@pytest.mark.parametrize(
    ("classes", "present"), [(2, [0, 0, 0, 1]), (4, [0, 0, 0, 1, 2, 3]), (5, [1, 1, 1, 4])]
)
def test_the_figures_are_scikit_learns_with_ties_and_absent_classes(classes, present):
    random = np.random.default_rng(0)
    labels = random.choice(present, 300)
    scores = np.float32(random.integers(0, 3, (300, classes)) + np.eye(classes)[labels] - 3)
    probabilities = metrics.probabilities(scores)
    assert metrics.measure(probabilities, labels) == expected(probabilities, labels)


def test_confident_answers_do_not_tie_and_one_class_has_no_auc():
    probabilities = metrics.probabilities(np.float32([[-20, 0], [-25, 0]]))
    assert metrics.measure(probabilities, np.array([0, 1]))["auc"] == 1
    assert metrics.measure(probabilities, np.array([1, 1]))["auc"] is None


def test_scikit_learn_gets_the_same_figures_from_the_file(run, tmp_path):
    result = cli_json("eval", run, f"--predictions={tmp_path / 'p.csv'}")
    header, *rows = read(tmp_path / "p.csv")
    assert header == ["index", "label", "prediction", *(f"probability_{k}" for k in range(10))]
    table = np.array(rows, np.float64)
    assert table[:, 0].tolist() == list(range(360))
    assert table[:, 2].tolist() == table[:, 3:].argmax(axis=1).tolist()
    assert {key: result[key] for key in KEYS} == expected(table[:, 3:], table[:, 1].astype(int))
    assert [Run(run).status()["result"][key] for key in KEYS] == pytest.approx(
        [result[key] for key in KEYS]
    )
    assert f"macro F1 {result['macro_f1']:.4f}, AUC {result['auc']:.4f}" in cli("eval", run).out


def test_each_row_names_its_own_image_after_seen_ones_are_left_out(run, tmp_path):
    opened = loading.open_run(run)
    parts = opened.split("train").take(slice(5)), opened.split("test").take(slice(30))
    images, labels = (np.concatenate(x) for x in zip(*parts, strict=True))
    probabilities, out = np.exp(opened.model(images / 255)), tmp_path / "p.csv"
    np.savez(tmp_path / "mine.npz", x=images, y=labels)
    files = [f"{label}/{index:03}.png" for index, label in enumerate(labels)]
    for data, kind, names, flags in (
        (tmp_path / "mine.npz", "index", list(map(str, range(35))), []),
        (save(tmp_path / "photos", images, labels), "file", files, ["--sample=20"]),
    ):
        result = cli_json("eval", run, f"--data={data}", f"--predictions={out}", *flags)
        header, *rows = read(out)
        numbers = [names.index(row[0]) for row in rows]
        assert (header[0], len(set(numbers)), result["seen"]) == (kind, result["examples"], 5)
        assert min(numbers) >= 5
        assert [int(row[1]) for row in rows] == labels[numbers].tolist()
        np.testing.assert_allclose(
            np.float64([row[3:] for row in rows]), probabilities[numbers], atol=1e-5
        )
    assert not [file for file in run.rglob("*.json*") if ".png" in file.read_text()]


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = np.array(["=1+1.png", " @a.png", "a;-2.png", "b\r\x1b\udce9.png", "猫,\n.png"], object)
    split = predictions.Predictions(names, np.zeros(5, int), np.tile([0.25, 0.75], (5, 1)))
    predictions.write_csv(
        predictions.checked_file(tmp_path / "p.csv"), {"a": split, "b": split}, ("+x,", "é")
    )
    header, *rows = read(tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert header == ["split", "file", "label", "prediction", "probability_+x,", "probability_é"]
    assert {row[1] for row in rows} == {
        "'=1+1.png",
        "' @a.png",
        "a;'-2.png",
        r"b\r\x1b\udce9.png",
        "猫,\n.png",
    }
    assert (len(rows), rows[0][2:]) == (10, ["'+x,", "é", "0.25", "0.75"])
    assert predictions.checked_file(tmp_path / "p.csv").name == "p.csv"


def test_predictions_replace_no_other_file(run, tmp_path):
    (tmp_path / "labels.csv").write_text("file,label\n")
    assert "not a file of predictions" in refusal(
        "eval", run, f"--predictions={tmp_path / 'labels.csv'}"
    )
    assert ".csv" in refusal("eval", run, f"--predictions={tmp_path / 'p.xlsx'}")


def test_a_result_of_an_earlier_release_is_still_shown(run):
    result = Run(run).status()["result"]
    old = {key: value for key, value in result["splits"]["test"].items() if key not in KEYS}
    (now,), (before,) = Accuracy.summary.rows(result), Accuracy.summary.rows(old)
    assert (now["balanced_accuracy_percent"], now["auc"]) == (
        100 * result["balanced_accuracy"],
        result["auc"],
    )
    assert [before[key] for key in Accuracy.summary.figures] == [
        now["error_percent"],
        None,
        None,
        None,
        None,
    ]
    assert "AUC" not in describe_accuracies({**result, "splits": {"test": old}})
