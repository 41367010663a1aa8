"""Estimates the parameters, arithmetic, memory and time of a run before it is trained."""

import dataclasses
import math
import statistics
import timeit
from typing import NamedTuple

import jax
import numpy as np

from sr_jax.building import dataset, initial_weights, run_data
from sr_jax.building.defaults import resolve
from sr_jax.building.experiment import Experiment
from sr_jax.config import Config
from sr_jax.data import Examples
from sr_jax.kernels import platforms
from sr_jax.learning import Task, Trainer
from sr_jax.planning import choice, cost, footprint
from sr_jax.runtime import memory, process
from sr_jax.runtime.devices import DeviceGroup, Devices
from sr_jax.types import Json

_TIMED_EPOCHS = 3


class Layout(NamedTuple):
    """Where and how a run trains, and the bytes that are then left on each device."""

    group: DeviceGroup
    choice: choice.Choice
    spare_bytes: int


def plan(config: Config, measure: bool = False, devices: Devices = None) -> Json:
    """The parameters, arithmetic and memory of a new run, from shapes alone.

    It fetches no images and no pretrained weights.

    It refuses the same requests as `train`.

    Args:
      config: from `sr_jax.config`.
      measure: also time train steps on random images on this machine, to give `step_seconds` and
          `train_seconds`.
      devices: as for `train`.
    """
    config = resolve(config)
    if measure and config.train.deterministic:
        process.make_deterministic()
    experiment = Experiment.of(config, run_data.basis_of(None, config))
    task, info = experiment.task, experiment.source.info
    initial_weights.start_from(config, task.network, info, may_download=False)

    result = cost_of(experiment)
    group = DeviceGroup.of(devices)
    if measure:
        layout = lay_out(
            experiment, group, may_use_fewer_devices=devices is None, may_try_here=True
        )
        group, task = layout.group, task.with_implementation(layout.choice.implementation)
        result["step_seconds"] = _step_seconds(task, layout)
        result["train_seconds"] = result["step_seconds"] * result["train_steps"]
        result["implementation"] = layout.choice.implementation
    else:
        group = _devices_for(task, group, result, may_use_fewer=devices is None)

    needed, available = footprint.of_train_step(task, group), memory.on_device(group.local[0])
    return result | {
        "train_memory_bytes": needed,
        "data_bytes": _training_examples(experiment) * math.prod(info.stored_shape),
        "device_memory_bytes": available,
        "fits": needed <= available,
        "image_shape": info.shape,
        "classes": len(info.classes),
        "device_count": len(group.devices),
    }


def cost_of(experiment: Experiment) -> Json:
    """The size of the network, and the steps and arithmetic of its training."""
    task = experiment.task
    size = cost.size(task.network, task.image_shape)
    adversary_steps = task.adversary.steps if task.adversary else 0
    return cost.of_training(
        size, _training_examples(experiment), task.batch_size, task.epochs, adversary_steps
    )


def size_of(task: Task) -> Json:
    """The `parameters` and `flops_per_image` that a run stores for its report."""
    parameters, multiply_adds = cost.size(task.network, task.image_shape)
    return {"parameters": parameters, "flops_per_image": 2 * multiply_adds}


def lay_out(
    experiment: Experiment,
    group: DeviceGroup,
    may_use_fewer_devices: bool,
    environment: Json | None = None,
    may_try_here: bool = False,
) -> Layout:
    """Picks the devices and the implementation, after refusing a task that cannot fit.

    Args:
      experiment: what to train.
      group: the devices that may be used.
      may_use_fewer_devices: take only as many as help.
      environment: what the run has recorded, if it has begun.
      may_try_here: as for `choice.choose`.
    """
    config, task, arithmetic = experiment.config, experiment.task, cost_of(experiment)
    group = _devices_for(task, group, arithmetic, may_use_fewer_devices)
    spare_bytes = group.from_leader(footprint.require_fits, task, group)
    chosen = choice.choose(
        task,
        group,
        asked=config.model.implementation,
        train_flops=arithmetic["train_flops"],
        deterministic=config.train.deterministic,
        recorded=choice.recorded_in(environment or {}, group),
        may_try_here=may_try_here,
    )
    # That form needs the most memory.
    if chosen.implementation == "plain" != task.network.implementation:
        spare_bytes = group.from_leader(
            footprint.require_fits, task.with_implementation("plain"), group
        )
    return Layout(group, chosen, spare_bytes)


def _training_examples(experiment: Experiment) -> int:
    return dataset.splitter_of(experiment.config).training_examples(experiment.source.info)


def _devices_for(
    task: Task, group: DeviceGroup, arithmetic: Json, may_use_fewer: bool
) -> DeviceGroup:
    if may_use_fewer:
        step_flops = arithmetic["train_flops"] / arithmetic["train_steps"]
        group = choice.devices_that_help(group, task.batch_size, step_flops)
    group.require_divides(task.batch_size)
    return group


def _step_seconds(task: Task, layout: Layout) -> float:
    """The median over a few short epochs, after the one that compiles."""
    task = dataclasses.replace(task, steps_per_epoch=max(2, platforms.tuning().steps_per_dispatch))
    count = task.batch_size * task.steps_per_epoch
    images = np.random.default_rng(0).integers(0, 256, (count, *task.stored_shape), np.uint8)
    labels = np.arange(count, dtype=np.int32) % task.network.classes
    state = jax.device_get(jax.jit(task.first_state)(0))
    trainer = Trainer(
        task,
        layout.group,
        state,
        Examples(images, labels),
        seed=0,
        stream=False,
        compiler_options=layout.choice.compiler_options,
    )
    _, *seconds = timeit.repeat(lambda: trainer.epoch(1), number=1, repeat=1 + _TIMED_EPOCHS)
    return statistics.median(seconds) / task.steps_per_epoch
