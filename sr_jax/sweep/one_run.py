"""Completes one run of a sweep: trains it, evaluates it, and restores its damaged files."""

import contextlib
import functools
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from sr_jax import config as configs
from sr_jax.building import code_digest, unused_fields
from sr_jax.config import Config
from sr_jax.config.fields import FIELDS
from sr_jax.errors import Diverged, RunBusy, UserError
from sr_jax.evaluation import Evaluation
from sr_jax.loading import open_run
from sr_jax.runs import Run, checkpoints, code_record, pretrained, result_files
from sr_jax.runs.damage import if_readable
from sr_jax.runs.selection import balanced_figures
from sr_jax.runtime import console, locks
from sr_jax.runtime.devices import Device
from sr_jax.sweep.run_groups import Group
from sr_jax.training import loop, start
from sr_jax.types import Json

ROBUST_FIGURES = ("validation_robust_accuracy", "validation_robust_loss")


class RunResult(NamedTuple):
    """How a run ended: `finished`, `diverged` or `failed`.

    `details` has its figures, or a `message`.
    """

    name: str
    learning_rate: float
    state: str
    details: Json
    model_name: str | None = None

    def to_json(self) -> Json:
        """The run's entry in the output of `sweep --json`."""
        entry = self._asdict()
        details = entry.pop("details")
        return entry | details


def complete(
    run: Run, config: Config, group: Group, evaluations: Sequence[Evaluation], device: Device
) -> RunResult:
    """Trains a run, or copies the pretrained model, and then does its missing evaluations."""
    ended = functools.partial(
        RunResult, run.path.name, config.train.learning_rate, model_name=group.model_name
    )
    try:
        if group.model_name:
            with contextlib.suppress(UserError):  # The folder may be read-only.
                run.write_model_name(group.model_name)
        status = run.status()
        # With the same seed and code, it would diverge again.
        if status["state"] == "diverged" and not start.edited_parts(run, config):
            return ended("diverged", status)
        if group.pretrained:
            result = pretrained.install(group.pretrained, run).status()["result"]
        else:
            result = locks.in_turn(run.path, lambda: loop.train(config, run.path, [device]))
        with contextlib.suppress(UserError):
            _repair(run)
        missing = _missing(run, config, group, evaluations)
        if missing:
            locks.in_turn(run.path, lambda: _evaluate(run, config, missing, device))
        return ended("finished", _figures(run, config, result))
    except Diverged as error:
        console.warn(str(error))
        return ended("diverged", {"message": str(error)})
    except Exception as error:
        # Whatever one run raises, the others must go on.
        return ended("failed", {"message": _record_failure(run, error)})


def _missing(
    run: Run, config: Config, group: Group, evaluations: Sequence[Evaluation]
) -> list[Evaluation]:
    """The evaluations that may have something left to measure."""
    # Training has checked that the data is the run's own, but a pretrained model may be given any.
    if group.pretrained and config.data.path:
        return list(evaluations)
    return [evaluation for evaluation in evaluations if not _is_done(run, config, evaluation)]


def _evaluate(run: Run, config: Config, evaluations: Sequence[Evaluation], device: Device) -> None:
    """Holds the run's lock meanwhile, which shows `sr-jax status` that the run is at work."""
    how_to_open = {
        field: value
        for field, value in configs.flatten(config).items()
        if FIELDS[field].neutral and not unused_fields.why_ignored_on_opening(field, config)
    }
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(run.lock())
        except RunBusy:
            raise
        except UserError:
            # The folder is read-only, and its results are given without being stored.
            pass
        opened = open_run(run.path, how_to_open)
        opened.run.damage = run.damage
        for evaluation in evaluations:
            evaluation.run(opened, [device])


def _figures(run: Run, config: Config, result: Json) -> Json:
    figures = {key: result[key] for key in ("split", "examples", "accuracy", "validation_accuracy")}
    if config.adversary.eps:
        best = result if ROBUST_FIGURES[0] in result else run.metrics()[result["best_epoch"] - 1]
        figures |= {key: best.get(key) for key in ROBUST_FIGURES}
    return figures | balanced_figures(result)


def _record_failure(run: Run, error: Exception) -> str:
    if isinstance(error, UserError):
        message = str(error)
    else:
        message = "".join(traceback.format_exception_only(error)).strip()
    console.warn(f"failed: {message}")
    # The folder may be what failed, or may not be this run's.
    with contextlib.suppress(UserError), run.lock():
        if run.status()["state"] in ("unfinished", "failed"):
            run.set_status("failed", message=message, traceback=traceback.format_exc())
    return message


def _is_done(run: Run, config: Config, evaluation: Evaluation) -> bool:
    """Whether all the evaluation's results are stored, whole, and of the run's data and code.

    This needs neither the weights nor the data, so a sweep can go on from an export.
    """
    if getattr(evaluation, "reads_other_data", False):
        return False
    trained = code_record.of_network(run.trained_code())
    now = code_digest.of_network(config, run.data_info())
    if not code_record.are_comparable(trained, now) and checkpoints.epochs(run.checkpoints):
        return False  # Opening the run will tell whether its code is the same.
    summary = getattr(evaluation, "summary", None)
    needs_arrays = getattr(summary, "outcomes", None) is not None
    with run.skipping_damage():
        for name in evaluation.result_names():
            result = run.result(name)
            arrays = run.arrays(name)
            if not result or result.get("weights") != run.weights():
                return False
            if result_files.differences(run, result):
                return False
            if needs_arrays and arrays is None:
                return False
        return True
    # Only a damaged file leads here.
    return False


def _repair(run: Run) -> None:
    """Restores a finished run's results from its status, and its metrics from its checkpoint."""
    stored = run.results("")  # This also warns of every damaged result.
    for split, result in run.status()["result"]["splits"].items():
        if f"eval_{split}" not in stored:
            run.write_result(f"eval_{split}", result)
    last = max(checkpoints.epochs(run.checkpoints), default=0)
    metrics = if_readable(run.metrics)
    if metrics is None or len(metrics) < last:
        history = run.history(last)
        if len(history) == run.config().train.epochs:
            run.write_metrics(history)
