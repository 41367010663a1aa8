"""The smallNORB study of docs/findings.md: the paper's table of errors on familiar and novel views,
with a control.

As in the authors' code, every run trains on all 25 training objects with a learning rate of 0.1.
The last epoch is reported, so no test image picks anything.
"""

import dataclasses

import numpy as np

from sr_jax import data
from sr_jax.evaluation import accuracy
from sr_jax.loading import LoadedRun
from sr_jax.runs import checkpoints
from sr_jax.runtime.devices import Devices
from sr_jax.sweep import Runs

HEADS = ("self", "conv", "avgpool", "uniform", "dynamic", "em")
SEEDS, KEEP_EVERY = 3, 10
CHECKS = ({"train.learning_rate": 0.01}, {"train.epochs": 200})
"""Changes that could explain why Conv is worse than in the paper: its next learning rate, and the
authors' epochs.
"""
SAMPLE = slice(None, None, 7)
"""The test images on which earlier epochs are scored.

Seven shares no factor with the layout of the test set.
"""


def _predictions(opened: LoadedRun, epoch: int, images: np.ndarray, devices: Devices) -> np.ndarray:
    state = checkpoints.restore(opened.run.checkpoints, epoch)
    model = dataclasses.replace(
        opened.model, variables={name: state[name] for name in opened.model.variables}
    )
    return accuracy.log_probs(model, images, devices).argmax(axis=1)


class ErrorsByView:
    """Counts the errors on each test object from each view, at the last epoch and at every tenth
    before it.

    It stores `epochs`, the `views` in the files' units, and `wrong` and `examples`, both [epochs,
    objects, views].
    """

    def result_names(self) -> list[str]:
        return ["errors_by_view"]

    def run(self, opened: LoadedRun, devices: Devices = None) -> None:
        table, (images, labels) = (
            data.open_source(opened.config, strict=False).read(),
            opened.split("test"),
        )
        column, is_test = (
            ("elevation", "azimuth").index(opened.config.data.viewpoints),
            table.splits == "test",
        )
        views, view = np.unique(table.views[is_test, column], return_inverse=True)
        objects, item = np.unique(table.groups[is_test], return_inverse=True)
        last = opened.config.train.epochs
        epochs = [*range(KEEP_EVERY, last, KEEP_EVERY), last]
        wrong, counted = np.zeros((2, len(epochs), len(objects), len(views)), np.int32)
        for index, epoch in enumerate(epochs):
            rows = slice(None) if epoch == last else SAMPLE
            is_wrong = _predictions(opened, epoch, images[rows], devices) != labels[rows]
            np.add.at(wrong[index], (item[rows], view[rows]), is_wrong)
            np.add.at(counted[index], (item[rows], view[rows]), 1)
        files = opened.result_files(self.result_names()[0], "test")
        files.write_arrays(
            {"epochs": np.array(epochs), "views": views, "wrong": wrong, "examples": counted}
        )
        files.write({"examples": len(labels)})


class PickedOnNovelViews:
    """What the authors' code would report: the epoch with the fewest errors on the novel views of
    the test set.

    Every epoch is scored on a sample of those views, and the best five on all of them.
    """

    def result_names(self) -> list[str]:
        return ["picked_on_novel_views"]

    def run(self, opened: LoadedRun, devices: Devices = None) -> None:
        def error(epoch: int, split: str, rows: slice = slice(None)) -> float:
            images, labels = opened.split(split).take(rows)
            return float(np.mean(_predictions(opened, epoch, images, devices) != labels))

        ranked = sorted(
            range(1, opened.config.train.epochs + 1),
            key=lambda epoch: error(epoch, "test_novel", SAMPLE),
        )
        novel, epoch = min((error(epoch, "test_novel"), epoch) for epoch in ranked[:5])
        figures = {
            "epoch": epoch,
            "novel_error": novel,
            "familiar_error": error(epoch, "test_familiar"),
        }
        figures["examples"] = len(opened.split("test_novel").labels)
        opened.result_files(self.result_names()[0], "test_novel").write(figures)


def get_sweep() -> list[Runs]:
    models = [
        {"model.head": head, "data.viewpoints": experiment, "train.keep_every": KEEP_EVERY}
        for experiment in ("elevation", "azimuth")
        for head in HEADS
    ]
    every_epoch = [{**model, "train.keep_every": 1} for model in models[:2]]
    checks = [{**models[1], **change} for change in CHECKS]
    return [
        Runs(["smallnorb_sr"], models, SEEDS, evaluations=[ErrorsByView()]),
        Runs(["smallnorb_sr"], every_epoch, evaluations=[PickedOnNovelViews()]),
        Runs(["smallnorb_sr"], checks, evaluations=[ErrorsByView()]),
    ]
