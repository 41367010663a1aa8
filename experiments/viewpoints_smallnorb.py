"""The paper's errors on familiar and novel views of smallNORB, with uniform routing as a control.

This is the smallNORB study of docs/findings.md. As in the authors' code, every run trains on all 25
training objects with a learning rate of 0.1. The last epoch is reported, so no test image picks
anything.
"""

import dataclasses

import numpy as np

from sr_jax import data
from sr_jax.evaluation import accuracy
from sr_jax.loading import LoadedRun
from sr_jax.runtime.devices import Devices
from sr_jax.sweep import Runs, study

HEADS = ("self", "conv", "avgpool", "uniform", "dynamic", "em")
KEEP_EVERY = 10
CHECKS = ({"train.learning_rate": 0.01}, {"train.epochs": 200})
"""What could explain why Conv is worse than in the paper: its next rate, or the authors' epochs."""
SAMPLE = slice(None, None, 7)
"""The test images on which earlier epochs are scored.

Seven shares no factor with the layout of the test set.
"""


def _predictions(opened: LoadedRun, epoch: int, images: np.ndarray, devices: Devices) -> np.ndarray:
    return accuracy.log_probs(opened.model_at(epoch), images, devices).argmax(axis=1)


@dataclasses.dataclass(frozen=True)
class ErrorsByView:
    """Counts the errors on each test object from each view, at every tenth epoch and the last.

    It stores `epochs`, the `views` in the files' units, and `wrong` and `examples`, which are both
    [epochs, objects, views].
    """

    def result_names(self) -> list[str]:
        return ["errors_by_view"]

    def run(self, opened: LoadedRun, devices: Devices = None) -> None:
        images, labels = opened.split("test")
        table = data.open_source(opened.config, strict=False).read()
        is_test = table.splits == "test"
        column = ("elevation", "azimuth").index(opened.config.data.viewpoints)
        views, view_of_image = np.unique(table.views[is_test, column], return_inverse=True)
        objects, object_of_image = np.unique(table.groups[is_test], return_inverse=True)

        last = opened.config.train.epochs
        epochs = [*range(KEEP_EVERY, last, KEEP_EVERY), last]
        wrong = np.zeros((len(epochs), len(objects), len(views)), np.int32)
        examples = np.zeros_like(wrong)
        for index, epoch in enumerate(epochs):
            rows = slice(None) if epoch == last else SAMPLE
            is_wrong = _predictions(opened, epoch, images[rows], devices) != labels[rows]
            cells = object_of_image[rows], view_of_image[rows]
            np.add.at(wrong[index], cells, is_wrong)
            np.add.at(examples[index], cells, 1)

        files = opened.result_files(self.result_names()[0], "test")
        files.write_arrays(
            {"epochs": np.array(epochs), "views": views, "wrong": wrong, "examples": examples}
        )
        files.write({"examples": len(labels)})


@dataclasses.dataclass(frozen=True)
class PickedOnNovelViews:
    """What the authors' code would report: the epoch with the fewest errors on novel test views.

    Every epoch is scored on a sample of those views, and the best five on all of them.
    """

    def result_names(self) -> list[str]:
        return ["picked_on_novel_views"]

    def run(self, opened: LoadedRun, devices: Devices = None) -> None:
        def error(epoch: int, split: str, rows: slice = slice(None)) -> float:
            images, labels = opened.split(split).take(rows)
            return float(np.mean(_predictions(opened, epoch, images, devices) != labels))

        epochs = range(1, opened.config.train.epochs + 1)
        ranked = sorted(epochs, key=lambda epoch: error(epoch, "test_novel", SAMPLE))
        novel_error, epoch = min((error(epoch, "test_novel"), epoch) for epoch in ranked[:5])
        figures = {
            "epoch": epoch,
            "novel_error": novel_error,
            "familiar_error": error(epoch, "test_familiar"),
            "examples": len(opened.split("test_novel").labels),
        }
        opened.result_files(self.result_names()[0], "test_novel").write(figures)


def _model(head: str, experiment: str) -> dict[str, object]:
    return {"model.head": head, "data.viewpoints": experiment, "train.keep_every": KEEP_EVERY}


def get_sweep() -> list[Runs]:
    models = [_model(head, experiment) for experiment in ("elevation", "azimuth") for head in HEADS]
    # A sweep trains a run only once, so each of these adds one seed to all twelve cells. A study
    # that is cut short then has a whole table.
    seed_by_seed = [
        Runs(["smallnorb_sr"], models, seeds, evaluations=[ErrorsByView()])
        for seeds in range(1, study.SEEDS + 1)
    ]
    every_epoch = [_model(head, "elevation") | {"train.keep_every": 1} for head in ("self", "conv")]
    checks = [_model("conv", "elevation") | change for change in CHECKS]
    return [
        *seed_by_seed,
        Runs(["smallnorb_sr"], checks, evaluations=[ErrorsByView()]),
        # These are two of the runs above. They come last, so that their `keep_every` counts.
        Runs(["smallnorb_sr"], every_epoch, evaluations=[PickedOnNovelViews()]),
    ]
