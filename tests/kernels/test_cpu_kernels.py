"""Each CPU kernel against the plain form in float64, over random shapes and numbers of parts,
between guard values.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sr_jax import kernels, routing
from sr_jax.kernels.cpu import kernel, layout
from sr_jax.kernels.cpu.vectors import LANES
from tests.kernels import forms
from tests.kernels.guards import cores, guarded

TOLERANCE = 2e-5
CORES = st.sampled_from([1, 2, 3, 7, 64])
CHANNELS = st.sampled_from([1, 3, 8, 16, 17, 48, 70])


def normal(*shapes):
    random = np.random.default_rng(0)
    return [shape and random.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(function, *inputs, wanted=None):
    """The outputs, and the gradients of the `wanted` inputs."""

    def objective(*inputs):
        outputs = function(*inputs)
        return sum(
            jnp.vdot(x, np.sin(1.0 + np.arange(x.size))) for x in jax.tree.leaves(outputs)
        ), outputs

    return jax.device_get(
        jax.jit(jax.grad(objective, wanted or tuple(range(len(inputs))), has_aux=True))(*inputs)
    )


def errors(found, expected):
    """Of each array, relative to its size.

    Some gradients are exactly 0, so none counts as smaller than a few ones.
    """
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    return np.array([np.linalg.norm(x - y) / max(np.linalg.norm(y), 1) for x, y in pairs])


def assert_equals_plain(make, inputs, parts, wanted=None, is_sensitive=False):
    """`make(plain)` is the function.

    If it `is_sensitive`, ten times its plain form's error in float32 is allowed.
    """
    with guarded(parts):
        found = with_gradients(make(False), *inputs, wanted=wanted)
    with jax.enable_x64(True):
        expected = with_gradients(make(True), *jax.tree.map(np.float64, inputs), wanted=wanted)
    usual = (
        errors(with_gradients(make(True), *inputs, wanted=wanted), expected).max()
        if is_sensitive
        else 0
    )
    np.testing.assert_array_less(errors(found, expected), max(TOLERANCE, 10 * usual))


def check_convolution(images, height, width, channels, features, size, stride, padding, use, parts):
    height, width = (max(side, size - 2 * padding) for side in (height, width))
    rows, columns = ((side + 2 * padding - size) // stride + 1 for side in (height, width))
    x, weights, *terms = normal(
        (images, height, width, channels),
        (size, size, channels, features),
        *[(features,)] * 3,
        (images, rows, columns, features),
    )
    weights /= size * channels**0.5

    def make(plain):
        convolve = kernels.Convolution(stride, padding, plain)
        return (
            convolve.with_moments
            if use.startswith("training")
            else functools.partial(convolve, relu=True)
        )

    inputs = [
        x,
        weights,
        *terms[: {"training": 0, "training with a bias": 1, "attack": 3}.get(use, 4)],
    ]
    assert_equals_plain(make, inputs, parts, wanted=(0,) if use == "attack" else None)


USES = st.sampled_from(["training", "training with a bias", "attack", "every term"])


@settings(max_examples=12)
@given(
    st.integers(3, 9),
    st.integers(5, 21),
    st.integers(5, 21),
    CHANNELS.filter(lambda c: c > 8),
    CHANNELS,
    st.integers(0, 2),
    USES,
    CORES,
)
@example(1, 5, 210, 16, 16, 1, "training", 3)  # A strip has more tiles than a block.
# There are several groups and slabs, and the last are not full.
@example(4, 8, 8, 70, 130, 1, "every term", 2)
@example(4, 9, 6, 130, 70, 2, "attack", 7)
def test_winograds_convolution(images, height, width, channels, features, padding, use, parts):
    check_convolution(images, height, width, channels, features, 3, 1, padding, use, parts)


@settings(max_examples=12)
@given(
    st.integers(1, 5),
    st.integers(1, 12),
    st.integers(1, 12),
    CHANNELS,
    CHANNELS,
    st.integers(1, 6),
    st.integers(1, 4),
    st.integers(0, 6),
    USES,
    CORES,
)
# The windows have several slabs, and a part has several blocks.
@example(3, 20, 19, 33, 83, 5, 1, 2, "every term", 2)
# There are fewer pixels than the parts could take.
@example(1, 2, 3, 300, 70, 3, 2, 1, "training", 4)
@example(2, 9, 9, 3, 16, 3, 1, 1, "attack", 2)
def test_the_direct_convolution(
    images, height, width, channels, features, size, stride, padding, use, parts
):
    check_convolution(images, height, width, channels, features, size, stride, padding, use, parts)


@given(st.integers(1, 300), CHANNELS, st.booleans(), st.booleans(), CORES)
def test_the_activation(pixels, channels, has_shortcut, relu, parts):
    inputs = normal((pixels, channels), (channels,), (channels,), (pixels, channels))[
        : 3 + has_shortcut
    ]
    assert_equals_plain(
        lambda plain: functools.partial(kernels.activate, relu=relu, plain=plain), inputs, parts
    )


@given(
    st.integers(1, 4),
    st.integers(4, 11),
    st.integers(4, 11),
    CHANNELS,
    st.integers(2, 4),
    st.integers(1, 3),
    st.integers(0, 1),
    CORES,
)
def test_max_pooling_with_ties(images, height, width, channels, size, stride, padding, parts):
    (x,) = normal((images, height, width, channels))
    assert_equals_plain(
        lambda plain: lambda x: kernels.max_pool(x, size, stride, padding, plain),
        [x.round()],
        parts,
    )


def test_the_shortcut_and_a_depthwise_convolution():
    x, weights = normal((3, 7, 8, 5), (5, 5, 1, 10))
    assert_equals_plain(lambda plain: lambda x: kernels.subsample_and_pad(x, 2, 12, plain), [x], 2)
    found, expected = (
        with_gradients(kernels.Convolution(2, 1, plain), x, weights) for plain in (False, True)
    )
    np.testing.assert_array_less(errors(found, expected), TOLERANCE)


@pytest.mark.parametrize(
    "name", [*forms.LAYERS, "variational", "inverted_attention", "self_attention"]
)
@settings(max_examples=4)
@given(
    rows=st.integers(1, 70),
    children=st.integers(2, 20),
    parents=st.integers(2, 11),
    sizes=st.sampled_from([(1, 1), (4, 4), (9, 9), (16, 16), (25, 25), (8, 16), (20, 3)]),
    iterations=st.integers(1, 5),
    is_shared=st.booleans(),
    is_attack=st.booleans(),
    parts=CORES,
)
@example(
    rows=35,
    children=19,
    parents=5,
    sizes=(16, 16),
    iterations=4,
    is_shared=True,
    is_attack=False,
    parts=3,
)
def test_a_routing(name, rows, children, parents, sizes, iterations, is_shared, is_attack, parts):
    sizes = (9, 9) if name in ("em", "variational") and sizes[0] != sizes[1] else sizes
    layer = forms.make(
        name, parents, sizes[1], iterations=iterations, shared_over=(1, 2) if is_shared else None
    )
    variables, capsules = forms.random_case(layer, rows, 2 * children, sizes[0])
    statistics = {"batch_stats": jax.tree.map(np.abs, variables.pop("batch_stats", {}))}

    def make(plain):
        form = layer.clone(implementation="plain" if plain else "fast")
        method = "log_activation" if layer.is_class_layer else None
        return lambda variables, capsules: form.apply(
            variables | statistics, capsules, method=method
        )

    is_sensitive = name in ("em", "variational", "inverted_attention")  # They divide by a variance.
    assert_equals_plain(
        make, [variables, capsules], parts, (1,) if is_attack else None, is_sensitive
    )


def test_the_guards_notice_a_kernel_that_writes_too_far():
    with pytest.raises(AssertionError, match="wrote outside an array"), guarded(1):
        launch = kernel.Kernel.launch

        def with_less_room(called, results, operands, aliases):
            smaller = [x.update(shape=(x.size - 1,)) for x in results]
            return [jnp.append(x, 0) for x in launch(called, smaller, operands, aliases)]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernel.Kernel, "launch", with_less_room)
            jax.block_until_ready(
                jax.jit(lambda x: layout.lanes_to_rows(x, LANES))(*normal((1, LANES, LANES)))
            )


def test_arrays_that_do_not_fit_together_are_refused_before_a_kernel_runs():
    y, factor = normal((4, 3 * LANES), (LANES,))
    with pytest.raises(TypeError, match="takes factor as"):
        kernels.activate(y, factor, factor)


@pytest.mark.parametrize("parts", [1, 5, 64])
def test_xlas_threads_take_any_number_of_parts(parts):
    inputs = normal((70, 8, 8, 16), (3, 3, 16, 16))
    with cores(parts):
        found = with_gradients(kernels.Convolution(1, 1).with_moments, *inputs)
    expected = with_gradients(kernels.Convolution(1, 1, plain=True).with_moments, *inputs)
    np.testing.assert_array_less(errors(found, expected), TOLERANCE)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_nan_in_a_map_stays_in_its_image(stride):
    x, weights, ones = *normal((4, 8, 8, 16), (3, 3, 16, 16)), np.ones(16, np.float32)
    x[2, 4, 4, 5] = np.nan
    with cores(2):
        convolved = jax.jit(
            lambda x: kernels.Convolution(stride, 1)(x, weights, None, ones, ones, relu=True)
        )(x)
    maps = [
        convolved,
        kernels.activate(x, ones, ones, relu=True),
        kernels.max_pool(x, 3, stride, 1),
    ]
    for z in maps:
        assert np.isnan(z).any(axis=(1, 2, 3)).tolist() == [False, False, True, False]


@pytest.mark.parametrize("name", [*forms.LAYERS, "self_attention"])
def test_a_nan_in_a_pose_reaches_its_example_and_the_weights_gradient(name):
    layer = forms.make(name, 3, 4)
    variables, children = forms.random_case(layer, 3, 6, 4)
    children.pose[1, 0, 2] = np.nan
    (d_variables, _), outputs = forms.results(layer, (variables, children), "fast")
    scores = outputs if layer.is_class_layer else outputs.activation
    assert np.isnan(scores).any(axis=1).tolist() == [False, True, False]
    assert any(np.isnan(x).any() for x in jax.tree.leaves(d_variables))


def test_any_other_sum_of_a_users_routing_runs_in_xla():
    def equations(v, a, total):
        spread = total(kernels.CHILD, a, v, term=lambda a, v: a * jnp.tanh(v))
        return v[:, :, :1], spread + total(kernels.CHILD, v, v) + total(kernels.CHILD, v, a)

    def make(plain):
        layer = routing.Routing(3, 5, implementation="plain" if plain else "fast").bind({})
        return lambda weights, *children: routing.route_votes(
            layer, equations, weights, routing.base.Capsules(*children)
        )

    assert_equals_plain(make, normal((6, 3, 5, 4), (7, 6, 4), (7, 6)), 2)
