import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from sr_jax.attacks.norms import NORMS
from tests.attacks.linear import length

seeds = st.integers(0, 2**16)
PROJECT = jax.jit(NORMS["l2"].project)
TO_PLANE = {name: jax.jit(norm.step_to_plane) for name, norm in NORMS.items()}


def points(seed):
    random = np.random.default_rng(seed)
    clean = random.uniform(-0.2, 1.2, (1, 12)).clip(0, 1).astype(np.float32)
    return clean, random.standard_normal((1, 12), np.float32)


@given(seed=seeds, eps=st.floats(0.05, 3))
def test_the_l2_projection_is_the_nearest_valid_point(seed, eps):
    clean, noise = points(seed)
    x, centre = (clean + noise)[0].astype(np.float64), clean[0].astype(np.float64)
    inside = {"type": "ineq", "fun": lambda p: eps**2 - np.square(p - centre).sum()}
    nearest = scipy.optimize.minimize(
        lambda p: np.square(p - x).sum(),
        centre,
        bounds=[(0, 1)] * 12,
        constraints=inside,
        tol=1e-12,
    )
    np.testing.assert_allclose(PROJECT(clean + noise, clean, eps)[0], nearest.x, atol=1e-4)


@given(seed=seeds, rise=st.floats(-1.5, 1.5))
def test_the_linf_step_to_a_plane_is_the_shortest(seed, rise):
    x, normal = points(seed)
    step = np.asarray(TO_PLANE["linf"](x, normal, np.float32([rise])))
    within = np.hstack([np.vstack([np.eye(12), -np.eye(12)]), -np.ones((24, 1))])
    bounds = [*zip(-x[0], 1 - x[0], strict=True), (0, None)]
    shortest = scipy.optimize.linprog(
        np.eye(13)[12], within, np.zeros(24), [[*normal[0], 0]], [rise], bounds
    )
    if shortest.success:
        np.testing.assert_allclose(
            [length(step, "linf")[0], (step * normal).sum()], [shortest.fun, rise], atol=1e-5
        )
    else:
        np.testing.assert_allclose(x + step, normal * rise > 0, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_an_l2_direction_has_length_1_however_small_the_gradient(scale):
    gradient = scale * np.float32([[3, -4], [0, 0], [np.nan, 1]])
    np.testing.assert_allclose(
        NORMS["l2"].direction(gradient), [[0.6, -0.8], [0, 0], [0, 1]], rtol=1e-6
    )


@pytest.mark.parametrize("name", NORMS)
def test_a_random_start_is_uniform_in_the_ball(name):
    clean = np.full((2000, 3), 0.5, np.float32)
    start = jax.jit(NORMS[name].random_start)(
        jax.random.split(jax.random.key(0), 2000), clean, 0.25
    )
    assert scipy.stats.kstest((length(start - clean, name) / 0.25) ** 3, "uniform").pvalue > 0.01
    np.testing.assert_allclose(np.mean(start, axis=0), 0.5, atol=0.01)
