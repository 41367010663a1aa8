import dataclasses
import errno
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix

import sr_jax
from sr_jax import loading
from sr_jax.evaluation import Accuracy, accuracy, pictures
from sr_jax.report.entry import Entry
from sr_jax.runs import Run
from sr_jax.runtime import storage
from tests.support import cli, cli_json, refusal


@pytest.fixture
def digits(run):
    """The run's test images, their labels, and the labels that it gives them."""
    images, labels = loading.open_run(run).split("test")
    return images, labels, np.asarray(sr_jax.load(run)(images / 255).argmax(axis=1))


def save(folder, images, names):
    for index, (image, name) in enumerate(zip(images, names, strict=True)):
        (folder / str(name)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(folder / str(name) / f"{index:03}.png")
    return folder


def test_accuracy_for_each_class_and_the_confusion_matrix(run, digits):
    _, labels, given = digits
    result = cli_json("eval", run)
    assert result["confusion"] == confusion_matrix(labels, given).tolist()
    assert result["per_class"] == pytest.approx(
        {str(k): np.mean(given[labels == k] == k) for k in range(10)}
    )
    row = next(line for line in cli("eval", run).out.splitlines() if line.startswith("3 "))
    assert row.split() == [
        "3",
        f"{result['per_class']['3']:.1%}",
        *map(str, result["confusion"][3]),
    ]


def test_a_result_grows_with_the_classes_and_not_with_their_square(run, digits, monkeypatch):
    opened, labels = loading.open_run(run), digits[1]
    opened = opened._replace(
        model=dataclasses.replace(opened.model, classes=tuple(map(str, range(1000))))
    )
    given = np.where(labels == 3, 999, labels)
    monkeypatch.setattr(accuracy, "log_probs", lambda *arguments: np.eye(1000)[given] - 1)
    result = accuracy.evaluate(opened)["splits"]["test"]
    # A confusion matrix would take 3,000 characters for each class.
    assert len(json.dumps(result)) < 150 * 1000
    assert (result["confusion"], result["commonest_mistakes"]) == (
        None,
        [[3, 999, np.sum(labels == 3)]],
    )
    rows = list(Accuracy.summary.details[0].rows(result))
    recalls = [0 if label == 3 else 100 for label in range(10)]
    assert [row["accuracy_percent"] for row in rows] == recalls + [None] * 990


@pytest.mark.parametrize(
    "words",
    [
        ["eval"],
        ["shift", "--shifts=noise:0"],
        ["attack", "--eps=0"],
        ["audit", "--eps=0", "--attacks=fgsm"],
    ],
)
def test_a_result_says_how_many_images_it_leaves_out(run, words, monkeypatch):
    monkeypatch.setattr(loading.LoadedRun, "seen", lambda self, name: 7)
    assert "7 other image(s) were left out" in cli(words[0], run, *words[1:]).out
    assert [result["seen"] for result in Run(run).results(words[0]).values()] == [7]


def test_captions_tell_all_classes_apart():
    names = ["猫", "狗", "bird", "a very long name, first", "a very long name, second"]
    assert pictures.class_captions(names) == [
        "class 0",
        "class 1",
        "bird",
        "3: a very long …",
        "4: a very long …",
    ]


def test_a_test_set_of_ones_own_is_matched_by_name_and_stored_beside_the_runs(
    run, digits, tmp_path
):
    images, labels, given = digits
    rows, own = np.isin(labels, (3, 8)), Run(run).result("eval_test")
    night = save(tmp_path / "night", images[rows], labels[rows])
    result = cli_json("eval", run, f"--data={night}")
    assert (
        result["confusion"]
        == confusion_matrix(labels[rows], given[rows], labels=range(10)).tolist()
    )
    assert (result["per_class"]["0"], result["label"]) == (None, "other data: night")
    assert Run(run).result("eval_test") == own
    assert len(Run(run).results("eval")) == 2

    np.savez(tmp_path / "sorted.npz", x=images[np.argsort(labels)], y=np.sort(labels))
    limited = cli_json("eval", run, f"--data={tmp_path / 'sorted.npz'}", "--limit=20")
    assert (limited["examples"], limited["seen"], all(limited["class_examples"])) == (20, 0, True)
    sample = cli_json("eval", run, f"--data={night}", "--sample=14")
    assert np.sum(sample["confusion"], axis=1)[[3, 8]] == pytest.approx(
        14 * np.bincount(labels[rows])[[3, 8]] / rows.sum(), abs=1
    )

    (night / "8").rename(night / "eight")
    assert "eight" in refusal("eval", run, f"--data={night}")


def test_a_run_that_has_met_no_data_does_not_take_ones_test_set_for_its_own(run, digits, tmp_path):
    np.savez(tmp_path / "night.npz", x=digits[0] // 2, y=digits[1])
    imported = Run(run)
    imported.set_status("imported", weights=imported.weights())
    info = dataclasses.replace(imported.data_info(), fingerprints={}, digest=None)
    imported.create(imported.config(), info, imported.environment())
    shutil.rmtree(run / "results")
    assert (
        cli_json("eval", run, f"--data={tmp_path / 'night.npz'}")["label"]
        == "other data: night.npz"
    )
    assert [result["other_data"] for result in Entry(imported, "run").results("eval").values()] == [
        True
    ]
    assert "label" not in cli_json("eval", run)


def test_a_changed_test_set_is_scored_again(run, digits, tmp_path):
    images, labels, given = digits
    opened, file = loading.open_run(run), tmp_path / "mine.npz"
    for y in (labels, (labels + 1) % 10):
        np.savez(file, x=images, y=y)
        assert Accuracy(file).run(opened)["accuracy"] == pytest.approx(np.mean(given == y))


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--data=nowhere"], "nowhere"),
        (["--data=.", "--config.data.path=other"], "no effect"),
        (["--config.data.path=other.npz"], "--data=PATH"),
        (["--limit=5", "--sample=5"], "not allowed"),
        (["--split=other"], "no split 'other'"),
    ],
)
def test_flags_that_cannot_be_followed(run, flags, why):
    assert why in refusal("eval", run, *flags)


def test_a_read_only_run_is_scored_and_printed(run, monkeypatch):
    def write(path, content, original=storage.write):
        with storage.writing(path):
            if path.is_relative_to(run):  # Permissions would not stop root.
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        original(path, content)

    monkeypatch.setattr(storage, "write", write)
    finished = cli("eval", run)
    assert (finished.code, "could not store" in finished.err) == (0, True)
    assert f"accuracy {Run(run).status()['result']['accuracy']:.2%}" in finished.out


def test_the_leading_classes(run, digits, tmp_path):
    image = digits[0][0]
    folder = save(tmp_path / "images", [image], ["any"]) / "any"
    probabilities = np.exp(sr_jax.load(run)(image / 255))
    (prediction,) = cli_json("predict", run, folder, "--top=3")["predictions"]
    assert [c["label"] for c in prediction["top"]] == [
        str(k) for k in np.argsort(-probabilities)[:3]
    ]
    assert [c["probability"] for c in prediction["top"]] == pytest.approx(
        np.sort(probabilities)[:-4:-1], rel=1e-4
    )
    assert prediction["top"][0].items() <= prediction.items()
    assert len(cli("predict", run, folder, "--top=99").out.split("\t")) == 21
    assert "top" not in cli_json("predict", run, folder)["predictions"][0]
    assert "no effect" in refusal("predict", run, folder, "--config.data.path=x")
