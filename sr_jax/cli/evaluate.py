"""The commands `eval`, `shift`, `predict` and `report`."""

import dataclasses
from argparse import ArgumentParser, Namespace
from typing import Any

from sr_jax.cli.command import Command, Json, Output, count, index
from sr_jax.config.fields import FIELDS
from sr_jax.errors import UserError
from sr_jax.runtime import console
from sr_jax.runtime.phrases import SELECTED_ON_TEST, absent_classes, percent

_MOST_CLASSES = 20
"""With more classes, the terminal shows only the least accurate ones, and no confusion matrix."""


def _image_flags(parser: ArgumentParser, default_split: str) -> None:
    parser.add_argument(
        "--data", metavar="PATH", help="labelled images of your own, with the run's classes"
    )
    parser.add_argument("--split", help=f"default: {default_split}")
    some = parser.add_mutually_exclusive_group()
    some.add_argument("--limit", type=count, metavar="N", help="use the first N images")
    some.add_argument(
        "--sample",
        type=count,
        metavar="N",
        help="use a seeded sample of N, in the classes' proportions",
    )


def _eval_flags(parser: ArgumentParser) -> None:
    _image_flags(parser, "the run's test splits")
    parser.add_argument(
        "--predictions",
        metavar="FILE.csv",
        help=(
            "write each image's prediction and probabilities. With a sweep's folder in place of "
            "a run, those of all its runs"
        ),
    )


def eval_(arguments: Namespace) -> Output:
    from sr_jax import loading
    from sr_jax.evaluation import accuracy
    from sr_jax.runs import SweepFolder

    if SweepFolder(arguments.run).named_runs().keys() - {""}:
        return _eval_sweep(arguments)
    opened = loading.open_run(arguments.run, arguments.changes, arguments.data, arguments.split)
    names = [arguments.split] if arguments.split else []
    result = accuracy.evaluate(
        opened,
        names,
        limit=arguments.limit,
        sample=arguments.sample,
        predictions=arguments.predictions,
    )
    lines = [describe_accuracies(result)]
    for name, of_split in result["splits"].items():
        heading = f"\n{name}:" if len(result["splits"]) > 1 else ""
        lines.append(f"{heading}\n{_describe_classes(of_split)}")
    return result, "\n".join(lines)


def _eval_sweep(arguments: Namespace) -> Output:
    from sr_jax.evaluation import predictions
    from sr_jax.report.collect import finished_runs

    if (
        not arguments.predictions
        or arguments.data
        or arguments.split
        or arguments.limit
        or arguments.sample
    ):
        raise UserError(
            f"{arguments.run} is not a run, but a folder of runs. For those, `eval` takes only "
            "--predictions=FILE.csv, and writes each test image's prediction. For their figures, "
            f"use `sr-jax report {arguments.run}`."
        )
    result = predictions.of_held_out(
        finished_runs(arguments.run), arguments.predictions, arguments.changes
    )
    return (
        result,
        f"{result['file']} has {result['rows']:,} predictions by {result['runs']} run(s).",
    )


def describe_accuracies(result: Json) -> str:
    """The figures of each split of an `eval` result."""
    lines = []
    for name, scores in result["splits"].items():
        lines.append(
            f"{name}{_label(scores)}: accuracy {scores['accuracy']:.2%} on {scores['examples']:,} "
            f"images, cross-entropy {scores['loss']:.4f}"
        )
        if scores["balanced_accuracy"] is not None:
            lines.append(_describe_metrics(scores))
        if scores["absent_classes"]:
            lines.append(absent_classes(scores["absent_classes"]))
        lines += describe_images(scores)
    if result["selected_on"] != "validation":
        lines.append(SELECTED_ON_TEST)
    return "\n".join(lines)


def _describe_metrics(result: Json) -> str:
    auc = "undefined for one class" if result["auc"] is None else f"{result['auc']:.4f}"
    interval = (
        f"95% interval {' to '.join(map(percent, result['interval']))}; "
        if result["interval"]
        else ""
    )
    return (
        f"  {interval}balanced accuracy {result['balanced_accuracy']:.2%}, macro F1 "
        f"{result['macro_f1']:.4f}, AUC {auc}, calibration error {result['calibration_error']:.4f}"
    )


def describe_images(result: Json) -> list[str]:
    """Lines about a result's images: that they are not independent, and that some were left out."""
    lines = []
    if result.get("groups"):
        lines.append(
            f"The images are of {result['groups']:,} independent groups or pictures, and "
            "intervals count those."
        )
    if result.get("seen"):
        lines.append(
            f"{result['seen']:,} other image(s) were left out, because the model was trained on "
            "them, or on their copies or groups."
        )
    return lines


def _describe_classes(result: Json) -> str:
    shares = [(" ".join(name.split()), share) for name, share in result["per_class"].items()]
    if len(shares) <= _MOST_CLASSES:
        rows = [
            [name, percent(share), *row]
            for (name, share), row in zip(shares, result["confusion"], strict=True)
        ]
        table = _table(["true class", "accuracy", *(name[:5] for name, _ in shares)], rows)
        return (
            f"{table}\nEach count is the number of the "
            "row's images that were given the column's class."
        )
    worst = sorted((share, name) for name, share in shares if share is not None)[:_MOST_CLASSES]
    table = _table(["true class", "accuracy"], [[name, percent(share)] for share, name in worst])
    return (
        f"{table}\nThese are the least accurate of "
        f"{len(shares):,} classes. --json gives all of them."
    )


def _shift_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--shifts",
        action="append",
        metavar="NAME[:SEVERITIES]",
        help=(
            "such as rotate:0,15,30; give it once for each of rotate, translate, scale, shear, "
            "affine, noise, blur and contrast (default: all, at their usual severities)"
        ),
    )
    parser.add_argument("--seed", type=index, default=0, help="the seed of the random shifts")
    _image_flags(parser, "test")


def _shift(arguments: Namespace) -> Output:
    from sr_jax import loading
    from sr_jax.evaluation import Shifts

    shifts = Shifts(
        arguments.shifts or Shifts.shifts,
        arguments.limit,
        arguments.sample,
        arguments.seed,
        arguments.split or "test",
    )
    result = shifts.run(
        loading.open_run(arguments.run, arguments.changes, arguments.data, arguments.split)
    )
    return result, _describe_shifts(result)


def _describe_shifts(result: Json) -> str:
    first = result["results"][0]
    measures = [
        key
        for key in ("pose_equivariance", "feature_equivariance")
        if any(r[key] is not None for r in result["results"])
    ]
    headers = [
        "shift",
        "severity",
        "accuracy",
        "95% interval",
        *(key.replace("_", " ") for key in measures),
    ]
    rows = [
        [
            r["shift"],
            f"{r['severity']:g}",
            percent(r["accuracy"]),
            " to ".join(map(percent, r["interval"])),
            *("" if r[key] is None else f"{r[key]:.2f}" for key in measures),
        ]
        for r in result["results"]
    ]
    warnings = [
        f"warning: {r['shift']} {r['severity']:g} gave NaN for {r['nan_outputs']} image(s). They "
        "count as wrong."
        for r in result["results"]
        if r["nan_outputs"]
    ]
    title = f"{first['split']}{_label(first)}: {first['examples']:,} images"
    return "\n".join([title, *describe_images(first), _table(headers, rows), *warnings])


def _label(result: Json) -> str:
    return f" ({result['label']})" if result.get("label") else ""


def _table(headers: list[str], rows: list[list[str]]) -> str:
    from tabulate import tabulate

    alignment = ["left", *["right"] * (len(headers) - 1)]
    return tabulate(rows, headers, "plain", disable_numparse=True, colalign=alignment)


def _predict_flags(parser: ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--top", type=count, metavar="K", help="give the K likeliest classes")
    parser.add_argument(
        "--predictions", metavar="FILE.csv", help="write each image's prediction and probabilities"
    )


def model_for_files(arguments: Namespace) -> Any:
    """The run's model. `data.pixel_max` may say what white is in the files that it is given."""
    from sr_jax import loading

    changes = dict(arguments.changes)
    if "data.pixel_max" not in changes:
        return loading.open_model(arguments.run, changes)
    white = FIELDS["data.pixel_max"].read("data.pixel_max", changes.pop("data.pixel_max"))
    return dataclasses.replace(loading.open_model(arguments.run, changes), pixel_max=white)


def predict(arguments: Namespace) -> Output:
    from sr_jax.evaluation import predictions

    result = predictions.predict(
        model_for_files(arguments), arguments.images, arguments.top, arguments.predictions
    )
    if arguments.predictions:
        return result, f"Classified {len(result['predictions']):,} image(s)."
    lines = []
    for prediction in result["predictions"]:
        cells = [prediction["file"]]
        for likely in prediction.get("top", [prediction]):
            cells += [likely["label"], f"{likely['probability']:.4f}"]
        lines.append("\t".join(map(console.cell, cells)))
    return result, "\n".join(lines)


def _report_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--out", metavar="FOLDER", help="where to write it (default: DIR/report)")


def report(arguments: Namespace) -> Output:
    from sr_jax.report import write_report
    from sr_jax.runs import pretrained

    result = write_report(pretrained.working_folder(arguments.folder), arguments.out)
    damage = (
        f" It lacks what {len(result['damaged'])} damaged file(s) held."
        if result["damaged"]
        else ""
    )
    return result, f"Wrote {result['report']} from {result['runs']} run(s).{damage}"


COMMANDS = (
    Command(
        "eval",
        "score a run's best checkpoint, on its own test set or on yours",
        "run",
        _eval_flags,
        eval_,
    ),
    Command(
        "shift",
        "accuracy and equivariance on rotated, noisy and other images",
        "run",
        _shift_flags,
        _shift,
    ),
    Command("predict", "classify image files", "model", _predict_flags, predict),
    Command(
        "report",
        "write DIR/report/index.html, with its tables and plots",
        "folder",
        _report_flags,
        report,
    ),
)
