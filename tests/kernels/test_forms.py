"""The whole-batch form and the TPU's kernels, interpreted, in float64, where only an error can
show.
"""

import dataclasses

import jax
import numpy as np
import pytest

from sr_jax.kernels import platforms
from tests.kernels.forms import (
    LAYERS,
    assert_equals_plain,
    make,
    random_case,
    results,
    with_gradients,
)
from tests.support import assert_close

FORMS = pytest.mark.parametrize(
    "form", [("fast", "gpu"), ("pallas", "cpu")], ids=["whole batch", "kernels"]
)


@FORMS
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("rows", "children", "parents", "sizes", "iterations"),
    [
        (131, 19, 3, (6, 7), 2),
        pytest.param(1, 5, 1, (1, 1), 1, marks=pytest.mark.slow),
    ],
)
def test_a_form_equals_the_plain_one(form, name, rows, children, parents, sizes, iterations):
    sizes = (9, 9) if name == "em" and sizes[0] != sizes[1] else sizes
    # With one class, self-routing's gradients are exactly 0, and there would be only rounding to
    # compare.
    layer = make(
        name,
        max(parents, 2) if name == "self classes" else parents,
        sizes[0],
        iterations=iterations,
    )
    with jax.enable_x64(True):
        assert_equals_plain(
            layer, random_case(layer, rows, children, sizes[1], np.float64), *form, 1e-10
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_more_parents_than_a_tile_holds(name):
    layer = make(name, 35, 4, iterations=2)
    with jax.enable_x64(True):
        assert_equals_plain(layer, random_case(layer, 2, 40, 4, np.float64), "pallas", "cpu", 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("form", [("fast", "gpu"), ("pallas", "cpu"), ("fast", "cpu")])
@pytest.mark.parametrize("name", LAYERS)
def test_empty_examples_stay_finite(form, name):
    layer = make(name, 3, 4, iterations=2)
    variables, children = random_case(layer, 4, 12, 4)
    children.pose[:2], children.activation[1:3] = 0, 0
    found, plain = (
        results(layer, (variables, children), *form),
        results(layer, (variables, children), "plain"),
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))
    assert_close(found[1], plain[1], 1e-5)


@pytest.mark.parametrize("implementation", ["pallas", "fast"])
def test_the_class_kernel_is_exact_where_an_activation_underflows(implementation):
    layer = make("self classes", 3)
    variables, children = random_case(layer, 4, 40)
    variables["params"]["b2"][:, 0] -= 300
    assert results(layer, (variables, children), "plain")[1].min() < -250
    assert_equals_plain(layer, (variables, children), implementation, "cpu", 1e-4)


@pytest.mark.parametrize("form", [("fast", "gpu"), ("pallas", "cpu"), ("fast", "cpu")])
def test_a_small_variance_survives_a_large_mean(form):
    """As a difference of moments in float32, this variance would be all rounding error."""
    layer = make("em", 2, 4, iterations=1)
    variables, children = random_case(layer, 2, 30, 4)
    variables["params"]["W"][:] = np.eye(2)
    case = variables, children._replace(pose=100 + 0.01 * children.pose)
    assert_close(results(layer, case, *form)[1], results(layer, case, "plain")[1], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["pallas", "fast"])
def test_gradients_survive_a_parent_with_one_child(implementation):
    """Its variance is near 1e-12, and 1 / var magnifies the rounding of its mean."""
    layer = make("em", 17)
    assert_equals_plain(layer, random_case(layer, 131, 37), implementation, "cpu", 1e-4)


def test_a_batch_with_too_many_votes_is_split(monkeypatch):
    layer = make("dynamic", 3, 4, iterations=2)
    case = random_case(layer, 7, 5, 4)
    monkeypatch.setattr(
        platforms,
        "ACCELERATOR",
        dataclasses.replace(platforms.ACCELERATOR, block_bytes=1, most_votes=3 * 5 * 3 * 4),
    )
    with platforms.tracing_for("gpu"):
        assert "f32[5,3,12]" in str(
            with_gradients(layer.clone(implementation="fast")).trace(*case).jaxpr
        )
    assert_equals_plain(layer, case, "fast", "gpu", 1e-5)


@pytest.mark.slow
def test_the_kernels_run_under_vmap_and_pmap():
    layer = make("self", 3, 4)
    case = random_case(layer, 5, 20, 4)
    stacked, plain = jax.tree.map(lambda x: x[None], case), results(layer, case, "plain")
    for transform in (jax.vmap, jax.pmap):
        found = transform(with_gradients(layer.clone(implementation="pallas")))(*stacked)
        assert_close(jax.tree.map(lambda x: np.asarray(x)[0], found), plain, 1e-5)
