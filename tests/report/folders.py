"""Run folders with made-up figures, so that a report's right values are known and nothing is
trained.
"""

import csv
import dataclasses

import numpy as np

from sr_jax import config
from sr_jax.building.defaults import resolve
from sr_jax.data import DataInfo
from sr_jax.report import tables
from sr_jax.report.collect import collect
from sr_jax.runs import Run, SweepFolder

INFO = DataInfo(
    (8, 8, 1),
    ("a", "b"),
    (0.5,),
    (0.25,),
    examples={"train": 72, "validation": 8, "test": 20},
    fingerprints={"train": "tr", "validation": "va", "test": "te"},
    digest="d0",
)


def finished(
    path, accuracy=0.5, changes=None, weights=None, environment=None, base="digits_sr", **info
):
    """A finished run.

    `changes` are made after the config is resolved, so they may name code that does not exist.
    """
    run, info = Run(path), dataclasses.replace(INFO, **info)
    values = config.with_values(resolve(config.load(base)), changes or {})
    run.create(values, info, {"device_count": 1, "device_kind": "cpu", **(environment or {})})
    validation = accuracy if "validation" in info.examples else None
    run.write_metrics([{"epoch": 1, "train_loss": 1 - accuracy, "validation_accuracy": validation}])
    score = {
        "split": "test",
        "fingerprint": info.fingerprints["test"],
        "weights": weights or f"w{values.seed}{accuracy}",
        "dtype": "float32",
        "precision": "default",
        "official_data": info.official,
        "selected_on": "validation",
        "examples": info.examples["test"],
        "accuracy": accuracy,
        "loss": 1.0,
    }
    more = {
        "best_epoch": 1,
        "validation_accuracy": validation,
        "parameters": 1234,
        "flops_per_image": 56789,
    }
    run.set_status("finished", result={**score, "splits": {"test": score}, **more})
    return run


def store(run, name, **values):
    """A result of the run's own weights and data, unless `values` say otherwise."""
    score = run.status()["result"]["splits"]["test"]
    run.write_result(
        name, {**{key: score[key] for key in score if key not in ("accuracy", "loss")}, **values}
    )


def attacked(run, fooled, name="attack_fgsm", **values):
    """An attack that fools the model on the first `fooled` test images, all of which it classified
    correctly.
    """
    settings = {
        "attack": "fgsm",
        "targeted": False,
        "protocol": "corrected",
        "eps": 0.1,
        "limit": None,
    }
    count = run.data_info().examples["test"]
    store(
        run,
        name,
        **settings,
        attacked=count,
        succeeded=fooled,
        success_rate=fooled / count,
        **values,
    )
    run.write_arrays(
        name, {"attacked": np.ones(count, bool), "succeeded": np.arange(count) < fooled}
    )


def audited(run, robust, name="audit", **values):
    """An audit that leaves the first `robust` of 20 correctly classified images correct."""
    settings = {"attacks": ["pgd"], "seed": 0, "restarts": 1, "queries": 5000}
    figures = {
        "clean_accuracy": 1.0,
        "robust_accuracy": robust / 20,
        "interval": [0, 1],
        "warnings": [],
    }
    attacks = {"attacks": {"pgd": robust / 20}, "transfer_weights": None}
    store(run, name, eps=8 / 255, settings=settings, **figures, **{**attacks, **values})
    run.write_arrays(name, {"correct": np.ones(20, bool), "robust": np.arange(20) < robust})


def variants(folder):
    return collect(SweepFolder(folder))[1]


def errors(folder):
    """(data, detail, mean error, seeds) of each row."""
    rows = tables.errors(variants(folder)).rows
    return [
        (row["data"], row["detail"], round(row["error_percent"].mean, 6), row["seeds"])
        for row in rows
    ]


def table(folder, name):
    with (folder / f"report/{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))
