"""The checks that every routing must pass, ours and yours: `python -m sr_jax.routing.conformance module:Class`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax import routing
from sr_jax.errors import UserError
from sr_jax.numerics import squash, squashed_length
from sr_jax.routing.base import RECORDED, Routing
from sr_jax.types import Array, Capsules, PyTree

_BATCH, _CHILDREN, _PARENTS, _POSE = 5, 12, 3, 16


def check(routing_class: type[Routing]) -> None:
    """Raises `AssertionError`, naming the broken rule, unless the class keeps the contract as both kinds of layer."""
    for is_class_layer in (False, True):
        with jax.default_matmul_precision("highest"):
            _check_layer(routing_class(parents=_PARENTS, pose_size=_POSE, is_class_layer=is_class_layer))


def check_kernel(capsules: int, dtype: str = "float32") -> None:
    """Raises `UserError` unless the Pallas form of a ConvCaps layer gives the fast form's results on this device."""
    random, narrow = np.random.default_rng(0), None if dtype == "float32" else jnp.dtype(dtype)
    layer, shape = routing.SelfRouting(capsules, dtype=narrow), (160, 9 * capsules)
    children = Capsules(
        *(jnp.asarray(x, "float32") for x in (random.normal(size=(*shape, _POSE)), random.random(shape)))
    )
    shapes = jax.eval_shape(layer.init, jax.random.key(0), children)
    variables = jax.tree.map(lambda x: 0.3 * random.standard_normal(x.shape, np.float32), shapes)
    remedy = "Use model.implementation=fast, which has the same weights."
    with jax.default_matmul_precision("highest"):
        expected = _with_gradients(layer, ["__call__"])(variables, children)
        try:
            found = _with_gradients(layer.clone(implementation="pallas"), ["__call__"])(variables, children)
        except Exception as error:  # Each kernel compiler raises its own kinds.
            raise UserError(f"The Pallas kernel does not run on this device: {str(error)[:300]}\n{remedy}") from error
    # The two forms round different products to bfloat16, which has 8 bits.
    if not _close(found, expected, 2**-5 if narrow else 1e-4):
        raise UserError(f"On this device the Pallas kernel disagrees with the fast form. {remedy}")


def _check_layer(layer: Routing) -> None:
    def require(holds: Any, rule: str) -> None:
        if not holds:
            raise AssertionError(
                f"{type(layer).__name__}, as a {'class' if layer.is_class_layer else 'hidden'} layer: {rule}"
            )

    random = np.random.default_rng(0)
    pose = jnp.asarray(random.standard_normal((_BATCH, _CHILDREN, _POSE)), jnp.float32)
    activation = jnp.asarray(random.uniform(0.1, 1, (_BATCH, _CHILDREN)), jnp.float32)
    children = Capsules(squash(pose), squashed_length(pose)) if layer.squashes else Capsules(pose, activation)
    variables = jax.jit(layer.init)(jax.random.key(0), children)
    require(set(variables) <= {"params"}, "it may keep parameters, but no other state")
    variables = jax.tree.map(lambda x: x + 0.3 * random.standard_normal(x.shape).astype(x.dtype), variables)

    run = _with_gradients(layer)
    (parents, log_activation), gradients = run(variables, children)
    require(isinstance(parents, Capsules), "it must return Capsules")
    require(parents.activation.shape == (_BATCH, _PARENTS), "activations must be [B, M]")
    poses = [(_BATCH, _PARENTS, size) for size in ((_POSE, 0) if layer.is_class_layer else (_POSE,))]
    require(parents.pose.shape in poses, "poses must be [B, M, pose_size]")
    require(_finite((parents, log_activation, gradients)), "values and gradients must be finite")
    require(((parents.activation >= 0) & (parents.activation <= 1 + 1e-6)).all(), "activations must be in [0, 1]")
    require(_close(jnp.exp(log_activation), parents.activation), "log_activation must be the log of the activations")
    require(np.ptp(parents.activation, axis=0).max() > 1e-6, "activations must depend on the children")
    require(np.any(gradients[1].pose), "gradients must reach the children's poses")

    alone = jax.jit(layer.apply)(variables, jax.tree.map(lambda x: x[2:3], children))
    require(_close(alone, jax.tree.map(lambda x: x[2:3], parents)), "a result must not depend on the rest of the batch")
    plain = _with_gradients(layer.clone(implementation="plain"))(variables, children)
    require(_close(plain, ((parents, log_activation), gradients)), "the plain and fast forms must agree, gradients too")

    blank = jax.tree.map(jnp.zeros_like, children)
    for what, edge in (
        ("zero poses", children._replace(pose=blank.pose)),
        ("zero activations", children._replace(activation=blank.activation)),
        ("padding alone", blank),
    ):
        require(_finite(run(variables, edge)), f"values and gradients must be finite for {what}")

    recorded = jax.jit(lambda v, c: layer.apply(v, c, mutable=[RECORDED])[1])(variables, children)
    if (coefficients := recorded.get(RECORDED, {}).get("coefficients")) is not None:
        require(coefficients.shape == (_BATCH, _CHILDREN, _PARENTS), "coefficients must be [B, N, M]")
        require(_close(coefficients.sum(axis=-1), np.ones((_BATCH, _CHILDREN))), "a child's coefficients must sum to 1")


def _with_gradients(layer: Routing, methods: Sequence[str] = ("__call__", "log_activation")) -> Callable[..., Any]:
    def objective(variables: PyTree, children: Capsules) -> tuple[Array, Any]:
        outputs = tuple(layer.apply(variables, children, method=method) for method in methods)
        return sum(jnp.vdot(x, jnp.cos(jnp.arange(x.size))) for x in jax.tree.leaves(outputs)), outputs  # type: ignore[return-value]

    return jax.jit(lambda *inputs: jax.grad(objective, (0, 1), has_aux=True)(*inputs)[::-1])


def _finite(tree: PyTree) -> bool:
    return all(np.isfinite(x).all() for x in jax.tree.leaves(tree))


def _close(actual: PyTree, expected: PyTree, tolerance: float = 1e-4) -> bool:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return all(np.allclose(a, e, rtol=0, atol=tolerance * np.abs(e).max(initial=0) + 1e-7) for a, e in pairs)


if __name__ == "__main__":
    try:
        for name in sys.argv[1:] or routing.BUILT_IN:
            check(routing.find(name))
            print(f"{name} keeps the contract.")
    except (AssertionError, UserError) as error:
        sys.exit(f"error: {error}")
