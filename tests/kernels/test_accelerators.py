"""Checks for TPUs and GPUs that need neither: the train step lowers, and bfloat16 is used only
where it is safe.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from sr_jax import config
from sr_jax.building.defaults import resolve
from sr_jax.building.network import network_of
from sr_jax.building.training_task import task_of
from sr_jax.config.fields import HEADS
from sr_jax.data import DataInfo, Examples
from sr_jax.kernels import platforms
from sr_jax.learning import EpochMetrics
from sr_jax.runtime.devices import AXIS
from tests.support import tiny_config

# The heads take turns.
TARGETS = [("cuda", "float32"), ("tpu", "bfloat16"), ("cuda", "bfloat16"), ("tpu", "float32")]


def task_for(settings, info):
    settings = resolve(settings)
    return task_of(settings, network_of(settings, info), info)


def lowered(platform, changes):
    """Many CIFAR-10 train steps, lowered for two devices that this machine need not have."""
    info = DataInfo((32, 32, 3), tuple("0123456789"), examples={"train": 640})
    changes = {"model.depth": 2, "model.backbone": "convnet", **changes}
    task = task_for(config.load("cifar10_sr", changes), info)
    device = AbstractDevice(
        *(("TPU v5 lite", 1, "tpu") if platform == "tpu" else ("NVIDIA A100", None, "gpu"))
    )
    mesh, whole = AbstractMesh((2,), (AXIS,), (AxisType.Auto,), abstract_device=device), jax.P()
    with platforms.tracing_for(device.platform), jax.sharding.use_abstract_mesh(mesh):
        data = Examples(np.zeros((640, 32, 32, 3), np.uint8), np.zeros(640, np.int32))
        inputs = jax.eval_shape(
            lambda: (task.first_state(0), EpochMetrics(), 0, data, np.zeros((10, 32), np.int32))
        )
        most = platforms.tuning().steps_per_dispatch
        steps = jax.shard_map(
            lambda *a: task.steps_on_device(most, *a),
            mesh=mesh,
            in_specs=whole,
            out_specs=whole,
            check_vma=False,
        )
        traced = jax.jit(steps, in_shardings=jax.NamedSharding(mesh, whole)).trace(*inputs)
        return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize(("head", "target"), list(zip(HEADS, itertools.cycle(TARGETS))))
def test_the_train_step_lowers(head, target):
    platform, dtype = target
    text = lowered(platform, {"model.head": head, "model.dtype": dtype})
    assert "all_reduce" in text
    assert ("bf16" in text) == (dtype == "bfloat16")
    assert "callback" not in text


@pytest.mark.parametrize("head", ["self", "dynamic", "em"])
def test_bfloat16_keeps_state_and_softmax_in_float32(head):
    changes = {"model.head": head, "model.depth": 2, "model.dtype": "bfloat16"}
    info = DataInfo((8, 8, 1), tuple("abc"), examples={"train": 64})
    task = task_for(tiny_config(changes), info)
    state = jax.eval_shape(task.first_state, 0)
    assert {x.dtype.name for x in jax.tree.leaves(state)} == {"float32", "int32"}
    variables = {name: state[name] for name in ("params", "batch_stats")}
    with platforms.tracing_for("tpu"):
        text = jax.jit(task.network.apply).lower(variables, jnp.zeros((2, 8, 8, 1))).as_text()
    narrow = {
        line.split("stablehlo.")[1].split()[0]
        for line in text.splitlines()
        if "= stablehlo." in line and "bf16" in line
    }
    assert "dot_general" in narrow
    assert not narrow & {"exponential", "log", "rsqrt", "divide"}
