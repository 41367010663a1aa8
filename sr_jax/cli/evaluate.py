"""The commands `eval`, `shift`, `predict` and `report`."""

from argparse import ArgumentParser, Namespace

from sr_jax.cli.command import Command, Json, Output, count, index
from sr_jax.runtime.wording import SELECTED_ON_TEST, percent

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
        "--predictions", metavar="FILE.csv", help="write each image's prediction and probabilities"
    )


def eval_(arguments: Namespace) -> Output:
    from sr_jax.evaluation import accuracy
    from sr_jax.runs import loading

    opened = loading.open_run(arguments.run, arguments.changes, arguments.data, arguments.split)
    names = [arguments.split] if arguments.split else []
    result = accuracy.evaluate(
        opened,
        names,
        limit=arguments.limit,
        sample=arguments.sample,
        predictions=arguments.predictions,
    )
    several = len(result["splits"]) > 1
    classes = [
        f"\n{name}:" * several + f"\n{_describe_classes(r)}" for name, r in result["splits"].items()
    ]
    return result, "\n".join([describe_accuracies(result), *classes])


def describe_accuracies(result: Json) -> str:
    """The figures of each split of an `eval` result."""
    lines = []
    for name, r in result["splits"].items():
        figures = (
            f"accuracy {r['accuracy']:.2%} on "
            f"{r['examples']:,} images, cross-entropy {r['loss']:.4f}"
        )
        lines += [f"{name}{_label(r)}: {figures}", *_describe_metrics(r), *describe_seen(r)]
    return "\n".join(lines + ([SELECTED_ON_TEST] if result["selected_on"] != "validation" else []))


def _describe_metrics(result: Json) -> list[str]:
    """A line, unless an earlier release stored the result."""
    if "auc" not in result:
        return []
    auc = "undefined for one class" if result["auc"] is None else f"{result['auc']:.4f}"
    return [
        f"  balanced accuracy {result['balanced_accuracy']:.2%}, macro F1 "
        f"{result['macro_f1']:.4f}, AUC {auc}, calibration error {result['calibration_error']:.4f}"
    ]


def describe_seen(result: Json) -> list[str]:
    """A line about the images that a result leaves out, if there are any."""
    seen = result.get("seen")
    return (
        [f"{seen:,} other image(s) were left out, because the model was trained on them."]
        if seen
        else []
    )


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
        help="such as rotate:0,15,30; give it once for each of rotate, translate, scale, shear, affine, noise, blur "
        "and contrast (default: all, at their usual severities)",
    )
    parser.add_argument("--seed", type=index, default=0, help="the seed of the random shifts")
    _image_flags(parser, "test")


def _shift(arguments: Namespace) -> Output:
    from sr_jax.evaluation import Shifts
    from sr_jax.runs import loading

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
    return "\n".join([title, *describe_seen(first), _table(headers, rows), *warnings])


def _label(result: Json) -> str:
    return f" ({result['label']})" if result.get("label") else ""


def _table(headers: list[str], rows: list[list[str]]) -> str:
    from tabulate import tabulate

    alignment = ["left", *["right"] * (len(headers) - 1)]
    return tabulate(rows, headers, "plain", disable_numparse=True, colalign=alignment)


def _predict_flags(parser: ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--top", type=count, metavar="K", help="give the K likeliest classes")


def predict(arguments: Namespace) -> Output:
    from sr_jax.evaluation import accuracy
    from sr_jax.runs import loading

    model = loading.open_model(arguments.run, arguments.changes)
    result = {"predictions": accuracy.predict(model, arguments.images, arguments.top)}
    return result, _describe_predictions(result)


def _describe_predictions(result: Json) -> str:
    return "\n".join(
        p["file"] + "".join(f"\t{c['label']}\t{c['probability']:.4f}" for c in p.get("top", [p]))
        for p in result["predictions"]
    )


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
    Command("predict", "classify image files", "run", _predict_flags, predict),
    Command(
        "report",
        "write DIR/report/index.html, with its tables and plots",
        "folder",
        _report_flags,
        report,
    ),
)
