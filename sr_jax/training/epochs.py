"""Runs epochs on a group of devices, without the host waiting on each step."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sr_jax.config.parts import hashable
from sr_jax.data import Examples
from sr_jax.data.splits import epoch_order
from sr_jax.kernels import platforms
from sr_jax.runs.best_weights import variables_of
from sr_jax.runtime import parallel
from sr_jax.training.optimizer import Optimizer, Schedule
from sr_jax.training.step import HEALTHY, EpochMetrics, Task
from sr_jax.types import Array, PyTree

_CALLS_AHEAD = 2
_READING_THREADS = 4
_BATCHES_FOR_STATISTICS = 50
"""As in the examples of Defazio et al., The Road Less Scheduled, 2024."""


_first_metrics = jax.jit(Task.first_metrics, static_argnums=0)
_weights_to_score = jax.jit(Task.weights_to_score, static_argnums=0)


@functools.lru_cache(maxsize=16)
def compiled(
    task: Task, group: parallel.DeviceGroup, steps_per_call: int | None, options: Mapping[str, Any]
) -> Callable[..., Any]:
    """The `pmap` of `steps_per_call` steps on resident data, or with None, of one step on a
    streamed batch.

    It returns the state, the metrics, and a copy of `bad_step` that outlives the next call's
    donation.
    """
    advance = (
        functools.partial(task.steps_on_device, steps_per_call) if steps_per_call else task.step
    )

    def train_step(
        state: PyTree, metrics: EpochMetrics, *inputs: Any
    ) -> tuple[PyTree, EpochMetrics, Array]:
        state, metrics = advance(state, metrics, *inputs)
        return state, metrics, jnp.add(metrics.bad_step, 0)

    step = group.pmap(train_step, donate_argnums=(0, 1))
    return jax.jit(step, donate_argnums=(0, 1), compiler_options=dict(options)) if options else step


def _steps_per_call(steps_per_epoch: int) -> int:
    """All calls run the same number of steps, so that one program is compiled.

    This number wastes the fewest.
    """
    return math.ceil(
        steps_per_epoch / math.ceil(steps_per_epoch / platforms.tuning().steps_per_dispatch)
    )


class Trainer:
    """Holds the training state on the devices.

    The training set is there too, unless `stream` is set.
    """

    def __init__(
        self,
        task: Task,
        group: parallel.DeviceGroup,
        checkpoint: PyTree,
        data: Examples,
        seed: int,
        stream: bool,
        compiler_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._task, self._group, self._seed, self._examples = task, group, seed, data
        self._steps_per_call = 1 if stream else _steps_per_call(task.steps_per_epoch)
        self._call = compiled(
            task, group, None if stream else self._steps_per_call, hashable(compiler_options or {})
        )
        state = {name: tree for name, tree in checkpoint.items() if name != "training"}
        self._state, self._device_seed = group.replicate(
            (state | checkpoint.get("training", {}), np.int32(seed))
        )
        self._resident = None if stream else group.replicate(data)
        self._first_metrics = jax.device_get(_first_metrics(task))

    def checkpoint(self) -> tuple[PyTree, list[PyTree]]:
        """The state as NumPy arrays, and a copy of its `params` and `batch_stats` on each of this
        host's devices.

        Those two are always the variables to score. If the optimiser trains at other weights, as a
        schedule-free one does, the checkpoint holds these under `training`.
        """
        state = parallel.first_copy(self._state)
        if (params := _weights_to_score(self._task, state)) is None:
            return state, self._local_variables()
        # BatchNorm's statistics belong to the training weights. Steps that change no weight measure
        # them again.
        steps = _BATCHES_FOR_STATISTICS
        still = dataclasses.replace(
            self._task, optimizer=Optimizer(optax.sgd, Schedule(0.0)), steps_per_epoch=steps
        )
        rows = epoch_order(len(self._examples.labels), still.batch_size, self._seed, 0)
        examples = self._examples.take(np.resize(rows, steps * still.batch_size))
        scored = {**state, "params": jax.device_get(params), "optimizer": {}}
        measuring = Trainer(still, self._group, scored, examples, self._seed, stream=True)
        measuring.epoch(1)
        measured, copies = measuring.checkpoint()
        return {**state, **variables_of(measured), "training": variables_of(state)}, copies

    def _local_variables(self) -> list[PyTree]:
        """Each local device's own copy of the variables, without a transfer to the host."""
        variables = variables_of(self._state)
        shapes = tuple(x.shape[1:] for x in jax.tree.leaves(variables))
        return [
            _reshaped(
                jax.tree.map(lambda x, index=index: x.addressable_shards[index].data, variables),
                shapes,
            )
            for index in range(len(self._group.local))
        ]

    def epoch(
        self, epoch: int, on_steps: Callable[[int], object] = lambda steps: None
    ) -> EpochMetrics:
        """Trains the epoch numbered `epoch`, from 1.

        It calls `on_steps` with each number of steps done.
        """
        order = epoch_order(len(self._examples.labels), self._task.batch_size, self._seed, epoch)
        # [local devices, steps, share of a batch]
        rows = self._group.local_rows(order.T).swapaxes(1, 2)
        metrics = self._group.replicate(self._first_metrics)
        if self._resident is None:
            (images, labels), steps = self._examples, rows.swapaxes(0, 1)
            batches = parallel.prefetched(
                lambda x: Examples(images[x], labels[x]), steps, _READING_THREADS
            )
            with contextlib.closing(batches):
                metrics = self.run(
                    metrics, lambda step: [self._group.scatter(next(batches))], on_steps
                )
        else:
            inputs = [self._resident, self._group.scatter(rows)]
            metrics = self.run(metrics, lambda step: inputs, on_steps)
        return EpochMetrics(*parallel.first_copy(metrics))

    def run(
        self,
        metrics: EpochMetrics,
        inputs: Callable[[int], list[Any]],
        on_steps: Callable[[int], object],
    ) -> EpochMetrics:
        """An epoch's steps.

        With resident data, nothing here moves between the host and a device.
        """
        steps, ahead = self._task.steps_per_epoch, collections.deque[Array]()
        for step in range(0, steps, self._steps_per_call):
            self._state, metrics, bad_step = self._call(
                self._state, metrics, self._device_seed, *inputs(step)
            )
            on_steps(min(self._steps_per_call, steps - step))
            ahead.append(bad_step)
            # Waiting for an earlier call keeps the progress bar accurate.
            if len(ahead) > _CALLS_AHEAD:
                bad_step = jax.block_until_ready(ahead.popleft())
                if (
                    platforms.tuning().shares_host_memory
                    and parallel.first_copy(bad_step) != HEALTHY
                ):
                    break
        return metrics


@functools.partial(jax.jit, static_argnums=1)
def _reshaped(tree: PyTree, shapes: tuple[tuple[int, ...], ...]) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, [x.reshape(shape) for x, shape in zip(leaves, shapes, strict=True)]
    )
