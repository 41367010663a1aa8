"""How much memory training needs, and where its images go."""

import jax

from sr_jax.errors import UserError
from sr_jax.kernels import platforms
from sr_jax.learning import Task
from sr_jax.models.backbones import RESNET_BLOCKS
from sr_jax.models.classifier import count, variable_shapes
from sr_jax.runtime import console, memory
from sr_jax.runtime.devices import DeviceGroup, on_one_device

_FLOAT_BYTES = 4
_SMALL_DATA_BYTES = 32 << 20


def require_fits(task: Task, group: DeviceGroup) -> int:
    """Refuses a task that its devices cannot hold, without running it.

    Returns the bytes that are left on each.
    """
    available = memory.on_device(group.local[0])
    needed = upper_bound(task, task.batch_size // len(group.devices))
    # Compiling takes time, so the bound comes first.
    if needed > available // 2 or not _is_one_of_the_papers(task):
        needed = of_train_step(task, group)
    if needed > available:
        height, width, _ = task.image_shape
        raise UserError(
            f"Training this model on {height}×{width} images with {task.network.classes} classes "
            f"needs {console.size(needed)} of memory a device, and {console.size(available)} is "
            "free. Lower train.batch_size or model.capsules, or data.image_size for your own "
            "images. `sr-jax plan` shows the effect."
        )
    return available - needed


def of_train_step(task: Task, group: DeviceGroup) -> int:
    """The bytes of a train step on one device, by the compiler's count, without the data set."""
    weights_and_gradients = 2 * _FLOAT_BYTES * _parameters(task)
    # Far larger arrays would crash the compiler.
    if weights_and_gradients > memory.on_device(group.local[0]):
        return weights_and_gradients

    share = task.batch_size // len(group.devices)
    step = on_one_device(task.step, group.local[0], donate_argnums=(0, 1))
    try:
        usage = step.lower(*task.input_shapes(share)).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        # An accelerator's compiler refuses what does not fit.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return max(upper_bound(task, share), memory.on_device(group.local[0]) + 1)
    new_outputs = usage.output_size_in_bytes - usage.alias_size_in_bytes
    return int(usage.argument_size_in_bytes + usage.temp_size_in_bytes + new_outputs)


def upper_bound(task: Task, batch: int) -> int:
    """An upper bound on a step's memory for the paper's networks.

    It allows for several copies of the weights, maps and votes.
    """
    network = task.network
    height, width, channels = task.image_shape
    blocks = RESNET_BLOCKS.get(str(network.backbone), 1)
    features = height * width * (channels + 4 * blocks * network.channels)

    positions = height * width // 16 + height + width
    parents = network.classes + 9 * network.capsules * (network.depth - 1)
    votes = positions * network.capsules * network.pose_size * parents
    holds_all_votes = network.implementation == "plain" or not isinstance(network.head, str)
    copies_of_votes = network.iterations if holds_all_votes else 0.25
    return int(
        _FLOAT_BYTES * (8 * _parameters(task) + 6 * batch * (features + copies_of_votes * votes))
    )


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
    return data_bytes > min(spare_bytes, memory.on_host()) // 2


def _parameters(task: Task) -> int:
    # The plain form can be traced at any size. The kernels' sizes must fit in 32 bits.
    network = task.network.clone(implementation="plain")
    return count(variable_shapes(network, task.image_shape)["params"])


def _is_one_of_the_papers(task: Task) -> bool:
    network = task.network
    return (
        network.backbone in (*RESNET_BLOCKS, "convnet")
        and isinstance(network.head, str)
        and not network.layers
    )
