import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sr_jax
from sr_jax import attacks
from sr_jax.attacks import auto_pgd, projected_gradient, square_attack
from sr_jax.attacks.norms import NORMS as BALLS
from tests.attacks.linear import (
    MISBEHAVING,
    SHAPE,
    compilations,
    length,
    linear_case,
    true_distances,
)

ATTACKS = {
    "fgsm": attacks.fgsm,
    "bim": attacks.bim,
    "pgd": functools.partial(attacks.pgd, restarts=2),
    "apgd_ce": functools.partial(attacks.apgd_ce, steps=20),
    "apgd_t": functools.partial(attacks.apgd_t, steps=20),
    "square": functools.partial(attacks.square, queries=60),
    "fab": functools.partial(attacks.fab, steps=10),
}
GRADIENT_ATTACKS = [name for name in ATTACKS if name != "square"]
LOSS_ATTACKS = [name for name in GRADIENT_ATTACKS if name != "fab"]
NORMS = ("linf", "l2")
seeds = st.integers(0, 2**16)


@pytest.mark.parametrize("name", ATTACKS)
@given(seed=seeds, eps=st.floats(0, 8))
def test_images_stay_in_the_l2_ball_and_valid(name, seed, eps):
    model, images, labels, _ = linear_case(seed, 5)
    found = np.asarray(ATTACKS[name](model, images, labels, eps, norm="l2"))
    assert (length(found - images, "l2") <= eps * (1 + 1e-6) + 3e-7).all()
    assert 0 <= found.min() <= found.max() <= 1


@pytest.mark.parametrize("name", ATTACKS)
@given(seed=seeds, eps=st.tuples(*[st.floats(0, 1.5)] * 3))
def test_images_stay_in_the_ball_and_valid(name, seed, eps):
    model, images, labels, _ = linear_case(seed, 5)
    found = np.asarray(ATTACKS[name](model, images, labels, eps))
    assert (np.abs(found - images) <= np.array(eps) + 1e-7).all()
    assert 0 <= found.min() <= found.max() <= 1


@pytest.mark.parametrize("name", ATTACKS)
def test_eps_zero_changes_nothing_and_another_eps_compiles_nothing(name):
    model, images, labels, _ = linear_case(0, 5)
    np.testing.assert_array_equal(ATTACKS[name](model, images, labels, 0), images)
    ATTACKS[name](model, images, labels, (0.01, 0.01, 0.01))
    with compilations() as compiled:
        found = ATTACKS[name](linear_case(1, 5)[0], images, labels, (0.1, 0.2, 0.3))
    assert not compiled
    assert (np.asarray(found) != images).any()


@pytest.mark.parametrize("name", LOSS_ATTACKS)
@given(seed=seeds, eps=st.floats(0.001, 0.1))
def test_the_optimum_of_a_linear_model(name, seed, eps):
    """With a bias that no attack overcomes, each must end at the corner that lowers the margin
    most.
    """
    model, images, labels, weights = linear_case(seed, 2, bias=9.0)
    best = np.clip(
        images + eps * np.sign(weights[:, 1] - weights[:, 0]).reshape(1, *SHAPE[1:]), 0, 1
    )
    assert not model(best).argmax(axis=1).any()
    np.testing.assert_allclose(ATTACKS[name](model, images, labels, eps), best, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["apgd_ce", "apgd_t", "fab", "pgd"])
def test_in_l2_an_attack_succeeds_just_past_the_true_distance_and_not_before(name):
    model, images, labels, _ = linear_case(3, 2)
    distances = true_distances(model, images, labels, "l2").reshape(-1, 1, 1, 1)
    for factor, is_fooled in ((0.99, False), (1.06, True)):
        found = ATTACKS[name](model, images, labels, factor * distances, norm="l2")
        assert ((model(found).argmax(axis=1) != labels) == is_fooled).all()


@pytest.mark.slow
def test_the_l2_square_attack_follows_a_smooth_gradient():
    """A step of length 1 raises the second score by 1 at most, and a random one by about 1/17.

    With as many queries, the reference package's Square reached 0.41 on average.
    """
    rows, columns, channels = np.indices((10, 10, 3))
    gradient = np.sin(rows / 2 + channels) * np.cos(columns / 3)
    gradient /= np.linalg.norm(gradient)

    def model(x):
        return ((x - 0.5) * gradient).sum(axis=(1, 2, 3))[:, None] * jnp.array([0, 1]) + jnp.array(
            [0.41, 0]
        )

    images = np.full((4, 10, 10, 3), 0.5, np.float32)
    assert (
        model(attacks.square(model, images, np.zeros(4, int), 1.0, queries=600, norm="l2"))
        .argmax(axis=1)
        .all()
    )


@pytest.mark.parametrize("norm", NORMS)
def test_the_least_perturbation_of_a_linear_model(norm):
    model, images, labels, _ = linear_case(0, 4, count=24)
    labels = np.concatenate([labels[:-1], (labels[-1:] + 1) % 4])
    found, distances = map(np.asarray, attacks.minimum(model, images, labels, norm=norm))
    truth = true_distances(model, images, labels, norm)
    assert distances[-1] == truth[-1] == 0
    assert (distances >= truth).all()
    assert np.median(distances[:-1] / truth[:-1]) < 1.002
    np.testing.assert_allclose(distances, length(found - images, norm), rtol=1e-5)
    assert (model(found).argmax(axis=1) != labels).all()
    assert 0 <= found.min() <= found.max() <= 1


def test_a_least_perturbation_that_does_not_exist_is_infinite():
    model, images, labels, _ = linear_case(0, 2, bias=99.0)
    found, distances = attacks.minimum(model, images, labels, steps=5)
    assert np.isposinf(distances).all()
    np.testing.assert_array_equal(found, images)


@pytest.mark.slow
def test_least_perturbations_to_a_target_and_under_jit():
    model, images, labels, _ = linear_case(1, 5)
    targets = (labels + 1) % 5
    found, distances = jax.jit(
        lambda x: attacks.minimum(model, x, targets, norm="l2", targeted=True)
    )(images)
    np.testing.assert_array_equal(model(found).argmax(axis=1), targets)
    assert (distances >= true_distances(model, images, labels, "l2")).all()


@pytest.mark.parametrize("name", ["pgd", "apgd_ce", pytest.param("fgsm", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sharpness", [1, 30])
def test_logits_give_the_same_images_as_log_probabilities(name, sharpness):
    """At a sharpness of 30 the label's probability rounds to 1, where a plain cross-entropy loses a
    term.
    """
    model, images, labels, weights = linear_case(4, 5)

    def logits(x):
        return sharpness * (x.reshape(len(x), -1) @ weights) + 3 * x.mean(axis=(1, 2, 3))[:, None]

    found = [
        ATTACKS[name](f, images, labels, 0.01)
        for f in (logits, lambda x: jax.nn.log_softmax(logits(x)))
    ]
    assert (model(found[0])[np.arange(6), labels] < model(images)[np.arange(6), labels]).all()
    np.testing.assert_allclose(*found, atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ATTACKS)
def test_images_in_half_precision_stay_within_eps(name, dtype):
    model, images, labels, _ = linear_case(0, 5)
    start = jnp.asarray(images, dtype)
    found, expected = (
        ATTACKS[name](model, x, labels, 0.6 / 255) for x in (start, start.astype(jnp.float32))
    )
    np.testing.assert_array_equal(found, expected)
    assert np.abs(found - start.astype(jnp.float32)).max() <= 0.6 / 255 + 1e-7


@pytest.mark.parametrize("name", [*ATTACKS, "minimum"])
def test_an_attack_is_as_strong_however_confident_the_model_is(name):
    """With two classes the scale of the logits changes no direction, so every attack must find the
    same images.
    """
    _, images, labels, weights = linear_case(3, 2)

    def attacked(scale):
        scaled = np.float32(scale) * weights

        def model(x):
            return x.reshape(len(x), -1) @ scaled

        if name == "minimum":
            return attacks.minimum(model, images, labels, steps=10)[0]
        return ATTACKS[name](model, images, labels, 0.05)

    plain = attacked(1)
    assert (np.asarray(plain) != images).any()
    for scale in (2.0**-12, 2.0**12):
        np.testing.assert_allclose(attacked(scale), plain, atol=1e-4)


@pytest.mark.parametrize("fault", MISBEHAVING)
def test_a_model_that_would_give_a_wrong_figure_is_refused(fault):
    model, images, labels, _ = linear_case(0, 5)
    spoil, cause = MISBEHAVING[fault]
    for attack in (
        lambda: attacks.square(spoil(model), images, labels, 0.1),
        lambda: attacks.minimum(spoil(model), images, labels),
        lambda: attacks.transfer(model, images, labels, 0.1, source=spoil(model)),
    ):
        with pytest.raises(sr_jax.UserError, match=cause):
            attack()


def test_under_jit_such_a_model_gives_nan():
    model, images, labels, _ = linear_case(0, 5)
    spoiled = MISBEHAVING["probabilities"][0](model)
    assert np.isnan(jax.jit(lambda x: attacks.fgsm(spoiled, x, labels, 0.1))(images)).all()


def test_trainings_pgd_takes_the_papers_steps():
    model, images, labels, _ = linear_case(0, 5)
    keys, ball = jax.random.split(jax.random.key(0), len(images)), BALLS["linf"]
    expected = ball.random_start(keys, images, 0.1)
    for _ in range(3):
        gradient = jax.grad(lambda x: sr_jax.losses.cross_entropy(model(x), labels).sum())(expected)
        expected = ball.project(expected + 0.04 * np.sign(gradient), images, 0.1)
    found = projected_gradient.training_images(
        model,
        keys,
        jnp.asarray(images),
        jnp.asarray(labels),
        eps=0.1,
        norm="linf",
        steps=3,
        step_size=0.04,
    )
    np.testing.assert_allclose(found, expected, atol=1e-7)


def test_products_are_in_full_float32():
    """A custom gradient is traced later than its function, so it is checked too."""
    model, images, labels, weights = linear_case(0, 5)

    @jax.custom_vjp
    def product(x):
        return x @ weights

    product.defvjp(lambda x: (x @ weights, None), lambda _, g: (g @ weights.T,))
    for function in (model, lambda x: product(x.reshape(6, -1))):
        for name in ("pgd", "square"):
            attack = functools.partial(ATTACKS[name], function, labels=labels, eps=0.1)
            text = jax.jit(attack).lower(images).as_text()
            products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
            assert products
            assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("name", ATTACKS)
def test_a_large_eps_reaches_the_target(name):
    model, images, labels, _ = linear_case(1, 5)
    targets = (labels + 1) % 5
    found = ATTACKS[name](model, images, targets, 0.7, targeted=True)
    assert np.mean(model(found).argmax(axis=1) == targets) > 0.8
    assert np.abs(found - images).max() <= 0.7 + 1e-7


@pytest.mark.parametrize("name", ["bim", "apgd_ce", "square"])
def test_under_jit(name):
    model, images, labels, _ = linear_case(2, 5)
    compiled = jax.jit(lambda x, y, eps: ATTACKS[name](model, x, y, eps))
    np.testing.assert_allclose(
        compiled(images, labels, 0.02), ATTACKS[name](model, images, labels, 0.02), atol=1e-6
    )


@pytest.mark.parametrize("name", GRADIENT_ATTACKS)
def test_a_nan_gradient_is_an_error(name):
    model, images, labels, _ = linear_case(0, 2, bias=9.0)
    with pytest.raises(attacks.NonFiniteGradient):
        ATTACKS[name](lambda x: model(x + jnp.sqrt(x - x)), images, labels, 0.01)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"images": np.zeros(SHAPE, np.uint8)}, "Divide uint8"),
        ({"images": np.full(SHAPE, -1.0)}, "not standardised"),
        ({"images": np.full(SHAPE, 200.0)}, "from 200 to 200"),
        ({"images": np.full(SHAPE, 1 / 255)}, "white is 1"),
        ({"images": np.zeros((6, 3, 4, 5))}, "channels last"),
        ({"labels": np.zeros(3, int)}, "one integer for each"),
        ({"labels": np.full(6, 5)}, "from 0 to 4"),
        ({"eps": -0.1}, "not negative"),
        ({"eps": (0.1, 0.2)}, "one for each channel"),
        ({"eps": (0.1, 0.2, 0.3), "norm": "l2"}, "bounds a whole image"),
        ({"eps": 8}, "write 8/255"),
        ({"eps": 128, "norm": "l2"}, "write 128/255"),
        ({"eps": "8/255"}, "must be a number"),
        ({"eps": np.nan}, "finite"),
        ({"norm": "l1"}, "Choose from: linf, l2"),
        ({"images": np.full(SHAPE, np.nan)}, "nan to nan"),
        ({"images": np.zeros((0, 4, 5, 3))}, "at least one image"),
        ({"labels": np.eye(5, dtype=int)[np.zeros(6, int)]}, "one-hot"),
        ({"labels": np.full(6, 2**32)}, "from 0 to 4"),
        ({"model": lambda x: x.mean(axis=(1, 2, 3))}, "one output"),
        ({"model": lambda x: (x[:, 0, 0], {})}, "not a tuple"),
        ({"restarts": 0}, "at least 1"),
        ({"steps": 2.5}, "whole number"),
        ({"step_size": -0.1}, "not negative"),
    ],
)
def test_bad_arguments(change, cause):
    model, images, labels, _ = linear_case(0, 5)
    with pytest.raises(sr_jax.UserError, match=cause):
        attacks.pgd(**{"model": model, "images": images, "labels": labels, "eps": 0.1, **change})


def test_schedules():
    assert np.flatnonzero(auto_pgd.check_intervals(100)).tolist() == [
        22,
        41,
        57,
        70,
        80,
        87,
        93,
        99,
    ]
    sides = square_attack.square_sides(32, 32)[square_attack.halving_schedule(5000, True)]
    assert (np.flatnonzero(np.diff(sides)) + 1).tolist() == [
        5,
        25,
        100,
        250,
        500,
        1000,
        2000,
        3000,
        4000,
    ]
    assert (sides[0], sides[-1]) == (29, 1)
    assert sides[1000] == 4
    suite = square_attack.square_sides(32, 32)[square_attack.halving_schedule(5000, False)]
    assert (np.flatnonzero(np.diff(suite)) + 1).tolist() == [11, 51, 201, 501, 1001, 2001, 4001]
    assert suite[1000] == 7


@pytest.mark.parametrize("attack", [attacks.fgsm, attacks.bim])
def test_an_image_without_a_gradient_does_not_pass_for_robust(attack, capsys):
    def model(x):
        """It is flat for images that are darker than a half."""
        brightness = jnp.maximum(x.mean(axis=(1, 2, 3)), 0.5)
        return jnp.stack([9 * brightness, -9 * brightness], axis=1)

    def attack_greys(greys, eps):
        images = np.float32(greys)[:, None, None, None] * np.ones((3, 2, 2, 1), np.float32)
        return attack(model, images, np.zeros(3, int), eps)

    with pytest.raises(sr_jax.UserError, match="exactly 0 for 2 of 3 images"):
        attack_greys([0.2, 0.3, 0.9], 0.1)
    attack_greys([0.2, 0.8, 0.9], 0.1)
    assert "exactly 0 for 1 of 3 images" in capsys.readouterr().err

    # These have a gradient: the first are not allowed to move, and the others move until it is 0.
    attack_greys([0.6, 0.7, 0.8], 0.0)
    attack_greys([0.6, 0.7, 0.8], 0.5)
    assert not capsys.readouterr().err
