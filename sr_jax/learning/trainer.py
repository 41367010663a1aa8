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

from sr_jax import parts
from sr_jax.data import Examples
from sr_jax.data.sampling import epoch_order
from sr_jax.kernels import platforms
from sr_jax.learning.optimizer import Optimizer
from sr_jax.learning.schedules import Schedule
from sr_jax.learning.task import HEALTHY, EpochMetrics, Task
from sr_jax.models.classifier import variables_of
from sr_jax.runtime.batches import prefetched
from sr_jax.runtime.devices import DeviceGroup, first_copy
from sr_jax.types import Array, PyTree

_CALLS_AHEAD = 2
_READING_THREADS = 4
_BATCHES_FOR_STATISTICS = 50
"""As in the examples of Defazio et al., The Road Less Scheduled, 2024."""

# These are jitted only so that JAX remembers their traces for each task.
_first_metrics = jax.jit(Task.first_metrics, static_argnums=0)
_weights_to_score = jax.jit(Task.weights_to_score, static_argnums=0)


class Trainer:
    """Holds the training state on the devices.

    The training set is there too, unless `stream` is set.
    """

    def __init__(
        self,
        task: Task,
        group: DeviceGroup,
        checkpoint: PyTree,
        data: Examples,
        seed: int,
        stream: bool,
        compiler_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._task = task
        self._group = group
        self._seed = seed
        self._examples = data
        self._steps_per_call = 1 if stream else _steps_per_call(task.steps_per_epoch)
        options = parts.hashable(compiler_options or {})
        self._call = compiled(task, group, None if stream else self._steps_per_call, options)

        state = dict(checkpoint)
        state |= state.pop("training", {})  # See `checkpoint`.
        self._state, self._device_seed = group.replicate((state, np.int32(seed)))
        self._resident = None if stream else group.replicate(data)
        self._first_metrics = jax.device_get(_first_metrics(task))

    def epoch(
        self, epoch: int, on_steps: Callable[[int], object] = lambda steps: None
    ) -> EpochMetrics:
        """Trains the epoch numbered `epoch`, from 1.

        It calls `on_steps` with each number of steps done.
        """
        images, labels = self._examples
        order = epoch_order(len(labels), self._task.batch_size, self._seed, epoch)
        # [local devices, steps, share of a batch]
        rows = self._group.local_rows(order.T).swapaxes(1, 2)
        metrics = self._group.replicate(self._first_metrics)

        if self._resident is not None:
            inputs = [self._resident, self._group.scatter(rows)]
            return first_copy(self.run(metrics, lambda: inputs, on_steps))

        batches = prefetched(
            lambda some: Examples(images[some], labels[some]), rows.swapaxes(0, 1), _READING_THREADS
        )
        with contextlib.closing(batches):
            return first_copy(
                self.run(metrics, lambda: [self._group.scatter(next(batches))], on_steps)
            )

    def run(
        self,
        metrics: EpochMetrics,
        next_inputs: Callable[[], list[Any]],
        on_steps: Callable[[int], object],
    ) -> EpochMetrics:
        """An epoch's steps.

        With resident data, nothing here moves between the host and a device.
        """
        steps = self._task.steps_per_epoch
        under_way: collections.deque[Array] = collections.deque()
        for step in range(0, steps, self._steps_per_call):
            self._state, metrics, bad_step = self._call(
                self._state, metrics, self._device_seed, *next_inputs()
            )
            on_steps(min(self._steps_per_call, steps - step))
            under_way.append(bad_step)
            # Waiting for an earlier call keeps the progress bar accurate.
            if len(under_way) > _CALLS_AHEAD:
                bad_step = jax.block_until_ready(under_way.popleft())
                if platforms.tuning().shares_host_memory and first_copy(bad_step) != HEALTHY:
                    break
        return metrics

    def checkpoint(self) -> tuple[PyTree, list[PyTree]]:
        """The state as NumPy arrays, and a copy of its variables on each local device.

        Those two are always the variables to score. If the optimiser trains at other weights, as a
        schedule-free one does, the checkpoint holds these under `training`.
        """
        state = first_copy(self._state)
        params = _weights_to_score(self._task, state)
        if params is None:
            return state, self.local_variables()
        measured, copies = self._with_new_statistics({**state, "params": jax.device_get(params)})
        return {**state, **variables_of(measured), "training": variables_of(state)}, copies

    def _with_new_statistics(self, state: PyTree) -> tuple[PyTree, list[PyTree]]:
        """Measures BatchNorm's statistics for other weights than it was trained with.

        It does that by steps that change no weight.
        """
        standing_still = Optimizer(optax.sgd, Schedule(0.0))
        task = dataclasses.replace(
            self._task, optimizer=standing_still, steps_per_epoch=_BATCHES_FOR_STATISTICS
        )
        rows = epoch_order(len(self._examples.labels), task.batch_size, self._seed, 0)
        examples = self._examples.take(np.resize(rows, _BATCHES_FOR_STATISTICS * task.batch_size))
        trainer = Trainer(
            task, self._group, {**state, "optimizer": {}}, examples, self._seed, stream=True
        )
        trainer.epoch(1)
        return trainer.checkpoint()

    def local_variables(self) -> list[PyTree]:
        """Each local device's own copy of the variables, without a transfer to the host."""
        variables = variables_of(self._state)
        shapes = tuple(x.shape[1:] for x in jax.tree.leaves(variables))

        def copy_on(device: int) -> PyTree:
            shards = jax.tree.map(lambda x: x.addressable_shards[device].data, variables)
            return _reshaped(shards, shapes)

        return [copy_on(device) for device in range(len(self._group.local))]


@functools.lru_cache(maxsize=16)
def compiled(
    task: Task, group: DeviceGroup, steps_per_call: int | None, options: Mapping[str, Any]
) -> Callable[..., Any]:
    """The `pmap` of `steps_per_call` steps on data that the devices hold.

    With None, it is that of one step on a streamed batch.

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
    if options:  # `pmap` takes none itself.
        return jax.jit(step, donate_argnums=(0, 1), compiler_options=dict(options))
    return step


def _steps_per_call(steps_per_epoch: int) -> int:
    """All calls run the same number of steps, so that one program is compiled.

    This number wastes the fewest.
    """
    calls = math.ceil(steps_per_epoch / platforms.tuning().steps_per_dispatch)
    return math.ceil(steps_per_epoch / calls)


@functools.partial(jax.jit, static_argnums=1)
def _reshaped(tree: PyTree, shapes: tuple[tuple[int, ...], ...]) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, [x.reshape(shape) for x, shape in zip(leaves, shapes, strict=True)]
    )
