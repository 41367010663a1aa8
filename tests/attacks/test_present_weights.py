"""However a function holds its weights, an attack sees those that it has now."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sr_jax import attacks
from tests.attacks.linear import compilations, linear_case

_, IMAGES, _, WEIGHTS = linear_case(0, 2)
LABELS = np.zeros(6, int)
STEP = 0.01 * np.sign(WEIGHTS[:, 1] - WEIGHTS[:, 0]).reshape(1, *IMAGES.shape[1:])


def flat(x):
    return x.reshape(len(x), -1)


class Holder:
    def __init__(self):
        self.weights, self.array, self.sign = jnp.asarray(WEIGHTS), WEIGHTS.copy(), 1.0

    def negate(self):
        self.weights, self.sign = -self.weights, -self.sign
        self.array *= -1

    def __call__(self, x):
        return flat(x) @ self.weights


def with_custom_gradient(holder):
    """Its values stay the same, and only its gradient reads what changes."""

    @jax.custom_vjp
    def product(x):
        return x @ WEIGHTS

    product.defvjp(lambda x: (x @ WEIGHTS, None), lambda _, g: (g @ holder.weights.T,))
    return lambda x: product(flat(x))


FUNCTIONS = {
    "closure": lambda holder: lambda x: flat(x) @ holder.weights,
    "object": lambda holder: holder,
    "bound method": lambda holder: holder.__call__,
    "array changed in place": lambda holder: lambda x: flat(x) @ holder.array,
    "number": lambda holder: lambda x: holder.sign * flat(x) @ WEIGHTS,
    "branch": lambda holder: lambda x: flat(x if holder.sign > 0 else -x) @ WEIGHTS,
    "partial": lambda holder: functools.partial(Holder.__call__, holder),
    "pytree around a closure": lambda holder: jax.tree_util.Partial(
        lambda b, x: holder(x) + b, np.float32(0)
    ),
    "inner jit": lambda holder: lambda x: jax.jit(lambda y: holder(y))(x),
    "custom gradient": with_custom_gradient,
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_an_attack_follows_the_present_weights(kind):
    holder = Holder()
    function = FUNCTIONS[kind](holder)
    for sign in (1, -1, 1):
        np.testing.assert_allclose(
            attacks.bim(function, IMAGES, LABELS, 0.01, steps=2),
            np.clip(IMAGES + sign * STEP, 0, 1),
            atol=1e-6,
        )
        holder.negate()


def test_so_does_a_transfer_attack_with_its_source():
    holder, never_fooled = Holder(), linear_case(0, 2, bias=9.0)[0]
    for sign in (1, -1):
        found = attacks.transfer(never_fooled, IMAGES, LABELS, 0.01, source=holder)
        np.testing.assert_allclose(found, np.clip(IMAGES + sign * STEP, 0, 1), atol=1e-6)
        holder.negate()


def test_new_weights_compile_nothing_and_a_new_function_does():
    holder = Holder()

    def network(x):
        return jax.nn.log_softmax(jax.nn.relu(holder(x)))

    attacks.pgd(network, IMAGES, LABELS, 0.01)
    holder.negate()
    with compilations() as compiled:
        attacks.pgd(network, IMAGES, LABELS, 0.01)
        assert not compiled
        attacks.pgd(lambda x: jnp.tanh(network(x)), IMAGES, LABELS, 0.01)
        assert compiled


def test_weights_that_are_traced():
    attack = jax.jit(
        lambda weights: attacks.fgsm(lambda x: flat(x) @ weights, IMAGES, LABELS, 0.01)
    )
    for sign in (1, -1):
        np.testing.assert_allclose(
            attack(sign * WEIGHTS), np.clip(IMAGES + sign * STEP, 0, 1), atol=1e-6
        )


def test_square_takes_a_function_that_has_no_gradient():
    """The two callbacks lower to the same text, and must not be taken for each other."""
    for weights in (WEIGHTS, -WEIGHTS):

        def on_the_host(x, weights=weights):
            return jax.pure_callback(
                lambda x: np.asarray(flat(x)) @ weights, jax.ShapeDtypeStruct((6, 2), x.dtype), x
            )

        labels = (flat(IMAGES) @ weights).argmax(axis=1)
        found = np.asarray(attacks.square(on_the_host, IMAGES, labels, 0.5, queries=200))
        assert ((flat(found) @ weights).argmax(axis=1) != labels).all()
