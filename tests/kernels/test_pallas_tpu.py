"""The TPU kernels: their blocks, their lowering, and training through them in the interpreter."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from sr_jax.kernels import platforms
from sr_jax.kernels.pallas import tpu
from sr_jax.models import Classifier
from tests.kernels.compile_for_card import shapes_of
from tests.kernels.forms import LAYERS, assert_equals_plain, make, random_case, with_gradients
from tests.support import assert_close


def kernel_calls(monkeypatch, name, pose_size):
    """The options of each `pallas_call` of a layer and its gradient.

    The kernels themselves are not traced.
    """
    calls = []

    def pallas_call(_, **options):
        calls.append(options)
        return lambda *_: [jnp.zeros(x.shape, x.dtype) for x in options["out_shape"]]

    monkeypatch.setattr(pl, "pallas_call", pallas_call)
    layer = make(name, 32, pose_size, implementation="pallas")
    with platforms.tracing_for("tpu"):
        with_gradients(layer).trace(*shapes_of(layer, 256, 32, pose_size))
    return calls


@pytest.mark.parametrize(
    ("name", "pose_size"), [("self", 128), ("dynamic", 64), ("em", 16), ("em", 81), ("em", 256)]
)
def test_blocks_fit_in_vector_memory_and_no_two_cores_write_one(monkeypatch, name, pose_size):
    calls = kernel_calls(monkeypatch, name, pose_size)
    assert bool(calls) == (pose_size < 256)  # Poses that are too long for any block get XLA's form.
    for call in calls:
        shapes = [
            [n or 1 for n in spec.block_shape]
            for spec in jax.tree.leaves((call["in_specs"], call["out_specs"]))
        ]
        floats = sum(
            math.prod(x[:-2]) * math.ceil(x[-2] / 8) * 8 * math.ceil(x[-1] / 128) * 128
            for x in shapes
        )
        assert 2 * 4 * floats < 14 << 20  # Each block is held twice.
        is_parallel = [x == pltpu.PARALLEL for x in call["compiler_params"].dimension_semantics]
        assert any(is_parallel)
        for spec in call["out_specs"]:
            writers = {
                (spec.index_map(*i), *itertools.compress(i, is_parallel))
                for i in np.ndindex(call["grid"])
            }
            assert len(writers) == len({block for block, *_ in writers})


@pytest.mark.slow
def test_the_smallest_blocks_give_the_same_results(monkeypatch):
    # This leaves room for one child and eight parents.
    monkeypatch.setattr(tpu, "_VECTOR_MEMORY", 256 << 10)
    layer = make("self", 11, 4)
    assert_equals_plain(layer, random_case(layer, 3, 5, 4), "pallas", "cpu", 1e-5)


@pytest.mark.parametrize(
    ("name", "parents", "dtype"),
    [*((x, 32, None) for x in LAYERS), ("self", 10, jnp.bfloat16), ("self", 100, None)],
)
def test_the_kernels_lower_for_a_tpu(name, parents, dtype):
    layer = make(name, parents, implementation="pallas", dtype=dtype, iterations=2)
    mesh = AbstractMesh(
        (1,),
        ("devices",),
        (AxisType.Auto,),
        abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"),
    )
    with platforms.tracing_for("tpu"), jax.sharding.use_abstract_mesh(mesh):
        lowered = (
            with_gradients(layer)
            .trace(*shapes_of(layer, 300, 37, 16))
            .lower(lowering_platforms=("tpu",))
        )
    assert lowered.as_text().count("@tpu_custom_call") == {"dynamic": 6, "em": 7}.get(
        name, 2 + (parents > 32)
    )


@pytest.mark.slow
@pytest.mark.parametrize("head", ["self", "dynamic", "em"])
def test_two_layers_train_through_their_kernels(head):
    """It uses float64, because EM routing magnifies the rounding errors of float32 from step to
    step.
    """
    network = Classifier(
        classes=4, backbone="convnet", channels=4, capsules=4, head=head, depth=2, iterations=2
    )
    images = np.random.default_rng(0).random((4, 8, 8, 1), np.float32)
    variables = jax.jit(network.clone(implementation="plain").init)(jax.random.key(0), images)
    variables, images = jax.tree.map(lambda x: np.asarray(x, np.float64), (variables, images))

    def losses(implementation):
        def loss(params):
            log_probs, _ = network.clone(implementation=implementation).apply(
                {**variables, "params": params}, images, True, mutable=["batch_stats"]
            )
            return -jnp.trace(log_probs) / 4  # Image i has label i.

        def step(params, _):
            value, gradients = jax.value_and_grad(loss)(params)
            return jax.tree.map(
                lambda x, gradient: x - (1 if head == "em" else 0.03) * gradient, params, gradients
            ), value

        traced = jax.jit(lambda params: jax.lax.scan(step, params, length=4)[1]).trace(
            variables["params"]
        )
        assert str(traced.jaxpr).count("name=pull_back") == (2 if implementation == "pallas" else 0)
        return np.asarray(traced.lower().compile()(variables["params"]))

    with jax.enable_x64(True):
        through_kernels, plain = losses("pallas"), losses("plain")
    assert_close(through_kernels, plain, 1e-9)
    assert through_kernels[-1] < 0.999 * through_kernels[0]
