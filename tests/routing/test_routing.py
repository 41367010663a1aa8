import dataclasses

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sr_jax import routing
from sr_jax.kernels import platforms
from sr_jax.numerics import safe_divide, squash
from sr_jax.routing import conformance
from sr_jax.types import Capsules
from tests.own_parts import ForgetsTrain, Regularised
from tests.support import assert_close

PAPER_ROUTINGS = ["self", "dynamic", "em"]


def random_case(layer, batch, children, entries, seed=0, dtype=np.float32):
    random = np.random.default_rng(seed)
    inputs = Capsules(
        random.standard_normal((batch, children, entries)).astype(dtype),
        random.random((batch, children)).astype(dtype),
    )
    shapes = jax.eval_shape(layer.init, jax.random.key(0), inputs)
    return jax.tree.map(
        lambda s: 0.4 * random.standard_normal(s.shape).astype(dtype), shapes
    ), inputs


def outputs_and_gradients(layer, variables, inputs):
    def objective(*arguments):
        parents = layer.apply(*arguments)
        return sum(jnp.vdot(x, jnp.sin(1.0 + jnp.arange(x.size))) for x in parents), parents

    return jax.device_get(jax.jit(jax.grad(objective, (0, 1), has_aux=True))(variables, inputs))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "variational"))
        for name in routing.BUILT_IN
    ],
)
def test_conformance(name):
    conformance.check(routing.find(name))


def test_a_routing_may_train_with_dropout_statistics_and_a_loss():
    conformance.check(Regularised)


class SeesTheBatch(routing.UniformRouting):
    def __call__(self, children):
        return super().__call__(children._replace(pose=children.pose - children.pose.mean(axis=0)))


class DividesByZero(routing.Routing):
    @nn.compact
    def __call__(self, children):
        pose = nn.DenseGeneral((self.parents, self.pose_size), axis=(1, 2))(children.pose)
        pose = pose / children.activation.sum(axis=1)[:, None, None]
        return Capsules(pose, nn.sigmoid(pose[..., 0]))


@pytest.mark.parametrize(
    ("broken", "rule"),
    [
        (SeesTheBatch, "rest of the batch"),
        (DividesByZero, "zero activations"),
        (ForgetsTrain, "must take it too"),
    ],
)
def test_conformance_names_the_broken_rule(broken, rule):
    with pytest.raises(AssertionError, match=rule):
        conformance.check(broken)


@pytest.mark.parametrize("name", PAPER_ROUTINGS)
@settings(max_examples=3)
@given(
    batch=st.integers(1, 40),
    children=st.integers(3, 40),
    parents=st.integers(1, 7),
    side=st.integers(1, 4),
    iterations=st.integers(1, 4),
    is_class_layer=st.booleans(),
)
def test_fast_equals_plain(name, batch, children, parents, side, iterations, is_class_layer):
    pose_size = side * side if name == "em" else side + 2
    layer = routing.find(name)(parents, pose_size, is_class_layer, iterations)
    small_blocks = dataclasses.replace(platforms.CPU, block_bytes=4096, most_votes=1024)
    with jax.enable_x64(True), pytest.MonkeyPatch.context() as patch:
        patch.setattr(platforms, "tuning", lambda: small_blocks)
        case = random_case(layer, batch, children, side * side, dtype=np.float64)
        fast, plain = (
            outputs_and_gradients(layer.clone(implementation=i), *case) for i in ("fast", "plain")
        )
    # Some gradients are exactly 0, as with one parent, so they are judged on one scale.
    assert_close(
        *(np.concatenate([np.ravel(x) for x in jax.tree.leaves(r[0])]) for r in (fast, plain)),
        1e-10,
    )
    assert_close(fast[1], plain[1], 1e-10)


@pytest.mark.parametrize("implementation", ["fast", "plain"])
@pytest.mark.parametrize("name", routing.BUILT_IN)
def test_no_active_child_means_equal_classes(name, implementation):
    layer = routing.find(name)(4, is_class_layer=True, implementation=implementation)
    variables, inputs = random_case(layer, 1, 6, 16)
    log_activation = jax.jit(lambda c: layer.apply(variables, c, method="log_activation"))(
        jax.tree.map(np.zeros_like, inputs)
    )
    np.testing.assert_allclose(jax.nn.softmax(log_activation), 0.25, rtol=1e-6)


def test_a_parent_without_weight_has_pose_zero_and_finite_gradients():
    layer = routing.SelfRouting(3)
    variables, inputs = random_case(layer, 2, 5, 16)
    variables["params"]["b2"][:, 0] = -500
    variables["params"]["b2"][:, 1] = -60  # Its weight squared would underflow.
    gradients, parents = outputs_and_gradients(layer, variables, inputs)
    assert not parents.pose[:, 0].any()
    assert parents.pose[:, 1].all()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))


def test_a_confident_model_keeps_a_gradient_for_its_least_likely_class():
    layer = routing.SelfRouting(3, is_class_layer=True)
    variables, inputs = random_case(layer, 1, 5, 16)
    variables["params"]["W2"][:] = 0
    variables["params"]["b2"][:] = [400, 0, -400]
    value, gradient = jax.value_and_grad(
        lambda v: layer.apply(v, inputs, method="log_activation")[0, 2]
    )(variables)
    np.testing.assert_allclose(value, -800, rtol=1e-6)
    np.testing.assert_allclose(gradient["params"]["b2"].sum(axis=0), [-1, 0, 1], atol=1e-4)


def test_guards_leave_ordinary_results_alone():
    assert safe_divide(jnp.float32(1e-20), jnp.float32(4e-20)) == 0.25
    np.testing.assert_allclose(squash(jnp.array([3e-9, 4e-9])), [15e-18, 20e-18], rtol=1e-6)
    assert not jax.jacobian(squash)(jnp.zeros(3)).any()


@pytest.mark.parametrize("name", PAPER_ROUTINGS)
def test_fast_form_never_holds_the_votes(name):
    """A check of the traced program, forward and backward, at the paper's ConvCaps size."""
    inputs = Capsules(
        jax.ShapeDtypeStruct((1024, 288, 16), "float32"),
        jax.ShapeDtypeStruct((1024, 288), "float32"),
    )
    votes = 1024 * 288 * 32 * 16

    def largest(implementation):
        def sizes(jaxpr):
            for equation in jaxpr.eqns:
                yield from (v.aval.size for v in equation.outvars)
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from sizes(inner)

        layer = routing.find(name)(32, implementation=implementation)
        gradient = jax.grad(lambda *arguments: layer.apply(*arguments).pose.sum(), (0, 1))
        return max(
            sizes(
                jax.make_jaxpr(gradient)(
                    jax.eval_shape(layer.init, jax.random.key(0), inputs), inputs
                ).jaxpr
            )
        )

    assert largest("plain") >= votes
    assert largest("fast") <= votes / 16
