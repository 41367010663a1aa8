"""Run folders with made-up figures, so that a report's right values are known and nothing is
trained.
"""

import csv
import dataclasses
import json

import numpy as np
import scipy.special

from sr_jax import config
from sr_jax.building.defaults import resolve
from sr_jax.data import DataInfo
from sr_jax.evaluation import metrics
from sr_jax.report import pairs, tables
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
_DESCRIPTION = (
    "split",
    "fingerprint",
    "weights",
    "dtype",
    "precision",
    "official_data",
    "selected_on",
    "examples",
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


def with_learning_curve(run):
    """Gives a run two epochs, which a plot needs."""
    epochs = [{"epoch": n, "train_loss": 1 / n, "validation_accuracy": 0.5} for n in (1, 2)]
    run.write_metrics(epochs)
    return run


def as_an_earlier_release(run):
    """Gives a run the config.json of format 1, which names no release."""
    file = run.path / "config.json"
    values = json.loads(file.read_text())
    del values["release"]
    file.write_text(json.dumps(values | {"format_version": 1}))


def store(run, name, **values):
    """A result of the run's own weights and data, unless `values` say otherwise."""
    score = run.status()["result"]["splits"]["test"]
    run.write_result(name, {key: score[key] for key in _DESCRIPTION} | values)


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
        "nan_gradients": 0,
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


def audited(run, robust, name="audit", eps=8 / 255, **values):
    """An audit that leaves the first `robust` of 20 correctly classified images correct."""
    settings = {"attacks": ["pgd"], "seed": 0, "restarts": 1, "queries": 5000}
    figures = {
        "clean_accuracy": 1.0,
        "robust_accuracy": robust / 20,
        "interval": [0, 1],
        "warnings": [],
    }
    attacks = {"attacks": {"pgd": robust / 20}, "transfer_weights": None}
    store(run, name, eps=eps, settings=settings, **figures, **{**attacks, **values})
    run.write_arrays(name, {"correct": np.ones(20, bool), "robust": np.arange(20) < robust})


def variants(folder):
    return collect(SweepFolder(folder))[1]


def attack_pairs(folder):
    rows = pairs.pairs(variants(folder)).rows
    return [row for row in rows if row["attack"] != pairs.NO_ATTACK]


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


def scored(path, log_probs, labels, changes=None, clusters=None, name=None, **info):
    """A finished run that gave these outputs on its test images, stored as `eval` stores them."""
    labels = np.asarray(labels)
    clusters = np.arange(len(labels)) if clusters is None else clusters
    figures = metrics.of_outputs(log_probs, labels, info.get("classes", INFO.classes), clusters)
    examples = {**INFO.examples, "test": len(labels)}
    run = finished(path, figures["accuracy"], changes, path.name, examples=examples, **info)
    groups = len(set(clusters)) if run.config().data.groups else None
    store(run, "eval_test", **figures, groups=groups)
    arrays = {
        "labels": labels,
        "predictions": log_probs.argmax(axis=1),
        "clusters": clusters,
        "log_probs": log_probs,
        "roc": metrics.roc_curves(log_probs, labels),
    }
    run.write_arrays("eval_test", arrays)
    if name:
        run.write_model_name(name)
    return run


def answers(predictions, classes=2):
    """Log-probabilities that give these predictions."""
    return scipy.special.log_softmax(np.eye(classes)[predictions], axis=1)
