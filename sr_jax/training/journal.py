"""Writes a run's folder so that training can resume, no matter when the process is killed.

An epoch's metrics are written first, and its checkpoint last. So the latest whole checkpoint says
how far the run has come, and any metrics beyond it are dropped.
"""

import contextvars
import copy
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from sr_jax.config import Config
from sr_jax.data import seen
from sr_jax.data.loading import SplitData
from sr_jax.errors import UserError
from sr_jax.runs import checkpoints, code_digest, formats, pretrained, run_data
from sr_jax.runs.folder import Run, environment_of
from sr_jax.runs.selection import best_epoch
from sr_jax.runtime import console, parallel, storage
from sr_jax.training import tensorboard
from sr_jax.types import Json, PyTree

BUCKET_SECONDS = 60.0
"""A run in a bucket is stored at most this often, because that takes many requests and an epoch may
take a second.
"""


class Progress(NamedTuple):
    """The records of the finished epochs, and the state after the last of them, if there is one."""

    history: list[Json]
    state: PyTree | None


class Journal:
    """Writes a run whose lock is held. `confirm` is the function that the lock yielded."""

    def __init__(self, run: Run, config: Config, confirm: Callable[[], None]) -> None:
        self._run, self._config, self._confirm = run, config, confirm
        self._ties_by_loss = config.train.recipe != "paper"
        self._history: list[Json] = []
        self._stored_epochs = 0
        self._unstored: dict[int, PyTree] = {}
        self._available: set[int] = set()  # The epochs that are stored, or waiting to be.
        self._next_write = 0.0
        self._writing: Future[None] | None = None

    def begin(
        self,
        data: SplitData,
        devices: parallel.DeviceGroup,
        implementation: str | None = None,
        compiler_options: Json | None = None,
    ) -> Progress:
        """Creates the run, or finds where it stopped.

        Args:
          data: the run's splits. If the run has checkpoints, they must be the ones that it began
            with.
          devices, implementation, compiler_options: what it runs on, and what was chosen for that,
            to be recorded.
        """
        run, config = self._run, self._config
        progress = self._progress(data)
        code_digest.forget_stale_programs(config)
        before = run.readable_environment() if progress.history else {}
        if before:  # Keep the rule by which the checkpoints have been pruned so far.
            self._ties_by_loss = before.get("ties") == "validation_loss"
        if progress.history and (edited := run.edited_parts(config)):
            console.warn(
                f"the code of {', '.join(edited)} has changed since epoch {len(progress.history)} "
                "was trained."
            )
        initial = (
            before.get("initial_weights")
            if progress.history
            else pretrained.weights_of(config.train.init_from)
        )
        more = {
            "implementation": implementation,
            "compiler_options": compiler_options,
            "ties": "validation_loss" if self._ties_by_loss else "first",
            "code": code_digest.digests(config),
            "initial_weights": initial,
        }
        seen.write(run.path, data.seen)
        run.create(
            config,
            data.info,
            environment_of(devices) | {key: value for key, value in more.items() if value},
        )
        run.set_status("unfinished")
        self._history, self._stored_epochs = list(progress.history), len(progress.history)
        if progress.history:
            run.write_metrics(progress.history)
        self._available = set(checkpoints.epochs(run.checkpoints))
        checkpoints.prune(run.checkpoints, self._to_keep())
        return progress

    def record_in_background(self, history: list[Json], state: PyTree) -> None:
        """Starts to store the epoch that `history` ends with, from copies of both arguments.

        Call `wait` before anything else reads or writes the run, and before its lock is released.
        """
        self._finish_writing()
        self._history = copy.deepcopy(history)
        self._available.add(len(history))
        self._available = self._to_keep()
        states = {**self._unstored, len(history): jax.tree.map(np.array, state)}
        self._unstored = {
            epoch: state for epoch, state in states.items() if epoch in self._available
        }
        if time.monotonic() >= self._next_write:
            writer = ThreadPoolExecutor(1, "checkpoint")
            self._writing = writer.submit(contextvars.copy_context().run, lambda: self._write())
            writer.shutdown(wait=False)

    def wait(self) -> None:
        """Returns once the last epoch is stored, or raises the error that prevented that."""
        self._finish_writing()
        if self._unstored:
            self._write()

    def best_epoch(self, history: list[Json]) -> int:
        """The epoch to test: the best by the run's rule, of those that have a checkpoint."""
        self.wait()
        return self._best(history)

    def _best(self, history: list[Json]) -> int:
        return best_epoch(
            [row for row in history if row["epoch"] in self._available], self._ties_by_loss
        )

    def _to_keep(self) -> set[int]:
        if not self._history:
            return set()
        every = self._config.train.keep_every
        regular = {epoch for epoch in self._available if every and epoch % every == 0}
        return {len(self._history), self._best(self._history), *regular}

    def _finish_writing(self) -> None:
        if self._writing:
            # This waits. After an interruption here, the next call waits again.
            self._writing.exception()
            writing, self._writing = self._writing, None
            writing.result()

    def _write(self) -> None:
        run, history = self._run, self._history
        states, self._unstored = self._unstored, {}
        self._confirm()
        run.write_metrics(history)
        for record in history[self._stored_epochs :] if self._config.log.tensorboard else ():
            tensorboard.write_epoch(run.tensorboard, record)
        for epoch in sorted(states):
            checkpoints.save(run.checkpoints, epoch, states[epoch])
            run.write_metrics(history[:epoch], run.checkpoints / str(epoch))
        checkpoints.prune(run.checkpoints, self._available)
        self._stored_epochs = len(history)
        self._next_write = time.monotonic() + BUCKET_SECONDS * storage.is_remote(run.path)

    def _progress(self, data: SplitData) -> Progress:
        """Resumes from the latest complete checkpoint, and renames the damaged ones."""
        run, present = self._run, checkpoints.epochs(self._run.checkpoints)
        if not present:
            if len(formats.if_readable(run.metrics) or ()) > 1:
                console.warn(f"{run.checkpoints} has no checkpoint, so training starts again.")
            return Progress([], None)
        if 0 in present:
            raise UserError(f"{run.path} holds an imported checkpoint, which cannot be trained on.")
        run_data.require_same(run, data)
        done, state, errors = 0, None, {}
        for epoch in present:
            try:
                done, state = epoch, checkpoints.restore(run.checkpoints, epoch)
            except UserError as error:
                errors[epoch] = error
        if not done and (
            marked := [
                epoch for epoch in present if checkpoints.is_marked_whole(run.checkpoints, epoch)
            ]
        ):
            raise errors[marked[-1]]
        # It has only the best weights.
        is_export = state is not None and not {"optimizer", "step"} & set(state)
        history = run.history(self._config.train.epochs if is_export else done) if done else []
        for epoch, damage in errors.items():
            run.note_damage(damage)
            console.warn(
                "going on without it. It is kept as "
                f"{checkpoints.set_aside(run.checkpoints, epoch)}."
            )
        if history and (best := run.best_of(history)) not in present:
            console.warn(f"{run.checkpoints / str(best)} is missing. It was the best epoch so far.")
        return Progress(history, state)
