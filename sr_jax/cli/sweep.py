"""The commands `sweep`, `status` and `export`."""

import datetime
from argparse import ArgumentParser, Namespace

from sr_jax.cli.command import Command, Json, Output, count, typed, workdir_of
from sr_jax.errors import UserError
from sr_jax.runtime import console

_shard = typed(
    "I/N with I from 0 to N − 1",
    lambda t: tuple(map(int, t.split("/"))),
    lambda s: len(s) == 2 and 0 <= s[0] < s[1],
)


def _sweep_flags(parser: ArgumentParser) -> None:
    parser.add_argument("sweep", help="a sweep file, or a built-in one's name, such as smoke")
    parser.add_argument("--workdir", help="the sweep's folder (default: runs/SWEEP_NAME)")
    parser.add_argument(
        "--shard",
        type=_shard,
        default=(0, 1),
        metavar="I/N",
        help="split the sweep into N parts, and do part I, counted from 0",
    )
    parser.add_argument(
        "--only",
        metavar="PATTERN",
        help="do only the runs whose names contain one of these patterns, split by commas",
    )
    parser.add_argument("--seeds", type=count, help="use seeds 0 to N − 1")
    parser.add_argument("--limit", type=count, help="evaluate only the first N test images")
    parser.add_argument(
        "--runs-per-device",
        type=count,
        default=1,
        metavar="N",
        help="let N runs share each device at once",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="list the runs and their cost, and train nothing"
    )
    parser.add_argument(
        "--measure", action="store_true", help="with --dry-run, give the hours left on this machine"
    )


def sweep(arguments: Namespace) -> Output:
    from sr_jax.sweep.dry_run import dry_run
    from sr_jax.sweep.runner import run_sweep
    from sr_jax.sweep.sweep_file import SweepFlags, load_sweep

    if arguments.measure and not arguments.dry_run:
        raise UserError("--measure goes with --dry-run.")
    shard = slice(arguments.shard[0], None, arguments.shard[1])
    flags = SweepFlags(arguments.changes, arguments.only, arguments.seeds, arguments.limit)
    groups = load_sweep(arguments.sweep, flags)
    workdir = workdir_of(arguments, arguments.sweep)
    if arguments.dry_run:
        result = dry_run(groups, workdir, shard, arguments.measure)
        return result, _describe_dry_run(result)
    result = run_sweep(groups, workdir, shard, arguments.runs_per_device)
    return result, _describe_sweep(result)


def _describe_dry_run(result: Json) -> str:
    width = max((len(_named(run)) for run in result["runs"]), default=0)
    lines = [
        f"{_named(run):{width}}  {run['state']:10} {run['parameters']:>10,} parameters  "
        f"{run['train_flops']:8.2g} FLOP  {run['evaluations']} evaluation(s)"
        + (f"  {_duration(run['seconds_left'])} left" if run.get("seconds_left") else "")
        + _warning(run)
        for run in result["runs"]
    ]
    lines.append(f"{len(lines)} runs, {result['train_flops']:.2g} FLOP of training in all.")
    if "hours" in result:
        untimed = sum(run["seconds_left"] is None for run in result["runs"])
        lines += [
            f"The train steps that are left need about {result['hours']:,.2f} hours "
            f"({_duration(3600 * result['hours'])}) on this machine's {result['device_count']} "
            "device(s).",
            f"That leaves out {result['leaves_out']}."
            + f" It lacks {untimed} run(s) that were not timed." * bool(untimed),
        ]
    return "\n".join(lines)


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else str(datetime.timedelta(seconds=round(seconds)))


def _describe_sweep(result: Json) -> str:
    is_search = bool(result["searches"])
    lines = [f"{_named(run)}: {_outcome(run, is_search)}" for run in result["runs"]]
    for search in result["searches"]:
        picked = ", ".join(f"{field}={value}" for field, value in search["picked"].items())
        lines.append(" ".join([f"{_named(search)}: validation picked {picked}.", *search["edges"]]))
    finished = sum(run["state"] == "finished" for run in result["runs"])
    lines.append(
        f"{finished} of {len(result['runs'])} runs finished. Next: sr-jax report "
        f"{result['workdir']}"
    )
    return "\n".join(lines)


def _named(run: Json) -> str:
    return console.cell(f"{run['model_name']}: {run['name']}" if run["model_name"] else run["name"])


def _outcome(run: Json, is_search: bool) -> str:
    if run["state"] != "finished":
        return f"{run['state']}: {run['message']}"
    if is_search and run["validation_accuracy"] is not None:
        # The test accuracies of its trials would invite choosing among them.
        return f"{run['validation_accuracy']:.2%} on validation"
    return f"{run['accuracy']:.2%} on {run['examples']:,} images at the end of training"


def _warning(run: Json) -> str:
    return f" (warning: {run['warning']})" if "warning" in run else ""


def status(arguments: Namespace) -> Output:
    from sr_jax.runs.status import status as look_at

    result = look_at(arguments.folder)
    return result, _describe_status(result)


def _status_row(run: Json) -> list[str]:
    def figure(value: object, style: str) -> str:
        return format(value, style) if isinstance(value, int | float) else ""

    latest = run["latest"] or {}
    return [
        _named(run),
        run["state"],
        f"{run['epoch']}/{run['epochs']}" if run["epochs"] else "",
        figure(latest.get("train_loss"), ".4f"),
        figure(latest.get("validation_accuracy"), ".2%"),
        figure(run["accuracy"], ".2%"),
        _duration(run["seconds_left"]) + ("?" if run["is_guessed"] else ""),
    ]


def _describe_status(result: Json) -> str:
    from tabulate import tabulate

    runs = result["runs"]
    rows = [_status_row(run) for run in runs]
    headers = ["run", "state", "epoch", "loss", "validation", "test", "time left"]
    lines = [
        tabulate(
            rows, headers, "plain", disable_numparse=True, colalign=["left"] * 2 + ["right"] * 5
        )
    ]
    lines += [f"{run['name']}: {run['message']}" for run in runs if run["message"]]
    lines.append(
        ", ".join(f"{count} {state}" for state, count in result["counts"].items() if count) + "."
    )
    if result["seconds_left"] is None:
        lines.append("The time left is not known until an epoch has ended.")
    elif result["seconds_left"]:
        lines.append(
            f"About {_duration(result['seconds_left'])} of training is left, without the "
            "evaluations."
        )
    if any(run["is_guessed"] for run in runs):
        lines.append(
            "A time with ? is guessed from other models, because this one has not finished an "
            "epoch."
        )
    return "\n".join(lines)


def _export_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("target", metavar="NEW_DIR")
    parser.add_argument(
        "--no-weights", action="store_true", help="keep only what `report` and `sweep` read"
    )


def export(arguments: Namespace) -> Output:
    from sr_jax.runs import pretrained
    from sr_jax.runs.export import export as export_runs

    result = export_runs(
        pretrained.working_folder(arguments.folder), arguments.target, not arguments.no_weights
    )
    lines = [f"Exported {result['runs']} run(s) to {result['workdir']}."]
    if result["without_weights"]:
        lines.append(
            "These have no weights, because a checkpoint is missing or damaged: "
            f"{', '.join(result['without_weights'])}"
        )
    if result["damaged"]:
        lines.append(
            f"{len(result['damaged'])} file(s) could not be copied; the warnings name them."
        )
    return result, "\n".join(lines)


COMMANDS = (
    Command(
        "sweep",
        "train and evaluate many runs, side by side on the devices",
        "sweep",
        _sweep_flags,
        sweep,
    ),
    Command(
        "status",
        "show how far a run or a sweep has come, also while it works",
        "folder",
        lambda parser: parser.add_argument("folder", metavar="DIR"),
        status,
    ),
    Command(
        "export",
        "copy a run or a sweep to share it, without optimiser state, images or local paths",
        "folder",
        _export_flags,
        export,
    ),
)
