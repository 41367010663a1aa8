"""The figures for rare classes, and the file of predictions, against scikit-learn."""

import csv

import numpy as np
import pytest
from sklearn import metrics as reference

from sr_jax import loading
from sr_jax.cli.evaluate import describe_accuracies
from sr_jax.evaluation import Accuracy, metrics, prediction_files
from sr_jax.runs import Run
from sr_jax.runtime import phrases
from tests.evaluation.test_accuracy import save
from tests.support import cli, cli_json, refusal

KEYS = ("balanced_accuracy", "macro_f1", "auc", "calibration_error")
CASES = [(2, [0, 0, 0, 1]), (4, [0, 0, 0, 1, 2, 3]), (5, [1, 1, 1, 4])]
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


def figures(scores, labels):
    result = metrics.of_outputs(scores, labels, list("abcde")[: scores.shape[1]])
    return {key: result[key] for key in KEYS}


def tied_scores(classes, present):
    """Scores [300, classes] of which many are equal, and labels that are drawn from `present`."""
    random = np.random.default_rng(0)
    labels = random.choice(present, 300)
    return np.float32(random.integers(0, 3, (300, classes)) + np.eye(classes)[labels] - 3), labels


def read(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.reader(stream))


@pytest.mark.parametrize(("classes", "present"), CASES)
def test_the_figures_are_scikit_learns_with_ties_and_absent_classes(classes, present):
    scores, labels = tied_scores(classes, present)
    assert figures(scores, labels) == expected(metrics.probabilities(scores), labels)


@pytest.mark.parametrize(("classes", "present"), CASES)
def test_each_classes_figures_are_scikit_learns(classes, present):
    scores, labels = tied_scores(classes, present)
    probabilities, given = metrics.probabilities(scores), scores.argmax(axis=1)
    by_class = metrics.of_outputs(scores, labels, list("abcde")[:classes])["by_class"]
    assert len(by_class) == classes
    for label, found in enumerate(by_class.values()):
        truth, answer = labels == label, given == label
        wanted = {
            "precision": reference.precision_score(truth, answer),
            "recall": None,
            "specificity": reference.recall_score(~truth, ~answer),
            "auc": None,
        }
        if label in present:
            wanted["recall"] = reference.recall_score(truth, answer)
            wanted["auc"] = reference.roc_auc_score(truth, probabilities[:, label])
        assert found == pytest.approx(wanted, abs=1e-12)


def test_a_class_that_is_never_predicted_has_no_precision():
    by_class = metrics.of_predictions(np.zeros(4, int), np.array([0, 0, 0, 1]), "ab")["by_class"]
    assert [figures["precision"] for figures in by_class.values()] == [0.75, None]


@pytest.mark.parametrize(("classes", "present"), CASES)
def test_roc_curves_lie_on_scikit_learns_and_enclose_the_auc(classes, present):
    scores, labels = tied_scores(classes, present)
    probabilities, rates = metrics.probabilities(scores), metrics.FALSE_POSITIVE_RATES
    for label, curve in enumerate(metrics.roc_curves(scores, labels)):
        if label not in present:
            assert np.isnan(curve).all()
            continue
        arguments = labels == label, probabilities[:, label]
        false_rates, true_rates, _ = reference.roc_curve(*arguments, drop_intermediate=False)
        np.testing.assert_allclose(curve, np.interp(rates, false_rates, true_rates), atol=1e-6)
        area = reference.auc(rates, curve)
        assert area == pytest.approx(reference.roc_auc_score(*arguments), abs=2e-3)


def test_confident_answers_do_not_tie_and_one_class_has_no_auc():
    scores = np.float32([[-20, 0], [-25, 0]])
    assert figures(scores, np.array([0, 1]))["auc"] == 1
    assert figures(scores, np.array([1, 1]))["auc"] is None


def test_a_figure_that_lacks_a_class_says_so(run, tmp_path):
    images, labels = loading.open_run(run).split("test")
    rows = ~np.isin(labels, (3, 8))
    np.savez(tmp_path / "some.npz", x=images[rows], y=labels[rows])
    words = ("eval", run, f"--data={tmp_path / 'some.npz'}")
    result, whole = cli_json(*words), Run(run).result("eval_test")
    assert (result["absent_classes"], whole["absent_classes"]) == (["3", "8"], [])
    caveat = phrases.absent_classes(["3", "8"])
    assert caveat in cli(*words).out
    (row,), (row_of_whole,) = Accuracy.summary.rows(result), Accuracy.summary.rows(whole)
    assert (caveat in row["note"], row_of_whole["note"]) == (True, "")


@pytest.mark.parametrize("has_arrays", [True, False])
def test_the_figures_of_folds_are_those_of_all_their_predictions(has_arrays):
    """The classes score 100, 100 and 0, and only the last fold has the rare one."""
    folds = []
    for fold, labels in enumerate(map(np.array, [[0, 1, 0, 1]] * 3 + [[0, 1, 2, 2]])):
        outputs = np.log(0.1 + 0.7 * np.eye(3))[labels % 2]
        clusters = 2 * fold + np.arange(4) // 2
        result = metrics.of_outputs(outputs, labels, "abc", clusters) | {"groups": 2}
        arrays = {"log_probs": outputs, "labels": labels, "clusters": clusters}
        folds.append((result, arrays if has_arrays else None))
    pooled = Accuracy.summary.pool(folds)
    assert pooled["balanced_accuracy"] == pytest.approx(2 / 3)
    assert (pooled["examples"], pooled["absent_classes"]) == (16, [])
    if has_arrays:
        assert pooled["groups"] == 8
    else:
        assert (pooled["auc"], pooled["interval"]) == (None, None)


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
    log_probs = np.log(np.tile([0.25, 0.75], (5, 1)))
    blocks = [
        prediction_files.Predictions(names, np.zeros(5, int), log_probs, {"split": split})
        for split in "ab"
    ]
    prediction_files.write(prediction_files.checked(tmp_path / "p.csv"), blocks, ("+x,", "é"))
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
    assert prediction_files.checked(tmp_path / "p.csv").name == "p.csv"


@pytest.mark.parametrize("command", ["eval", "predict"])
@pytest.mark.parametrize(
    "content",
    ["file,label\n", "file,prediction,probability_a,probability_b,my notes\n1.png,a,1,0,blurred\n"],
)
def test_predictions_replace_no_other_file(run, tmp_path, command, content):
    words = [command, run, *[tmp_path] * (command == "predict")]
    file = tmp_path / "mine.csv"
    file.write_text(content)
    assert "not a file of predictions" in refusal(*words, f"--predictions={file}")
    assert file.read_text() == content
    assert ".csv" in refusal(*words, f"--predictions={tmp_path / 'p.xlsx'}")
    (tmp_path / "folder.csv").mkdir()
    assert "is a folder" in refusal(*words, f"--predictions={tmp_path / 'folder.csv'}")


def test_a_result_of_an_earlier_release_is_still_shown(run):
    result = Run(run).status()["result"]
    later = (*KEYS, "groups", "interval", "absent_classes", "by_class", "class_intervals")
    stored = {key: value for key, value in result["splits"]["test"].items() if key not in later}
    Run(run).write_result("eval_test", stored)
    old = Run(run).result("eval_test")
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
