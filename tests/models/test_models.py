import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sr_jax
from sr_jax import kernels, losses
from sr_jax.config.fields import BACKBONES, HEADS
from sr_jax.data import DataInfo
from sr_jax.models.classifier import (
    Classifier,
    class_layer_children,
    count,
    initialise,
    variable_shapes,
)
from tests.support import assert_close


def small(head, **fields):
    return Classifier(
        3, **{"backbone": "convnet", "channels": 2, "capsules": 3, "head": head, **fields}
    )


@pytest.mark.parametrize("head", ["self", "dynamic", "em"])
@pytest.mark.slow
def test_finite_at_depth_five_for_one_blank_image(head):
    network = small(head, depth=5)
    variables = jax.jit(lambda: initialise(network, jax.random.key(0), (12, 20, 1)))()

    @jax.jit
    def everything(images):
        def objective(params, images):
            given = {**variables, "params": params}
            outputs = network.apply(given, images, True, mutable=["batch_stats"])[
                0
            ] + network.apply(given, images)
            return losses.cross_entropy(outputs, jnp.array([1])).mean()

        return jax.value_and_grad(objective, (0, 1))(variables["params"], images)

    for images in (
        np.zeros((1, 12, 20, 1)),
        np.ones((1, 12, 20, 1)),
        np.random.default_rng(0).random((1, 12, 20, 1)),
    ):
        assert all(
            np.isfinite(x).all() for x in jax.tree.leaves(everything(images.astype(np.float32)))
        )


@pytest.mark.parametrize("head", HEADS)
def test_inference_ignores_the_rest_of_the_batch(head):
    # With these random weights, a second iteration of variational routing would drop every child as
    # an outlier.
    network = small(
        head, depth=2, init_scheme="quick", iterations=1 if head == "variational" else 3
    )
    random = np.random.default_rng(1)
    shapes = variable_shapes(network, (17, 9, 2))
    variables = jax.tree.map(
        lambda s: np.float32(
            random.uniform(0.5, 1, s.shape) if s.ndim == 1 else random.normal(0, 0.5, s.shape)
        ),
        shapes,
    )
    apply, images = jax.jit(network.apply), random.random((3, 17, 9, 2), np.float32)
    together = apply(variables, images)
    assert np.ptp(together, axis=0).max() > 0
    np.testing.assert_allclose(np.exp(together).sum(axis=1), 1, rtol=1e-5)
    images[1:] = 0
    np.testing.assert_array_equal(apply(variables, images)[0], together[0])


@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding", "groups"),
    [
        ((1, 7, 3), 3, 1, 1, 1),
        ((2, 2, 3), 3, 2, 1, 1),
        ((6, 8, 3), 3, 2, 1, 1),
        ((5, 8, 3), 3, 2, 1, 1),
        ((9, 8, 3), 3, 2, 0, 1),
        ((11, 9, 2), 5, 3, 0, 1),
        ((4, 5, 2), 2, 1, 3, 1),
        ((5, 4, 2), 1, 2, 1, 1),
        ((9, 8, 16), 5, 2, 1, 1),
        ((5, 4, 16), 4, 1, 0, 16),
        ((6, 6, 16), 4, 2, 0, 4),
        ((4, 4, 4), 3, 1, 1, 2),
    ],
)
def test_custom_convolution_equals_xla(shape, size, stride, padding, groups):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, *shape), np.float32)
    kernel = random.standard_normal((size, size, shape[2] // groups, 32), np.float32)

    def both(plain):
        def objective(x, kernel):
            return jnp.square(kernels.Convolution(stride, padding, plain)(x, kernel)).sum()

        return jax.jit(jax.value_and_grad(objective, (0, 1)))(x, kernel)

    with jax.default_matmul_precision("highest"):
        assert_close(both(plain=False), both(plain=True), 1e-5)


@given(
    st.sampled_from(["resnet20", "convnet"]),
    st.integers(1, 70),
    st.integers(1, 70),
    st.integers(1, 3),
    st.integers(1, 2),
)
def test_any_image_size(backbone, height, width, depth, first_stride):
    network = small("self", backbone=backbone, depth=depth, first_stride=first_stride, channels=3)
    router = variable_shapes(network, (height, width, 5))["params"]["head"]["classes"]["routing"][
        "W2"
    ]
    assert router.shape == (class_layer_children(network, (height, width, 5)), 3, 16)


@pytest.mark.parametrize(
    ("backbone", "parameters"),
    list(zip(BACKBONES[1:5], (464_154, 658_586, 853_018, 1_727_962), strict=True)),
)
def test_deeper_resnets(backbone, parameters):
    """Three blocks more are 97,216 weights more."""
    assert (
        count(
            variable_shapes(Classifier(10, backbone=backbone, head="avgpool"), (32, 32, 3))[
                "params"
            ]
        )
        == parameters
    )


def first_head(head, **fields):
    network = Classifier(
        10, backbone="convnet", channels=2, capsules=8, head=head, depth=2, **fields
    )
    return jax.device_get(
        jax.jit(lambda: initialise(network, jax.random.key(0), (32, 32, 1))["params"]["head"])()
    )


def assert_he(weights, fan_in):
    bound = math.sqrt(6 / fan_in)
    assert 0.98 * bound < np.abs(weights).max() <= bound
    assert weights.std() == pytest.approx(bound / math.sqrt(3), rel=0.05)


def test_initial_weights():
    sr, em, dr = first_head("self"), first_head("em"), first_head("dynamic")
    assert_he(sr["primary"]["pose"]["kernel"], 9 * 16)
    assert_he(sr["conv_caps0"]["routing"]["W1"], 8 * 16 * 16)
    assert_he(em["classes"]["routing"]["W"], 10 * 16)
    assert_he(dr["classes"]["routing"]["W"], 10 * 16 * 16)
    assert_he(first_head("conv")["classes"]["kernel"], 4 * 4 * 8 * 16)
    assert not any(
        x.any() for x in [*sr["classes"]["routing"].values(), em["classes"]["routing"]["beta_u"]]
    )
    released = first_head("dynamic", init_scheme="convnet")
    assert released["conv_caps0"]["routing"]["W"].std() == pytest.approx(0.5, rel=0.02)
    assert released["classes"]["routing"]["W"].std() == pytest.approx(0.1, rel=0.02)


def test_losses_by_hand():
    log_scores, labels = jnp.log(jnp.array([[0.5, 0.4, 0.05]])), jnp.array([0])
    assert losses.by_name("margin", log_scores, labels)[0] == pytest.approx(0.4**2 + 0.5 * 0.3**2)
    assert losses.by_name("spread", log_scores, labels, progress=0.5)[0] == pytest.approx(
        0.2**2, rel=1e-5
    )
    assert losses.by_name("cross_entropy", log_scores, labels)[0] == pytest.approx(
        -math.log(0.5 / 0.95)
    )


def test_a_loaded_model_composes(trained_runs):
    model, plain = sr_jax.load(trained_runs()), sr_jax.load(trained_runs(), implementation="plain")
    images = np.random.default_rng(0).random((3, 8, 8, 1), np.float32)
    expected = model(images)
    for other in (jax.jit(model), jax.vmap(model), plain):
        assert_close(other(images), expected, 1e-5)
    gradient = jax.grad(lambda x: model(x)[:, 0].sum())(images)
    assert jax.jvp(lambda x: plain(x)[:, 0].sum(), (images,), (images,))[1] == pytest.approx(
        np.vdot(gradient, images), rel=1e-3
    )
    with pytest.raises(sr_jax.UserError, match="Divide by 255"):
        model(np.zeros((1, 8, 8, 1), np.uint8))
    with pytest.raises(sr_jax.UserError, match=r"\[B, 8, 8, 1\]"):
        model(np.zeros((1, 1, 8, 8)))


def test_picture_files_are_read_on_the_runs_scale(tmp_path):
    Image.fromarray(np.array([[0, 341], [682, 1023]], np.uint16)).save(tmp_path / "ten_bits.png")
    info = DataInfo((2, 2, 1), ("a", "b"), pixel_max=1023)
    model = sr_jax.Model.of(small("self"), info, {"params": {}, "batch_stats": {}}, 1)
    np.testing.assert_allclose(
        model.read(tmp_path / "ten_bits.png").ravel(), [0, 1 / 3, 2 / 3, 1], atol=1e-6
    )


def test_coefficients_explain_the_output(trained_runs):
    model, images = (
        sr_jax.load(trained_runs()),
        np.random.default_rng(0).random((3, 8, 8, 1), np.float32),
    )
    layers = model.routing(images)
    assert list(layers) == ["primary", "classes"]
    a, c = layers["primary"]["activation"].reshape(3, -1, 1), layers["classes"]["coefficients"]
    assert_close((a * c).sum(axis=1) / a.sum(axis=1), jnp.exp(model(images)), 1e-4)
