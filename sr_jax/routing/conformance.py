"""The checks that every routing must pass, ours and yours.

Run them with `python -m sr_jax.routing.conformance module:Class`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from sr_jax import routing
from sr_jax.errors import UserError
from sr_jax.routing.base import LOSSES, RECORDED, Routing, call, takes_train
from sr_jax.types import Capsules, PyTree

_BATCH, _CHILDREN, _PARENTS, _POSE = 5, 12, 3, 16


def check(routing_class: type[Routing]) -> None:
    """Checks that the class keeps the contract, as a hidden layer and as a class layer.

    Otherwise it raises `AssertionError`, naming the broken rule.
    """
    require_train_is_passed_on(routing_class)
    for is_class_layer in (False, True):
        with jax.default_matmul_precision("highest"):
            _check_layer(
                routing_class(parents=_PARENTS, pose_size=_POSE, is_class_layer=is_class_layer)
            )
    if routing_class.can_share:
        _check_sharing(routing_class(parents=_PARENTS, pose_size=_POSE, is_class_layer=True))


def require_train_is_passed_on(routing_class: type[Routing]) -> None:
    """Checks that a class layer's methods take `train` if `__call__` does.

    Otherwise it raises `AssertionError`.
    """
    for name in ("log_activation", "class_pose"):
        if takes_train(routing_class.__call__) and not takes_train(getattr(routing_class, name)):
            raise AssertionError(
                f"__call__ takes `train`, so {name} must take it too, and pass it on."
            )


def _check_layer(layer: Routing) -> None:
    def require(holds: Any, rule: str) -> None:
        if not holds:
            raise AssertionError(
                f"{type(layer).__name__}, as a {'class' if layer.is_class_layer else 'hidden'} "
                f"layer: {rule}"
            )

    random = np.random.default_rng(0)
    pose = jnp.asarray(random.standard_normal((_BATCH, _CHILDREN, _POSE)), jnp.float32)
    activation = jnp.asarray(random.uniform(0.1, 1, (_BATCH, _CHILDREN)), jnp.float32)
    children = layer.squashed_capsules(pose) if layer.squashes else Capsules(pose, activation)
    variables = jax.jit(functools.partial(layer.init, method=_route))(jax.random.key(0), children)
    variables.pop(LOSSES, None)
    require(
        set(variables) <= {"params", "batch_stats"},
        "it may keep params and batch_stats, but no other state",
    )
    params = nn.unbox(variables.get("params", {}))
    variables["params"] = jax.tree.map(
        lambda x: x + 0.3 * random.standard_normal(x.shape).astype(x.dtype), params
    )

    run = _with_gradients(layer)
    (parents, log_activation), gradients = run(variables, children)
    require(isinstance(parents, Capsules), "it must return Capsules")
    require(parents.activation.shape == (_BATCH, _PARENTS), "activations must be [B, M]")
    poses = [
        (_BATCH, _PARENTS, size) for size in ((_POSE, 0) if layer.is_class_layer else (_POSE,))
    ]
    require(parents.pose.shape in poses, "poses must be [B, M, pose_size]")
    require(_finite((parents, log_activation, gradients)), "values and gradients must be finite")
    require(
        ((parents.activation >= 0) & (parents.activation <= 1 + 1e-6)).all(),
        "activations must be in [0, 1]",
    )
    require(
        _close(jnp.exp(log_activation), parents.activation),
        "log_activation must be the log of the activations",
    )
    if layer.has_activations or layer.is_class_layer:
        require(
            np.ptp(parents.activation, axis=0).max() > 1e-6,
            "activations must depend on the children",
        )
    else:
        require(
            (parents.activation == 1).all(), "without `has_activations`, every activation must be 1"
        )
    require(
        layer.has_activations or not np.any(gradients[1].activation),
        "without `has_activations`, it must use none",
    )
    require(np.any(gradients[1].pose), "gradients must reach the children's poses")

    alone = jax.jit(functools.partial(layer.apply, method=_route))(
        variables, jax.tree.map(lambda x: x[2:3], children)
    )
    require(
        _close(alone, jax.tree.map(lambda x: x[2:3], parents)),
        "a result must not depend on the rest of the batch",
    )
    plain = _with_gradients(layer.clone(implementation="plain"))(variables, children)
    require(
        _close(plain, ((parents, log_activation), gradients)),
        "the plain and fast forms must agree, gradients too",
    )
    if takes_train(layer.__call__):
        require(
            _finite(_with_gradients(layer, True)(variables, children)),
            "training must give finite gradients",
        )

    blank = jax.tree.map(jnp.zeros_like, children)
    for what, edge in (
        ("zero poses", children._replace(pose=blank.pose)),
        ("zero activations", children._replace(activation=blank.activation)),
        ("padding alone", blank),
    ):
        require(_finite(run(variables, edge)), f"values and gradients must be finite for {what}")

    recorded = jax.jit(lambda v, c: layer.apply(v, c, method=_route, mutable=[RECORDED])[1])(
        variables, children
    )
    coefficients = recorded.get(RECORDED, {}).get("coefficients")
    if coefficients is not None:
        require(
            coefficients.shape == (_BATCH, _CHILDREN, _PARENTS), "coefficients must be [B, N, M]"
        )
        require(
            not layer.coefficients_sum_to_one
            or _close(coefficients.sum(axis=-1), np.ones((_BATCH, _CHILDREN))),
            "a child's coefficients must sum to 1, unless it declares `coefficients_sum_to_one = "
            "False`",
        )


def _check_sharing(layer: Routing) -> None:
    def shapes(rows: int) -> PyTree:
        children = Capsules(jnp.ones((1, rows * _CHILDREN, _POSE)), jnp.ones((1, rows * _CHILDREN)))
        init = functools.partial(layer.clone(shared_over=(rows, 2)).init, method=_route)
        return jax.eval_shape(init, jax.random.key(0), children).get("params")

    if shapes(1) != shapes(2):
        raise AssertionError(
            f"{type(layer).__name__} declares `can_share`, but its weights grow with the map"
        )


def _route(
    layer: Routing, children: Capsules, train: bool = False, method: str = "__call__"
) -> Any:
    return call(getattr(layer, method), children, train)


def _with_gradients(layer: Routing, train: bool = False) -> Callable[..., Any]:
    """A function of (variables, children) that gives the routing's outputs and gradients.

    The outputs are (parents, log_activation). The gradients are of the parameters and of the
    children.
    """
    options: dict[str, Any] = (
        {"mutable": ["batch_stats"], "rngs": jax.random.key(0)} if train else {"mutable": []}
    )

    def objective(params: PyTree, children: Capsules, variables: PyTree) -> tuple[Any, Any]:
        apply = functools.partial(
            layer.apply, {**variables, "params": params}, method=_route, **options
        )
        outputs = tuple(apply(children, train, name)[0] for name in ("__call__", "log_activation"))
        return sum(
            jnp.vdot(x, jnp.cos(jnp.arange(x.size))) for x in jax.tree.leaves(outputs)
        ), outputs

    gradient = jax.grad(objective, (0, 1), has_aux=True)
    return jax.jit(
        lambda variables, children: gradient(variables["params"], children, variables)[::-1]
    )


def _finite(tree: PyTree) -> bool:
    return all(np.isfinite(x).all() for x in jax.tree.leaves(tree))


def _close(actual: PyTree, expected: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    # A gradient that is truly 0, such as that of a bias before a softmax, is all rounding of the
    # other numbers.
    rounding = np.finfo(np.float32).eps * max(
        1, *(np.abs(e).max(initial=0) for e in jax.tree.leaves(expected))
    )
    return all(
        np.allclose(a, e, rtol=0, atol=1e-4 * np.abs(e).max(initial=0) + rounding) for a, e in pairs
    )


if __name__ == "__main__":
    try:
        for name in sys.argv[1:] or routing.BUILT_IN:
            check(routing.find(name))
            print(f"{name} keeps the contract.")
    except (AssertionError, UserError) as error:
        sys.exit(f"error: {error}")
