"""Completes one run of a sweep: trains it, evaluates it, and restores its damaged files."""

import contextlib
import functools
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from sr_jax import config as configs
from sr_jax.config import Config
from sr_jax.config.fields import FIELDS
from sr_jax.errors import Diverged, UserError
from sr_jax.evaluation import Evaluation
from sr_jax.runs import (
    checkpoints,
    code_digest,
    formats,
    loading,
    pretrained,
    result_files,
    unused_fields,
)
from sr_jax.runs.folder import Run
from sr_jax.runs.selection import balanced_figures
from sr_jax.runtime import console, parallel, storage
from sr_jax.training import loop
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

    def to_json(self) -> Json:
        """The run's entry in the output of `sweep --json`."""
        return {
            "name": self.name,
            "learning_rate": self.learning_rate,
            "state": self.state,
            **self.details,
        }


def complete(
    run: Run,
    config: Config,
    pretrained_name: str | None,
    evaluations: Sequence[Evaluation],
    device: parallel.Device,
) -> RunResult:
    """Trains a run unless it is finished, or copies the pretrained model.

    Then does its missing evaluations.
    """
    ended = functools.partial(RunResult, run.path.name, config.train.learning_rate)
    try:
        status, warning = run.status(), edited_code(run, config)
        # The same seed and code would diverge again.
        if status["state"] == "diverged" and not warning:
            return ended("diverged", status)
        if pretrained_name:
            result = pretrained.install(pretrained_name, run).status()["result"]
        else:
            result = storage.in_turn(run.path, lambda: loop.train(config, run.path, [device]))
        with contextlib.suppress(UserError):  # The folder may be read-only.
            _repair(run)
        # Training has checked that the data is the run's own. A pretrained model may be given any
        # data.
        is_data_known = not (pretrained_name and config.data.path)
        if missing := [
            e
            for e in evaluations
            if not (is_data_known and _is_done(run, config, e, result["weights"]))
        ]:
            opened = loading.open_run(run.path, _for_opening(config))
            opened.run.damage = run.damage
            for evaluation in missing:
                evaluation.run(opened, [device])
        figures = {
            key: result[key] for key in ("split", "examples", "accuracy", "validation_accuracy")
        }
        figures |= balanced_figures(result)
        if config.adversary.eps:
            best = (
                result if ROBUST_FIGURES[0] in result else run.metrics()[result["best_epoch"] - 1]
            )
            figures |= {key: best.get(key) for key in ROBUST_FIGURES}
        return ended("finished", (figures | warning) if status["state"] == "finished" else figures)
    except Diverged as error:
        console.warn(str(error))
        return ended("diverged", {"message": str(error)})
    except Exception as error:  # Whatever one run raises, the others must go on.
        is_plain = isinstance(error, UserError)
        message = (
            str(error) if is_plain else "".join(traceback.format_exception_only(error)).strip()
        )
        console.warn(f"failed: {message}")
        # The folder may be what failed, or may not be this run's.
        with contextlib.suppress(UserError), run.lock():
            if run.status()["state"] in ("unfinished", "failed"):
                run.set_status("failed", message=message, traceback=traceback.format_exc())
        return ended("failed", {"message": message})


def edited_code(run: Run, config: Config) -> Json:
    """A `warning` if the user's code has changed since the run was trained.

    Otherwise an empty dict.
    """
    if not (run.exists() and (edited := run.edited_parts(config))):
        return {}
    return {
        "warning": (
            f"trained before the code of {', '.join(edited)} changed; "
            "move the run away to train it again"
        )
    }


def _for_opening(config: Config) -> Json:
    """The fields of the sweep's config that say how to evaluate here."""
    return {
        name: value
        for name, value in configs.flatten(config).items()
        if FIELDS[name].neutral and not unused_fields.why_ignored_on_opening(name, config)
    }


def _is_done(run: Run, config: Config, evaluation: Evaluation, weights: str) -> bool:
    """Whether all the evaluation's results are stored and whole, and are of the run's own data and
    the present code.

    This needs neither the weights nor the data, so a sweep can go on from an export.
    """
    if getattr(evaluation, "reads_other_data", False):
        return False
    code = code_digest.network_digest(config) or None
    has_arrays = getattr(getattr(evaluation, "summary", None), "outcomes", None) is not None
    for name in evaluation.result_names():
        try:
            result, arrays = run.result(name), run.arrays(name)
        except UserError as error:
            run.note_damage(error)
            return False
        if not result or result.get("weights") != weights or result_files.differences(run, result):
            return False
        if has_arrays and arrays is None:
            return False
        if result.get("code") != code and ("code" in result or checkpoints.epochs(run.checkpoints)):
            return False
    return True


def _repair(run: Run) -> None:
    """Restores a finished run's test results from its status, and its metrics from its last
    checkpoint.
    """
    stored = run.results("")  # This also warns of every damaged result.
    for split, result in run.status()["result"]["splits"].items():
        if (name := f"eval_{split}") not in stored:
            run.write_result(name, result)
    last = max(checkpoints.epochs(run.checkpoints), default=0)
    is_whole = (metrics := formats.if_readable(run.metrics)) is not None and len(metrics) >= last
    if not is_whole and len(history := run.history(last)) == run.config().train.epochs:
        run.write_metrics(history)
