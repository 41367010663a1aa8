"""Estimates the parameters, arithmetic, memory and time of a run before it is trained."""

import dataclasses
import functools
import math
import statistics
import tempfile
import timeit
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from sr_jax.config import Config
from sr_jax.data import DataInfo, Examples, splits
from sr_jax.errors import UserError
from sr_jax.kernels import platforms
from sr_jax.models import Classifier
from sr_jax.models.backbones import RESNET_BLOCKS
from sr_jax.models.classifier import count, variable_shapes
from sr_jax.runs import Run, run_data
from sr_jax.runs.resolve import network_of, resolve
from sr_jax.runtime import console, parallel, process
from sr_jax.training import auto, contracts, fine_tuning
from sr_jax.training.epochs import Trainer
from sr_jax.training.step import Task, on_one_device
from sr_jax.types import Json

_TIMED_EPOCHS = 3
_SMALL_DATA_BYTES = 32 << 20


def plan(config: Config, measure: bool = False, devices: parallel.Devices = None) -> Json:
    """The parameters, arithmetic and memory of a new run, from shapes.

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
    with tempfile.TemporaryDirectory() as no_run:
        info = run_data.past_of(Run(no_run), config).open_source(config).info
    task, examples = contracts.checked_task(config, info), splits.training_examples(info, config)
    fine_tuning.start_from(config, info, may_download=False)
    arithmetic, times = cost(config, info), {}
    group = devices_for(
        task, parallel.DeviceGroup.of(devices), arithmetic, may_narrow=devices is None
    )
    if measure:
        choice = auto.choose(
            task.network,
            (task.batch_size // len(group.devices), *task.image_shape),
            group,
            asked=config.model.implementation,
            train_flops=arithmetic["train_flops"],
            deterministic=config.train.deterministic,
            may_try_here=True,
        )
        task = task.with_implementation(choice.implementation)
        require_fits(task, group)
        seconds = _step_seconds(task, group, choice.compiler_options)
        times = {
            "step_seconds": seconds,
            "train_seconds": seconds * arithmetic["train_steps"],
            "implementation": task.network.implementation,
        }
    memory, available = train_memory(task, group), parallel.device_memory(group.local[0])
    return {
        **arithmetic,
        **times,
        "train_memory_bytes": memory,
        "data_bytes": examples * math.prod(info.stored_shape),
        "device_memory_bytes": available,
        "fits": memory <= available,
        "image_shape": info.shape,
        "classes": len(info.classes),
        "device_count": len(group.devices),
    }


def devices_for(
    task: Task, group: parallel.DeviceGroup, cost: Json, may_narrow: bool
) -> parallel.DeviceGroup:
    """The devices to train on: `group`, or as many of them as help.

    It refuses a batch that they cannot share.
    """
    if may_narrow:
        group = auto.devices_that_help(
            group, task.batch_size, step_flops=cost["train_flops"] / cost["train_steps"]
        )
    group.require_divides(task.batch_size)
    return group


def _step_seconds(
    task: Task, group: parallel.DeviceGroup, compiler_options: Mapping[str, Any]
) -> float:
    """The median over a few short epochs, after the one that compiles."""
    task = dataclasses.replace(task, steps_per_epoch=max(2, platforms.tuning().steps_per_dispatch))
    count = task.batch_size * task.steps_per_epoch
    images = np.random.default_rng(0).integers(0, 256, (count, *task.stored_shape), np.uint8)
    examples = Examples(images, np.arange(count, dtype=np.int32) % task.network.classes)
    trainer = Trainer(
        task,
        group,
        jax.device_get(jax.jit(task.first_state)(0)),
        examples,
        0,
        False,
        compiler_options,
    )
    seconds = timeit.repeat(lambda: trainer.epoch(1), number=1, repeat=1 + _TIMED_EPOCHS)
    return statistics.median(seconds[1:]) / task.steps_per_epoch


def cost(config: Config, info: DataInfo) -> Json:
    """The arithmetic of a resolved config.

    It imports no loss, optimiser or schedule, so it is safe for a stored one.

    Training counts as three forward passes for each image, and each step of an adversary as two
    more.
    """
    network = network_of(config, info).clone(implementation="plain")
    parameters, multiply_adds = _size(network, info.shape)
    batch_size, passes = (
        config.train.batch_size,
        3 + (2 * config.adversary.steps if config.adversary.eps else 0),
    )
    steps = config.train.epochs * max(1, splits.training_examples(info, config) // batch_size)
    return {
        "parameters": parameters,
        "multiply_adds_per_image": multiply_adds,
        "flops_per_image": 2 * multiply_adds,
        "train_steps": steps,
        "train_flops": 2 * passes * multiply_adds * batch_size * steps,
    }


@functools.lru_cache(maxsize=64)
def _size(network: Classifier, shape: tuple[int, ...]) -> tuple[int, int]:
    variables = variable_shapes(network, shape)
    traced = jax.make_jaxpr(network.apply)(
        variables, jax.ShapeDtypeStruct((1, *shape), jnp.float32)
    )
    return count(variables["params"]), _multiply_adds(traced.jaxpr)


def _multiply_adds(jaxpr: Any) -> int:
    """Counts the multiply-adds of convolutions and matrix products.

    Elementwise work is not counted.
    """
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            summed = [
                equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0]
            ]
            total += equation.outvars[0].aval.size * math.prod(summed)
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            total += (
                equation.outvars[0].aval.size
                * kernel.size
                // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            )
        else:
            total += params.get("length", 1) * sum(
                _multiply_adds(inner) for inner in jaxprs_in_params(params)
            )
    return total


def train_memory(task: Task, group: parallel.DeviceGroup) -> int:
    """The bytes of a train step on one device, as the compiler lays them out, without the data set."""
    share = task.batch_size // len(group.devices)
    step = on_one_device(task.step, group.local[0], donate_argnums=(0, 1))
    try:
        usage = step.lower(*task.input_shapes(share)).compile().memory_analysis()
    # An accelerator's compiler refuses what does not fit.
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _memory_bound(task, share)
    return int(
        usage.argument_size_in_bytes
        + usage.temp_size_in_bytes
        + usage.output_size_in_bytes
        - usage.alias_size_in_bytes
    )


def require_fits(task: Task, group: parallel.DeviceGroup) -> int:
    """Refuses a task that its devices cannot hold.

    Returns the bytes that are left on each device.
    """
    available = parallel.device_memory(group.local[0])
    needed = _memory_bound(task, task.batch_size // len(group.devices))
    network = task.network
    is_bounded = (
        network.backbone in (*RESNET_BLOCKS, "convnet")
        and isinstance(network.head, str)
        and not network.layers
    )
    if needed > available // 2 or not is_bounded:  # Compile only if the bound is unsure.
        needed = train_memory(task, group)
    if needed > available:
        height, width, _ = task.image_shape
        raise UserError(
            f"Training this model on {height}×{width} images with {task.network.classes} classes "
            f"needs {console.size(needed)} of memory a device, and {console.size(available)} is "
            "free. Lower train.batch_size or model.capsules, or data.image_size for your own "
            "images. `sr-jax plan` shows the effect."
        )
    return available - needed


def must_stream(data_bytes: int, spare_bytes: int, placement: str | None) -> bool:
    """Whether the training and validation images stay on the host.

    `placement` is `data.placement`.
    """
    if placement:
        return placement == "host"
    # Where the device shares the host's memory, a copy on the device would only double it.
    if platforms.tuning().shares_host_memory:
        return data_bytes > _SMALL_DATA_BYTES
    # The copy passes through the host's memory.
    return data_bytes > min(spare_bytes, parallel.host_memory()) // 2


def _memory_bound(task: Task, batch: int) -> int:
    """An upper bound on a step's memory for the paper's networks: several copies of the weights,
    maps and votes.
    """
    network, (height, width, channels) = task.network, task.image_shape
    features = (
        height
        * width
        * (channels + network.channels * 4 * RESNET_BLOCKS.get(str(network.backbone), 1))
    )
    parents = network.classes + 9 * network.capsules * (network.depth - 1)
    votes = (height * width // 16 + height + width) * network.capsules * network.pose_size * parents
    held = (
        network.iterations
        if network.implementation == "plain" or not isinstance(network.head, str)
        else 0.25
    )
    parameters = count(variable_shapes(network, task.image_shape)["params"])
    return int(4 * (8 * parameters + 6 * batch * (features + held * votes)))
