"""`train.class_weights`, and picking the best epoch by balanced accuracy."""

import dataclasses

import jax
import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.class_weight import compute_class_weight

import sr_jax
from sr_jax.building.defaults import resolve
from sr_jax.building.training_task import class_weights_of
from sr_jax.data import DataInfo, Examples
from sr_jax.learning import EpochMetrics, class_weights
from sr_jax.runs import Run, selection
from sr_jax.runtime.devices import AXIS
from tests.support import flags, refusal, tiny_config
from tests.training.support import task_of

LABELS = np.array([0, 0, 0, 0, 0, 1, 1, 2], np.int32)
CLASSES = ("a", "b", "c")


def test_balanced_weights_are_scikit_learns_and_only_ratios_matter():
    expected = compute_class_weight("balanced", classes=np.arange(3), y=LABELS)
    np.testing.assert_allclose(class_weights.normalised("balanced", CLASSES, LABELS), expected)
    np.testing.assert_allclose(
        class_weights.normalised(tuple(7 * expected), CLASSES, LABELS), expected
    )


@pytest.mark.parametrize("loss", ["cross_entropy", "margin"])
def test_the_loss_is_weighted_alike_however_the_batch_is_shared(loss):
    """`vmap` names the devices' axis as `pmap` does.

    Of two devices, the first gets only the common class.
    """
    changes = {"model.head": "avgpool", "model.implementation": "plain", "train.loss": loss}
    info = DataInfo((4, 4, 1), CLASSES, examples={"train": 8})
    task = task_of(
        resolve(tiny_config({**changes, "train.class_weights": "balanced"})), info, LABELS
    )
    # So that each image's loss is that of inference.
    task = dataclasses.replace(task, frozen=("backbone",))
    random = np.random.default_rng(0)
    images, state = random.integers(0, 256, (8, 4, 4, 1), np.uint8), jax.jit(task.first_state)(0)

    def step(devices):
        batch = Examples(images.reshape(devices, -1, 4, 4, 1), LABELS.reshape(devices, -1))
        mapped = jax.vmap(task.step, (None, None, None, 0), axis_name=AXIS)
        return jax.tree.map(lambda x: x[0], jax.jit(mapped)(state, EpochMetrics(), 0, batch))

    variables = {name: state[name] for name in ("params", "batch_stats")}
    each = task.loss(jax.jit(task.network.apply)(variables, images / np.float32(255)), LABELS, 0.0)
    expected = np.mean([np.mean(each[label == LABELS]) for label in range(3)])
    np.testing.assert_allclose([step(1)[1].loss, step(2)[1].loss], expected, rtol=1e-5)


def test_balanced_accuracy_picks_the_epoch_where_the_records_say_so():
    rows = [
        {"epoch": epoch, "validation_accuracy": accuracy, "validation_balanced_accuracy": balanced}
        for epoch, accuracy, balanced in [(1, 0.9, 0.5), (2, 0.8, 0.7)]
    ]
    assert selection.best_epoch(rows) == 1
    assert selection.best_epoch([{**row, "selected_by": "balanced_accuracy"} for row in rows]) == 2
    assert resolve(tiny_config()).train.select_by is None
    assert (
        resolve(
            tiny_config({"train.class_weights": "1,2", "train.select_by": "accuracy"})
        ).train.select_by
        == "accuracy"
    )


def test_a_run_with_class_weights_and_given_statistics(tmp_path):
    """Only the odd digits count, so the model learns to name no even one."""
    changes = {
        "train.class_weights": (0, 1) * 5,
        "model.head": "avgpool",
        "data.mean": 0.5,
        "data.std": 0.25,
    }
    config = tiny_config(changes)
    result = sr_jax.train(config, tmp_path)
    model, (images, labels) = sr_jax.load(tmp_path), sr_jax.data.load(config).splits["validation"]
    predictions = np.argmax(model(images / np.float32(255)), axis=1)
    assert set(predictions.tolist()) == {1, 3, 5, 7, 9}
    assert (model.network.mean, model.network.std) == ((0.5,), (0.25,))
    best = max(row["validation_balanced_accuracy"] for row in Run(tmp_path).metrics())
    assert best == pytest.approx(balanced_accuracy_score(labels, predictions))
    assert selection.merit(result)[0] == best != result["validation_accuracy"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train.class_weights": "1,2"}, "has 2 number(s), and the data has 10 classes"),
        ({"train.class_weights": "1,-2"}, "or a number from 0 up for each class"),
        ({"train.class_weights": "0,0"}, "or a number from 0 up for each class"),
        (
            {"train.select_by": "balanced_accuracy", "data.validation_fraction": 0},
            "would have no effect",
        ),
        ({"data.mean": "128"}, "a number from 0 to 1"),
        ({"data.std": "0.2,0.2,0.2"}, "the images have 1 channel(s)"),
    ],
)
def test_plan_refuses(changes, cause):
    assert cause in refusal("plan", "--config=digits_sr", *flags(changes))


def test_weights_can_be_given_by_name():
    info = DataInfo((4, 4, 1), ("0", "1", "10", "2"))
    config = tiny_config({"train.class_weights": "2:9,0:1,1:1,10:1"})
    weights = np.array(class_weights_of(config, info, np.arange(4)))
    np.testing.assert_allclose(weights / weights[0], [1, 1, 1, 9])
    with pytest.raises(sr_jax.UserError, match="eleven"):
        class_weights_of(tiny_config({"train.class_weights": "eleven:9"}), info)
