"""Writes a run's folder so that training can resume, no matter when the process is killed.

An epoch's metrics are written first, and its checkpoint last. So the latest whole checkpoint says
how far the run has come, and any metrics beyond it are dropped.
"""

import contextlib
import contextvars
import copy
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from sr_jax.building import run_data
from sr_jax.config import Config
from sr_jax.data.split_data import SplitData
from sr_jax.errors import Diverged, UserError
from sr_jax.models.classifier import variables_of
from sr_jax.runs import Run, checkpoints, pretrained
from sr_jax.runs.conventions import CURRENT
from sr_jax.runs.damage import if_readable
from sr_jax.runs.environment import environment_of
from sr_jax.runs.selection import best_epoch
from sr_jax.runtime import console, storage
from sr_jax.runtime.devices import DeviceGroup
from sr_jax.training import tensorboard
from sr_jax.types import Json, PyTree

BUCKET_SECONDS = 60.0
"""A run in a bucket is stored at most this often.

Storing takes many requests, and an epoch may take only a second.
"""


@contextlib.contextmanager
def open_journal(run: Run, config: Config, group: DeviceGroup) -> Iterator["Journal"]:
    """The run's journal, while the leader holds its lock.

    However training ends, the last write is finished first.
    """
    journal = Journal(run, config)
    with contextlib.ExitStack() as held:

        def take_lock() -> None:
            journal.confirm_lock = held.enter_context(run.lock())

        group.from_leader(take_lock)
        try:
            try:
                yield journal
            finally:
                journal.wait()
        except Diverged as error:
            if group.is_leader:
                run.set_status("diverged", message=str(error))
            raise


class Journal:
    """Writes a run whose lock is held.

    Attributes:
      confirm_lock: the function that the lock yielded.
    """

    def __init__(self, run: Run, config: Config) -> None:
        self.confirm_lock: Callable[[], None] = lambda: None
        self._run = run
        self._config = config
        self._environment: Json = {}
        self._history: list[Json] = []
        self._stored_epochs = 0
        self._unstored: dict[int, PyTree] = {}
        self._available: set[int] = set()  # The epochs that are stored, or waiting to be.
        self._next_write = 0.0
        self._writing: Future[None] | None = None

    def begin(
        self, data: SplitData, devices: DeviceGroup, recorded: Json
    ) -> tuple[list[Json], PyTree | None]:
        """Creates the run, or finds where it stopped.

        Args:
          data: the run's splits. If the run has checkpoints, they must be the ones that it began
              with.
          devices: what it runs on.
          recorded: more entries for environment.json. Empty ones are left out.

        Returns:
          The records of the finished epochs, and the state after the last of them, if there is one.
        """
        run, config = self._run, self._config
        conventions = run.conventions() if run.has_begun() else CURRENT
        history, state = self._stored_progress(data)
        environment = environment_of(devices) | recorded
        environment["ties"] = "first" if config.train.recipe == "paper" else "validation_loss"
        if history:  # What the run recorded as it began still holds.
            before = run.readable_environment()
            environment |= {
                key: before[key]
                for key in ("ties", "initial_weights", "before_training")
                if key in before
            }
        else:
            environment["initial_weights"] = pretrained.weights_of(config.train.init_from)
        self._environment = {key: value for key, value in environment.items() if value}

        run.write_trained_images(data.trained)
        run.create(config, data.info, self._environment, conventions=conventions)
        run.set_status("unfinished")
        if history:
            run.write_metrics(history)
        self._history, self._stored_epochs = list(history), len(history)
        self._available = set(checkpoints.epochs(run.checkpoints))
        self._available = self._to_keep()
        checkpoints.prune(run.checkpoints, self._available)
        return history, state

    def record_start(self, figures: Json | None, state: PyTree) -> None:
        """Stores the initial weights as epoch 0, so that they compete with the later epochs.

        That takes their validation `figures`.
        """
        if not figures or figures["validation_accuracy"] is None:
            return
        self._environment["before_training"] = {"epoch": 0, **figures}
        self._run.create(
            self._config,
            self._run.data_info(),
            self._environment,
            conventions=self._run.conventions(),
        )
        checkpoints.save(self._run.checkpoints, 0, variables_of(state))
        self._available.add(0)

    def record_in_background(self, history: list[Json], state: PyTree) -> None:
        """Starts to store the epoch that `history` ends with, from copies of both arguments.

        Call `wait` before anything else reads or writes the run, and before its lock is released.
        """
        self._finish_writing()
        epoch = len(history)
        self._history = copy.deepcopy(history)
        self._available.add(epoch)
        self._available = self._to_keep()
        self._unstored[epoch] = jax.tree.map(np.array, state)
        self._unstored = {
            epoch: state for epoch, state in self._unstored.items() if epoch in self._available
        }
        if time.monotonic() >= self._next_write:
            writer = ThreadPoolExecutor(1, "checkpoint")
            # The context has the prefix of this run's messages, and its lease in a bucket.
            self._writing = writer.submit(contextvars.copy_context().run, self._write)
            writer.shutdown(wait=False)

    def wait(self) -> None:
        """Returns once the last epoch is stored, or raises the error that prevented that."""
        self._finish_writing()
        if self._unstored:
            self._write()

    def best(self) -> tuple[Json, PyTree]:
        """The record and the variables of the best epoch that has a checkpoint."""
        self.wait()
        record = self._best_record()
        if record["epoch"] == 0:
            console.say(
                "No epoch was better on validation than the weights that the run started from, "
                "so those are kept."
            )
        return record, variables_of(checkpoints.restore(self._run.checkpoints, record["epoch"]))

    def _best_record(self) -> Json:
        # Epoch 0 comes last, so that it loses a tie.
        records = [*self._history, self._environment.get("before_training")]
        by_epoch = {
            record["epoch"]: record
            for record in records
            if record and record["epoch"] in self._available
        }
        ties_by_loss = self._environment["ties"] == "validation_loss"
        return by_epoch[best_epoch(list(by_epoch.values()), ties_by_loss)]

    def _to_keep(self) -> set[int]:
        if not self._history:
            return set()
        every = self._config.train.keep_every
        regular = {epoch for epoch in self._available if every and epoch % every == 0}
        return self._available & {len(self._history), self._best_record()["epoch"], *regular}

    def _finish_writing(self) -> None:
        if self._writing:
            # This waits. After an interruption here, the next call waits again.
            self._writing.exception()
            writing, self._writing = self._writing, None
            writing.result()

    def _write(self) -> None:
        run, history = self._run, self._history
        states, self._unstored = self._unstored, {}
        self.confirm_lock()
        run.write_metrics(history)
        if self._config.log.tensorboard:
            for record in history[self._stored_epochs :]:
                tensorboard.write_epoch(run.tensorboard, record)
        for epoch in sorted(states):
            checkpoints.save(run.checkpoints, epoch, states[epoch])
            run.write_metrics(history[:epoch], run.checkpoints / str(epoch))
        checkpoints.prune(run.checkpoints, self._available)
        self._stored_epochs = len(history)
        if storage.is_remote(run.path):
            self._next_write = time.monotonic() + BUCKET_SECONDS

    def _stored_progress(self, data: SplitData) -> tuple[list[Json], PyTree | None]:
        """Resumes from the latest complete checkpoint, and renames the damaged ones."""
        run = self._run
        present = [epoch for epoch in checkpoints.epochs(run.checkpoints) if epoch > 0]
        if not present:
            if len(if_readable(run.metrics) or ()) > 1:
                console.warn(f"{run.checkpoints} has no checkpoint, so training starts again.")
            return [], None
        run_data.require_same(run, data)

        done, state, errors = 0, None, {}
        for epoch in present:
            try:
                done, state = epoch, checkpoints.restore(run.checkpoints, epoch)
            except UserError as error:
                errors[epoch] = error
        # An upload that never ended cost nothing. But if a checkpoint once was whole, starting
        # again would lose work.
        once_whole = [
            epoch for epoch in errors if checkpoints.is_marked_whole(run.checkpoints, epoch)
        ]
        if state is None and once_whole:
            raise errors[once_whole[-1]]

        history = []
        if state is not None:
            # It has only the best weights, of a run that had finished.
            is_export = "step" not in state
            history = run.history(self._config.train.epochs if is_export else done)
        for epoch, damage in errors.items():
            run.note_damage(damage)
            console.warn(
                "going on without it. It is kept as "
                f"{checkpoints.set_aside(run.checkpoints, epoch)}."
            )
        self._warn_if_best_is_missing(history, present)
        return history, state

    def _warn_if_best_is_missing(self, history: list[Json], present: list[int]) -> None:
        environment = self._run.readable_environment()
        if not history or 0 in checkpoints.epochs(self._run.checkpoints):
            return
        best = best_epoch(history, ties_by_loss=environment.get("ties") == "validation_loss")
        if best not in present:
            console.warn(
                f"{self._run.checkpoints / str(best)} is missing. It was the best epoch so far."
            )
