"""Holds a form of a routing layer against the plain one."""

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax import routing
from sr_jax.kernels import platforms
from sr_jax.types import Capsules
from tests.support import assert_close

LAYERS = ["self", "self classes", "dynamic", "em"]


def make(name, parents, pose_size=16, **fields):
    head, *classes = name.split()
    return routing.find(head)(
        parents=parents, pose_size=pose_size, is_class_layer=bool(classes), **fields
    )


def random_case(layer, rows, children, pose_size=16, dtype=np.float32):
    """Some children are a window's padding."""
    random = np.random.default_rng(0)
    is_real = np.arange(children) % 7 != 2
    pose = random.standard_normal((rows, children, pose_size)) * is_real[:, None]
    inputs = Capsules(
        pose.astype(dtype), (random.random((rows, children)) * is_real[None]).astype(dtype)
    )
    shapes = jax.eval_shape(layer.clone(implementation="plain").init, jax.random.key(0), inputs)
    return jax.tree.map(
        lambda s: 0.3 * random.standard_normal(s.shape).astype(dtype), shapes
    ), inputs


def with_gradients(layer):
    def objective(*arguments):
        outputs = layer.apply(*arguments, method="log_activation" if layer.is_class_layer else None)
        return sum(
            jnp.vdot(x, jnp.sin(1.0 + jnp.arange(x.size))) for x in jax.tree.leaves(outputs)
        ), outputs

    return jax.jit(jax.grad(objective, (0, 1), has_aux=True))


def results(layer, case, implementation, platform="cpu"):
    with platforms.tracing_for(platform):
        return jax.device_get(with_gradients(layer.clone(implementation=implementation))(*case))


def assert_equals_plain(layer, case, implementation, platform, tolerance):
    assert_close(
        results(layer, case, implementation, platform), results(layer, case, "plain"), tolerance
    )
