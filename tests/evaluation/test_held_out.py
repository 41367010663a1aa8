"""Figures on images that come in groups, and each image's prediction after cross-validation."""

import csv
import io

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from sklearn.metrics import balanced_accuracy_score

import sr_jax
from sr_jax import config, intervals, loading
from sr_jax.runs import Run
from tests.evaluation.test_predict import SMALLEST
from tests.support import cli, cli_json, refusal


def noise(count):
    return np.random.default_rng(0).integers(0, 256, (count, 8, 8), np.uint8)


def photograph(folder):
    """The 10 images of each of 60 patients are the same noise, but for one pixel."""
    for patient, pixels in enumerate(noise(60)):
        (folder / f"class{patient % 4}").mkdir(parents=True, exist_ok=True)
        for view in range(10):
            pixels[0, 0] = view
            Image.fromarray(pixels).save(folder / f"class{patient % 4}/patient{patient}_{view}.png")
    return folder


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


@pytest.fixture(scope="module")
def patient_run(tmp_path_factory):
    """Its test set has 10 images of each of 12 patients."""
    root = tmp_path_factory.mktemp("patients")
    data = {"data.path": photograph(root / "data"), "data.groups": r"patient(\d+)"}
    sr_jax.train(config.load("custom_sr", SMALLEST | data), root / "run")
    return root / "run"


def assert_is_over_12_patients(interval, accuracy):
    """Student's factor may widen it a little beyond that of 12 independent images."""
    widths = np.diff([intervals.wilson(accuracy, size) for size in (13, 8)])
    assert widths[0] < np.diff(interval) < widths[1]


def test_the_interval_of_an_accuracy_counts_patients(patient_run):
    result = cli_json("eval", patient_run)
    assert (result["examples"], result["groups"]) == (120, 12)
    assert_is_over_12_patients(result["interval"], result["accuracy"])
    assert "12 independent groups" in cli("eval", patient_run).out

    assert cli("report", patient_run).code == 0
    (row,) = rows_of(patient_run / "report/errors.csv")
    low, high = (
        next(float(cell) for name, cell in row.items() if end in name and cell)
        for end in ("low", "high")
    )
    assert [1 - high / 100, 1 - low / 100] == pytest.approx(result["interval"], abs=1e-3)


@pytest.mark.parametrize(
    ("words", "figure"),
    [
        (["shift", "--shifts=noise:0"], "accuracy"),
        (["audit", "--eps=0", "--attacks=fgsm"], "robust_accuracy"),
    ],
)
def test_the_other_evaluations_count_patients_too(patient_run, words, figure):
    (result,) = cli_json(words[0], patient_run, *words[1:])["results"]
    assert result["groups"] == 12
    assert_is_over_12_patients(result["interval"], result[figure])


def test_later_photographs_of_the_patients_that_were_trained_on_are_left_out(patient_run, tmp_path):
    for patient, pixels in enumerate(255 - noise(60)):
        file = tmp_path / f"class{patient % 4}/patient{patient}_later.png"
        file.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(file)
    opened = loading.open_run(patient_run)
    trained = len(opened.split("train").labels) // 10
    later = opened.on_test_set(tmp_path)
    assert (later.seen("test"), len(later.split("test").labels)) == (trained, 60 - trained)


def test_the_index_of_a_prediction_is_the_row_of_the_table(tmp_path):
    def png(pixels):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG")
        return {"bytes": buffer.getvalue(), "path": ""}

    columns = {
        "image": [png(pixels) for pixels in noise(60)],
        "label": ["a", "b", "c", "d"] * 15,
        "split": ["train", "train", "test"] * 20,
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "data.parquet")
    fields = {**SMALLEST, "data.path": tmp_path / "data.parquet"}
    sr_jax.train(config.load("custom_sr", fields), tmp_path / "run")
    cli_json("eval", tmp_path / "run", f"--predictions={tmp_path / 'p.csv'}")
    found = [(int(row["index"]), row["label"]) for row in rows_of(tmp_path / "p.csv")]
    assert found == [(row, columns["label"][row]) for row in range(2, 60, 3)]


@pytest.mark.slow
def test_after_cross_validation_each_image_is_predicted_by_the_model_that_held_it_out(tmp_path):
    """The rare class has one patient, so only one fold tests it."""
    labels, patients = np.r_[np.arange(60) // 30, [2] * 4], np.r_[np.arange(60) // 2, [99] * 4]
    images = noise(64) // 2 + np.uint8(60 * labels)[:, None, None]
    np.savez(tmp_path / "data.npz", images=images, labels=labels, patient=patients)
    data = {"data.path": str(tmp_path / "data.npz"), "data.groups": "patient", "data.folds": 3}
    models = {"Narrow": SMALLEST | data, "Wide": SMALLEST | data | {"model.channels": 8}}
    sweep, folder, out = tmp_path / "folds.py", tmp_path / "runs", tmp_path / "p.csv"
    sweep.write_text(
        "from sr_jax.sweep import Runs\n"
        f"def get_sweep():\n    return [Runs(['custom_sr'], {models!r})]\n"
    )
    cli_json("sweep", sweep, f"--workdir={folder}")
    assert "--predictions" in refusal("eval", folder)
    result, rows = cli_json("eval", folder, f"--predictions={out}"), rows_of(out)
    assert (result["runs"], result["rows"], len(rows)) == (6, 128, 128)

    for file in folder.glob("*/config.json"):
        fields = Run(file.parent).config()
        model = "Wide" if fields.model.channels == 8 else "Narrow"
        own = [row for row in rows if (row["model"], row["fold"]) == (model, str(fields.data.fold))]
        numbers, opened = [int(row["index"]) for row in own], loading.open_run(file.parent)
        assert not np.isin(patients[numbers], patients[opened.names("train")]).any()
        assert [int(row["label"]) for row in own] == labels[numbers].tolist()
        np.testing.assert_allclose(
            [[float(row[f"probability_{label}"]) for label in range(3)] for row in own],
            np.exp(opened.model(images[numbers, ..., None] / np.float32(255))),
            atol=1e-5,
        )

    cli_json("report", folder)
    table = {row["model"]: row for row in rows_of(folder / "report/errors.csv")}
    for model in models:
        own = [row for row in rows if row["model"] == model]
        assert sorted(int(row["index"]) for row in own) == list(range(64))
        truth, given = ([row[key] for row in own] for key in ("label", "prediction"))
        balanced = balanced_accuracy_score(truth, given)
        assert float(table[model]["balanced_accuracy_percent"]) == pytest.approx(100 * balanced)

    written = out.read_bytes()
    cli_json("eval", folder, f"--predictions={out}")
    assert out.read_bytes() == written
