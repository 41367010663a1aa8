"""The training loop: it starts or resumes a run, and tests its best epoch."""

import copy
import dataclasses
import time
from collections.abc import Callable

import jax
import numpy as np

from sr_jax.config import Config
from sr_jax.errors import Diverged
from sr_jax.evaluation import accuracy
from sr_jax.learning import EpochMetrics, Task
from sr_jax.learning.task import HEALTHY
from sr_jax.runs import Run
from sr_jax.runtime import storage
from sr_jax.runtime.devices import Devices
from sr_jax.training import progress, start
from sr_jax.training.start import Training
from sr_jax.types import Json, PyTree


def train(
    config: Config,
    workdir: storage.PathLike,
    devices: Devices = None,
    on_epoch: Callable[[Json], object] | None = None,
) -> Json:
    """Trains, resumes, or reports a finished run.

    Args:
      config: from `sr_jax.config`.
      workdir: the run's folder.
      devices: by default, every device of every host, unless fewer accelerators of a single host
          would be as fast.
      on_epoch: is called with each new epoch's record, as `metrics.jsonl` holds it, on the first
          host.

    Returns:
      The test result of the best epoch: `accuracy`, `loss`, `best_epoch`, `validation_accuracy` and
          more.

    Raises:
      UserError: for a bad config, part or data, a folder in use, or a full disk.
      Diverged: when the loss stops being finite.
    """
    run = Run(workdir)
    config, group, finished = start.look_at(run, config, devices)
    if finished:
        return finished

    with start.training(run, config, group, may_use_fewer_devices=devices is None) as training:
        group, history = training.group, training.history
        for epoch in range(len(history) + 1, config.train.epochs + 1):
            record, state = _one_epoch(training, epoch)
            history.append(record)
            group.from_leader(training.journal.record_in_background, history, state)
            if on_epoch and group.is_leader:
                on_epoch(copy.deepcopy(record))
        return group.from_leader(_test, training)


def _one_epoch(training: Training, epoch: int) -> tuple[Json, PyTree]:
    """Trains and validates. Returns the epoch's record, and the state after it."""
    task, is_leader = training.task, training.group.is_leader
    started = time.perf_counter()
    with progress.watching(
        training.run, training.config, epoch, task.steps_per_epoch, is_leader
    ) as on_steps:
        metrics = training.trainer.epoch(epoch, on_steps)
    train_seconds = time.perf_counter() - started

    state, copies = training.trainer.checkpoint()
    measured = training.validator(copies)
    if not (measured.is_finite and _are_finite(state, metrics)):
        raise _diverged(task, epoch, state, metrics)

    record = _training_figures(task, epoch, metrics) | measured.figures
    record |= {"train_seconds": train_seconds, "seconds": time.perf_counter() - started}
    if is_leader:
        progress.report(record, training.config, measured.collapse)
    return record, state


def _test(training: Training) -> Json:
    """Scores the best epoch, and marks the run as finished."""
    record, variables = training.journal.best()
    model = dataclasses.replace(training.model, variables=jax.device_put(variables))
    result = accuracy.evaluate(training.with_model(model), devices=training.group.local)
    result["best_epoch"] = record["epoch"]
    result |= {
        key: value
        for key, value in record.items()
        if key.startswith(("validation_", "selected_by"))
    }
    result |= training.size
    training.run.set_status(
        "finished", result={key: value for key, value in result.items() if key != "workdir"}
    )
    return result


def _training_figures(task: Task, epoch: int, metrics: EpochMetrics) -> Json:
    steps = task.steps_per_epoch
    figures: Json = {
        "epoch": epoch,
        "step": epoch * steps,
        "train_loss": float(metrics.loss) / steps,
        "train_accuracy": float(metrics.accuracy) / steps,
        "learning_rate": float(task.optimizer.schedule(epoch * steps - 1)),
    }
    if metrics.sown:
        figures["losses"] = {name: float(total) / steps for name, total in metrics.sown.items()}
    return figures


def _are_finite(state: PyTree, metrics: EpochMetrics) -> bool:
    # Other states may hold infinities.
    moments = [state["optimizer"].get(name) for name in ("momentum", "square")]
    arrays = jax.tree.leaves((state["params"], state["batch_stats"], moments, metrics))
    return bool(metrics.bad_step == HEALTHY) and all(np.isfinite(x).all() for x in arrays)


def _diverged(task: Task, epoch: int, state: PyTree, metrics: EpochMetrics) -> Diverged:
    step = state["step"] if metrics.bad_step == HEALTHY else metrics.bad_step
    kept = (
        f"The checkpoint of epoch {epoch - 1} is kept." if epoch > 1 else "No epoch had finished."
    )
    return Diverged(
        f"Training diverged at step {step} (epoch {epoch}): the loss or a weight is not finite. "
        f"{kept} Try a train.learning_rate below {task.optimizer.schedule.peak:g}, in a new "
        "--workdir."
    )
